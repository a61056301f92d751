"""Compares a network's results with the float32 reference, one batch at a time."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.accuracy.cpu import CpuModel
from pipeline.accuracy.footprint import Runner, piece_size, sample_dim
from pipeline.accuracy.limits import Limits
from pipeline.accuracy.metrics import Comparison, compare
from pipeline.accuracy.reference import reference_of, unrecognized
from pipeline.accuracy.selections import Selection, choices_of, following, selections_in
from pipeline.ir import Arrays, Network
from pipeline.passes.precision import float32_reference


@dataclass(frozen=True)
class Batch:
    dims: Mapping[str, int]
    inputs: Arrays
    """The network's inputs, and the results of any op that has no reference."""
    expected: Arrays


def _rows(arrays: Arrays, start: int, size: int) -> Arrays:
    return {name: array[start : start + size] for name, array in arrays.items()}


class Judge:
    """Computes a network's float32 reference, and compares other results with it."""

    def __init__(self, network: Network, limits: Mapping[str, Limits]) -> None:
        """`network` is not lowered. `limits` has an entry for each of its outputs and selections' choices."""
        self.network, self.signature, self.limits = network, network.signature, limits
        self.reference, self.label = reference_of(network)
        self.selections = selections_in(network)
        self.choices = choices_of(network, self.selections)
        """The tensors that `compare` needs besides the outputs."""
        self.sample_dim = sample_dim(network.yielding({**self.choices, **network.outputs}))

    def on_cpu(self, runner: Runner, dims: Mapping[str, int], inputs: Arrays) -> dict[str, np.ndarray]:
        """Runs a form of the network, a few samples at a time if they are independent."""
        if not self.sample_dim:
            return dict(runner(**inputs))
        size = piece_size(self.network, self.sample_dim, dims)
        pieces = [runner(**_rows(inputs, start, size)) for start in range(0, len(next(iter(inputs.values()))), size)]
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    def batch(self, dims: Mapping[str, int], inputs: Arrays) -> Batch:
        return Batch(dims, inputs, self.on_cpu(self.reference, dims, inputs))

    def piece_of(self, batch: Batch, slot: int) -> Batch:
        """Returns as much of a batch, from `slot` on, as the CPU takes at a time."""
        dim = self.sample_dim
        if not dim or batch.dims[dim] <= (size := piece_size(self.network, dim, batch.dims)):
            return batch
        start = min(slot, batch.dims[dim] - size)
        return Batch({**batch.dims, dim: size}, _rows(batch.inputs, start, size), _rows(batch.expected, start, size))

    def compare(self, batch: Batch, found: Arrays, rank: bool = False) -> dict[str, Comparison]:
        """Compares each output, once trimmed. If one fails, a selection may have broken a tie the other way."""
        strict = self._against(batch.expected, batch, found, rank)
        ties, followed = self._after_ties(batch, found, strict)
        return self._against(followed, batch, found, rank) if ties <= 1 else strict

    def excess(self, batch: Batch, found: Arrays) -> float:
        """Returns the largest error as a multiple of its limit.

        A wrong choice counts by how far it is from a tie. The error that it causes in the outputs is large however
        near it came, and so would not show which ops bring it nearer.
        """
        results = self._against(batch.expected, batch, found)
        ties, followed = self._after_ties(batch, found, results)
        if math.isinf(ties):
            return max(result.excess for result in results.values())
        return max(ties, *(result.excess for result in self._against(followed, batch, found).values()))

    def _against(self, expected: Arrays, batch: Batch, found: Arrays, rank: bool = False) -> dict[str, Comparison]:
        outputs = self.signature.trim(batch.dims, found)
        return {name: compare(outputs[name], expected[name], self.limits[name], rank) for name in batch.expected}

    def _after_ties(self, batch: Batch, found: Arrays, strict: Mapping[str, Comparison]) -> tuple[float, Arrays]:
        """Returns how far the engine's choices are from ties, and the outputs of a reference that follows them.

        The distance is infinite, and there are no outputs, unless a choice may explain a failure in `strict`.
        """
        if not self.selections or not any(result.failure for result in strict.values()):
            return math.inf, {}
        if not all(selection.well_formed(found, batch.dims) for selection in self.selections):
            return math.inf, {}
        model, selections = self._follower
        choices = choices_of(model.network, selections)
        if list(choices.values()) != list(self.choices.values()):
            return math.inf, {}
        given = {**batch.inputs, **{ours: found[theirs] for ours, theirs in zip(choices, self.choices, strict=True)}}
        tensors = given | self.on_cpu(model, batch.dims, given)
        pairs = zip(selections, self.selections, strict=True)
        ties = max(ours.excess(tensors, self.limits[theirs.choices[0]]) for ours, theirs in pairs)
        return (ties, {}) if math.isinf(ties) else (ties, self.signature.trim(batch.dims, tensors))

    @functools.cached_property
    def _follower(self) -> tuple[CpuModel, list[Selection]]:
        """The reference that takes the engine's choices, and its own counterparts of `selections`."""
        network = unrecognized(self.network)
        selections = selections_in(network)
        return CpuModel(float32_reference(following(network, selections))), selections
