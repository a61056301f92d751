"""Finds the fewest ops to raise in precision so that a network meets its accuracy budget. It simulates on the CPU."""

import bisect
import math
from collections.abc import Sequence

from pipeline.accuracy.footprint import Start
from pipeline.accuracy.judge import Batch, Judge
from pipeline.base.logging import progress
from pipeline.config.schema import EIGHT_BIT
from pipeline.ir.network import Network, Node
from pipeline.passes.precision import raisable, with_precisions

Precisions = dict[str, str]
MAX_MEASUREMENTS = 64
"""Each measurement of sensitivity runs the whole network, so with more ops than this, neighbours share one."""
FIRST_GROUPS, HALVINGS = 8, 12
"""Those ops start in a few groups, and the most sensitive group is halved again and again."""


def free_ops(source: Network) -> list[Node]:
    """Returns the ops that could be raised, and whose precision the config does not set."""
    return [n for n in source.nodes if n.precision != "fp32" and "precision" not in n.pinned and raisable(n)]


class Search:
    """Simulates a network with some ops raised, to find which of them the accuracy budget needs."""

    def __init__(self, source: Network, simulate: Start, judge: Judge, batches: Sequence[Batch]) -> None:
        self.source, self.simulate, self.judge, self.batches = source, simulate, judge, batches
        self.free = free_ops(source)
        self._errors: dict[frozenset, float] = {}

    def error(self, precisions: Precisions) -> float:
        """Returns the largest error, with these ops in these precisions, as a multiple of the budget."""
        if (key := frozenset(precisions.items())) not in self._errors:
            model, judge = self.simulate(with_precisions(self.source, precisions)), self.judge
            self._errors[key] = max(
                judge.excess(batch, judge.on_cpu(model, batch.dims, batch.inputs)) for batch in self.batches
            )
        return self._errors[key]

    def _sensitivities(self, candidates: Precisions) -> dict[str, float]:
        """Returns each op's share of the error that arises when its group alone is not float32."""
        exact = {node.name: "fp32" for node in self.source.nodes if raisable(node)}
        errors: dict[tuple[str, ...], float] = {}
        grouped = len(candidates) > MAX_MEASUREMENTS
        total = FIRST_GROUPS + 2 * HALVINGS if grouped else len(candidates)
        with progress("measuring sensitivity", total) as advance:

            def measure(names: tuple[str, ...], parts: int) -> None:
                for part in range(parts):
                    group = names[part * len(names) // parts : (part + 1) * len(names) // parts]
                    errors[group] = self.error(exact | {name: candidates[name] for name in group})
                    advance()

            measure(tuple(candidates), FIRST_GROUPS if grouped else len(candidates))
            for _ in range(HALVINGS if grouped else 0):
                worst = max((group for group in errors if len(group) > 1), key=errors.__getitem__)
                del errors[worst]
                measure(worst, 2)
        # Independent errors add up as their squares.
        return {name: error / math.sqrt(len(group)) for group, error in errors.items() for name in group}

    def _fewest(self, base: Precisions, candidates: Precisions, higher: str, target: float) -> Precisions:
        """Returns the fewest `candidates` that meet `target` when raised to `higher`, on top of those in `base`.

        `candidates` maps each op to its present precision. The most sensitive ops are taken first.
        """
        sensitivity = self._sensitivities(candidates)
        order = sorted(candidates, key=lambda name: -sensitivity[name])

        def passes(count: int) -> bool:
            return self.error(base | dict.fromkeys(order[:count], higher)) <= target

        with progress("choosing how many ops to raise"):
            return dict.fromkeys(order[: bisect.bisect_left(range(len(order)), True, key=passes)], higher)

    def raise_ops(self, target: float) -> Precisions | None:
        """Returns the ops to raise for an error within `target` of the budget, or None if raising all falls short."""
        if self.error({}) <= target:
            return {}
        if self.error({node.name: "fp32" for node in self.free}) > target:
            return None
        sixteen = {node.name: "fp16" for node in self.free if node.precision in EIGHT_BIT}
        raised: Precisions = {}
        if self.error(sixteen) > target:
            floats = {node.name: node.precision for node in self.free} | sixteen
            raised = self._fewest(sixteen, floats, "fp32", target)
        eight = {node.name: node.precision for node in self.free if node.name in sixteen.keys() - raised.keys()}
        if eight and self.error(raised) > target:
            raised |= self._fewest(raised, eight, "fp16", target)
        return raised
