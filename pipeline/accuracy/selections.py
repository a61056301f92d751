"""Lets an op that selects decide a near tie either way: a ranking, the threshold of a mask, or a suppression of boxes.

Such a decision changes every result after it. So the engine's choice is checked against the reference's scores, and the
reference then goes on from that choice.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.accuracy.limits import DEFAULTS, Limits
from pipeline.accuracy.signal import signal_of
from pipeline.accuracy.suppression import Candidates, could_keep
from pipeline.ir import Arrays, Network, Node, Selects, Spec, Tensor, concrete
from pipeline.ir.op import Emitter, Op, Results, Values
from pipeline.ops.onnx.compaction import NonZero
from pipeline.ops.onnx.suppression import NonMaxSuppression


@dataclass(frozen=True)
class Selection:
    node: Node

    @property
    def choices(self) -> list[str]:
        """The names of the results that the reference takes from the engine."""
        return self.node.result_names

    def stand_ins(self) -> list[Node]:
        """Returns the nodes that compute the op's other results from its choices."""
        return []

    def well_formed(self, found: Arrays, dims: Mapping[str, int]) -> bool:
        """Tells whether the engine's choices are ones that the op could make for some operands."""
        return True

    def excess(self, tensors: Arrays, limits: Limits) -> float:
        """Returns how far the operands in `tensors` must move for its choices to be right, as a multiple of a tie.

        It is infinite for a wrong choice whose distance has no measure.
        """
        raise NotImplementedError

    def _operands(self, tensors: Arrays) -> list[np.ndarray]:
        return [tensor.read() if tensor.constant else tensors[tensor.name] for tensor in self.node.inputs.values()]


def _ties(scores: np.ndarray, values: np.ndarray, limits: Limits) -> np.ndarray:
    """Returns how far a score may be from each of `values` to tie with it. Both have a row for each choice."""
    scores, values = (np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0) for array in (scores, values))
    signal = signal_of(scores, scores.shape)
    spread = np.maximum(signal.spread, np.sqrt(np.square(signal.spread).mean()))[:, None]
    # A score far above the rest has a larger rounding error than theirs.
    rounding = min(limits.relative_error, DEFAULTS["fp16"].relative_error)
    lead = np.minimum(np.abs(values - np.median(scores, axis=1, keepdims=True)), np.abs(values))
    return 2 * limits.relative_error * spread + rounding * lead + limits.resolution * np.abs(values)


def _in_ties(gaps: np.ndarray, ties: np.ndarray) -> float:
    """Returns the largest of the gaps as a multiple of its tie."""
    with np.errstate(divide="ignore"):
        ratios = gaps[gaps != 0] / ties[gaps != 0]
    return float(np.where(np.isnan(ratios), np.inf, ratios).max(initial=0))


class _Take(Op):
    """Stands for a TopK whose indices are given."""

    op = "take"
    inputs = ("x", "indices")

    axis: int

    def define(self, g: Emitter, v: Values) -> Results:
        return [g.GatherElements(v["x"], v["indices"], axis=self.axis)]


@dataclass(frozen=True)
class Ranking(Selection):
    """TopK, ArgMax or ArgMin."""

    selects: Selects

    @property
    def choices(self) -> list[str]:
        return self.node.result_names[-1:]

    def stand_ins(self) -> list[Node]:
        node, take = self.node, _Take(axis=self.selects.axis)
        operands = {"x": node.x, "indices": node.outputs[-1]}
        return [replace(node, op=take, inputs=operands, outputs=(values,)) for values in node.outputs[:-1]]

    def _rows(self, array: np.ndarray) -> np.ndarray:
        """Returns a row for each choice that the op makes."""
        array = np.moveaxis(array, self.selects.axis, -1) if array.ndim == self.node.x.spec.rank else array[..., None]
        return array.reshape(-1, array.shape[-1])

    def well_formed(self, found: Arrays, dims: Mapping[str, int]) -> bool:
        rows, length = np.sort(self._rows(found[self.choices[0]])), concrete(self.node.x.shape, dims)[self.selects.axis]
        return bool(rows.min() >= 0 and rows.max() < length and (rows[:, 1:] != rows[:, :-1]).all())

    def excess(self, tensors: Arrays, limits: Limits) -> float:
        scores = self._rows(tensors[self.node.x.name]).astype(np.float64)
        scores = -scores if self.selects.largest else scores
        finite = np.nan_to_num(scores, posinf=1e38, neginf=-1e38)
        chosen = np.take_along_axis(finite, self._rows(tensors[self.choices[0]]), axis=1)
        chosen = chosen if self.selects.ordered else np.sort(chosen)
        best = np.sort(np.partition(finite, chosen.shape[1] - 1)[:, : chosen.shape[1]])
        return _in_ties(np.abs(chosen - best), _ties(scores, best, limits))


