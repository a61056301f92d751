"""Folds BatchNorm, and any other constant scale or shift of each channel, into the convolution before it."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from pipeline.ir import Match, Node, Pattern, Rewriter, Tensor, concrete, rule, weight
from pipeline.ops.recognition import substitute

Affine = tuple[np.ndarray | float, np.ndarray | float]
"""A scale and a shift, each one number or one for each channel."""

_WITH_CONSTANT: dict[str, Callable[[np.ndarray], Affine]] = {
    "Mul": lambda value: (value, 0.0),
    "Div": lambda value: (1 / value, 0.0),
    "Add": lambda value: (1.0, value),
    "Sub": lambda value: (1.0, -value),
}


class Convolves:
    """The trait of an op that has a filter and a bias for each of its output channels."""

    filter_slots: ClassVar[tuple[str, str]] = ("filter", "bias")

    def scaled(self, array: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Returns the filter with each output channel multiplied by its scale."""
        return (array.reshape(len(array), -1) * scale[:, None]).reshape(array.shape)


def _vector(tensor: Tensor) -> np.ndarray:
    return tensor.read().astype(np.float64).ravel()


def _affine(node: Node, x: Tensor) -> Affine | None:
    """Returns what the node does to each channel of `x`, or None if that is not a constant scale and shift."""
    others = [tensor for tensor in node.inputs.values() if tensor is not x]
    in_place = node.x is x or node.op.commutative
    if not (in_place and len(others) == len(node.inputs) - 1 and all(tensor.constant for tensor in others)):
        return None
    if node.is_a("BatchNormalization"):
        if any(tensor.shape != x.shape[1:2] for tensor in others):
            return None
        gain, offset, mean, variance = map(_vector, others)
        scale = gain / np.sqrt(variance + node.attr("epsilon", 1e-5))
        return scale, offset - mean * scale
    shape = (1,) * (x.spec.rank - others[0].spec.rank) + others[0].shape
    per_channel = shape in [(1, channels, *[1] * (x.spec.rank - 2)) for channels in (1, x.shape[1])]
    return _WITH_CONSTANT[node.op.op](_vector(others[0])) if per_channel else None


@rule(Pattern(conv="Conv|ConvTranspose|conv2d|deformable_conv"), name="convolution with BatchNorm")
def fold_scale_and_shift(graph: Rewriter, match: Match) -> None:
    conv = match["conv"]
    op, old = conv.op, [conv]
    assert isinstance(op, Convolves)
    taps, bias = conv.inputs[op.filter_slots[0]], conv.inputs.get(op.filter_slots[1])
    if not taps.constant or (bias and not bias.constant):
        return
    channels = concrete(conv.result.shape[1:2], {})
    scale, shift = np.ones(channels), np.zeros(channels)
    while (user := graph.only_user(old[-1].result, "BatchNormalization", *_WITH_CONSTANT)) and user.asked == conv.asked:
        with np.errstate(all="ignore"):
            step = _affine(user, old[-1].result)
        if step is None or not all(np.isfinite(part).all() for part in step):
            break
        scale, shift = scale * step[0], shift * step[0] + step[1]
        old.append(user)
    if len(old) == 1:
        return
    folded = (
        weight(taps.name, taps.spec, lambda: op.scaled(taps.read(), scale.astype(np.float32))),
        weight(
            bias.name if bias else f"{taps.name}/bias",
            taps.spec.shaped(*channels),
            lambda: (shift + scale * (_vector(bias) if bias else 0)).astype(np.float32),
        ),
    )
    substitute(graph, old, op, {**conv.inputs, **dict(zip(op.filter_slots, folded, strict=True))}, old[-1].result)
