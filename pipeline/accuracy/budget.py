"""Finds the fewest ops to raise in precision so that a network meets its accuracy budget. It simulates on the CPU."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from pipeline.checks.cpu import CpuModel
from pipeline.checks.metrics import SLOT_ALLOWANCE, Limits, compare
from pipeline.config.schema import EIGHT_BIT
from pipeline.graph.network import Network
from pipeline.graph.precision import float32_reference, raisable, with_precisions
from pipeline.report.progress import progress

Precisions = dict[str, str]
MAX_MEASUREMENTS = 64
"""Each is a run of the whole network. With more ops than this, neighbours are measured together."""


class Search:
    def __init__(
        self,
        source: Network,
        lower: Callable[[Network], Network],
        batches: Sequence[Mapping[str, np.ndarray]],
        limits: Limits,
    ) -> None:
        self.source, self.lower, self.batches, self.limits = source, lower, batches, limits
        reference = CpuModel(float32_reference(source))
        self.expected = [reference(**batch) for batch in batches]
        self.free = [node for node in source.nodes if "precision" not in node.pinned and raisable(source, node)]
        self._errors: dict[frozenset, float] = {}

    def error(self, precisions: Precisions) -> float:
        """As a multiple of the budget."""
        if (key := frozenset(precisions.items())) not in self._errors:
            model = CpuModel(self.lower(with_precisions(self.source, precisions)))
            found = [model(**batch) for batch in self.batches]
            worst = 0.0
            for name in self.source.outputs:
                ours, theirs = (
                    np.concatenate([np.atleast_1d(batch[name]) for batch in side]) for side in (found, self.expected)
                )
                result = compare(ours, theirs, self.limits)
                error = max(result.relative_error, result.worst_slot_error / SLOT_ALLOWANCE)
                turned = math.sqrt(max(1 - result.cosine, 0) / max(1 - self.limits.cosine, 1e-12))
                broken = result.not_finite or (result.exact and error)
                worst = max(worst, math.inf if broken else max(error / max(self.limits.relative_error, 1e-12), turned))
            self._errors[key] = worst
        return self._errors[key]

    def _fewest(self, base: Precisions, candidates: Precisions, higher: str, target: float) -> Precisions:
        """`candidates` have the precisions given. Raises the most sensitive of them, on top of `base`."""
        exact = {node.name: "fp32" for node in self.source.nodes if raisable(self.source, node)}
        sensitivity: dict[str, float] = {}  # the error when that op's group alone is not float32
        listed, size = list(candidates.items()), math.ceil(len(candidates) / MAX_MEASUREMENTS) or 1
        groups = [dict(listed[first : first + size]) for first in range(0, len(listed), size)]
        with progress("measuring sensitivity", len(groups)) as advance:
            for group in groups:
                sensitivity |= dict.fromkeys(group, self.error(exact | group))
                advance()
        order = sorted(candidates, key=lambda name: -sensitivity[name])

        def passes(count: int) -> bool:
            return self.error(base | dict.fromkeys(order[:count], higher)) <= target

        return dict.fromkeys(order[: bisect.bisect_left(range(len(order)), True, key=passes)], higher)

    def raise_ops(self, target: float) -> Precisions | None:
        """The ops to raise so that the error is at most `target` of the budget. None if raising all would not do."""
        if self.error({}) <= target:
            return {}
        if self.error({node.name: "fp32" for node in self.free}) > target:
            return None
        sixteen = {node.name: "fp16" for node in self.free if node.precision in EIGHT_BIT}
        raised: Precisions = {}
        if self.error(sixteen) > target:
            floats = {node.name: node.precision for node in self.free if node.precision != "fp32"} | sixteen
            raised = self._fewest(sixteen, floats, "fp32", target)
        eight = {node.name: node.precision for node in self.free if node.name in sixteen.keys() - raised.keys()}
        if eight and self.error(raised) > target:
            raised |= self._fewest(raised, eight, "fp16", target)
        return raised