class Threshold(Selection):
    """A comparison of floats that decides which elements a NonZero lists."""

    def excess(self, tensors: Arrays, limits: Limits) -> float:
        operands = self._operands(tensors)
        flipped = (tensors[self.choices[0]] != self.node.op.compute(operands, 1)[0]).reshape(1, -1)
        left, right = (side.reshape(1, -1) for side in np.broadcast_arrays(*operands))
        ties = np.maximum(_ties(left, left, limits), _ties(right, right, limits))[flipped]
        gaps = np.abs(left[flipped] - right[flipped])
        # Values that are exactly equal, such as the zeros after a ReLU, are not so by rounding.
        return _in_ties(gaps, ties) if gaps.all() else np.inf


class Suppression(Selection):
    """NonMaxSuppression."""

    def well_formed(self, found: Arrays, dims: Mapping[str, int]) -> bool:
        rows, (count,) = (found[name] for name in self.choices)
        shape = concrete(self.node.y.shape, dims)
        if not 0 <= count <= len(rows) or rows[count:].any() or (rows < 0).any() or (rows >= shape).any():
            return False
        groups = rows[:count, 0] * shape[1] + rows[:count, 1]
        return bool((np.diff(groups) >= 0).all() and len(np.unique(rows[:count], axis=0)) == count)

    def excess(self, tensors: Arrays, limits: Limits) -> float:
        assert isinstance(self.node.op, NonMaxSuppression)
        boxes, scores, *settings = self._operands(tensors)
        most, iou_threshold, score_threshold = (setting.item() for setting in settings)
        rows, (count,) = (tensors[name] for name in self.choices)
        classes, scores = scores.shape[1], scores.reshape(-1, scores.shape[2])
        groups = rows[:count, 0] * classes + rows[:count, 1]
        kept, ties = (
            np.split(rows[:count, 2], np.searchsorted(groups, range(1, len(scores)))),
            _ties(scores, scores, limits),
        )
        images = [Candidates(image, self.node.op.centred, limits.relative_error) for image in boxes]
        right = all(
            could_keep(
                indices, images[group // classes], scores[group], ties[group], most, iou_threshold, score_threshold
            )
            for group, indices in enumerate(kept)
        )
        return 0 if right else np.inf


def _masking(network: Network) -> set[Tensor]:
    """Returns the booleans and integers from which the masks of NonZero ops are computed."""
    found: set[Tensor] = set()
    for node in reversed(network.nodes):
        if isinstance(node.op, NonZero) or found.intersection(node.outputs):
            found.update(tensor for tensor in node.inputs.values() if not tensor.spec.floating)
    return found


def selections_in(network: Network) -> list[Selection]:
    """Returns the ops that choose by computed floating scores, and whose choices are used."""
    used = {*network.outputs, *(name for node in network.nodes for name in node.input_names)}
    masking, found = _masking(network), list[Selection]()
    for node in network.nodes:
        compares = node.op.elementwise and node.result.spec.dtype == "bool" and len(node.inputs) == 2
        if isinstance(node.op, NonMaxSuppression):
            found.append(Suppression(node))
        elif compares and node.x.spec.floating and node.result in masking:
            found.append(Threshold(node))
        elif (selects := node.op.selects(node)) and node.result_names[-1] in used:
            found += [Ranking(node, selects)] if node.x.spec.floating and not node.x.known else []
    return found


def choices_of(network: Network, selections: Sequence[Selection]) -> dict[str, Spec]:
    return {name: network.tensors[name] for selection in selections for name in selection.choices}


def following(network: Network, selections: Sequence[Selection]) -> Network:
    """Returns the network with each selection's choices as inputs, and its operands as outputs."""
    by_node = {selection.node: selection for selection in selections}

    def nodes() -> Iterator[Node]:
        for node in network.nodes:
            yield from by_node[node].stand_ins() if node in by_node else [node]

    inputs = {**network.inputs, **choices_of(network, selections)}
    operands = {name: network.tensors[name] for selection in selections for name in selection.node.input_names}
    outputs = {name: spec for name, spec in {**operands, **network.outputs}.items() if name not in inputs}
    return replace(network, inputs=inputs, nodes=list(nodes())).yielding(outputs)
