"""Searches for the widest ranges of its dims that an ONNX model takes.

Each trial imports the model. A failure usually comes with the condition that the dims did not meet, and that rules out
most other candidates without a trial.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from pipeline.config.schema import Range
from pipeline.frontends.onnx.building import SizeFailure, SizeFailures
from pipeline.frontends.onnx.starter import Kind, Ranges, is_fixed, kinds_of, small_side, unusual_ranges, usual_ranges
from pipeline.ir import Dim, Domain, Network, Rewriter, Shape, ShapeError, Size, evaluate, names, volume
from pipeline.ir.domain import Condition
from pipeline.passes.integers import highest_value, table_rows

MAX_TRIALS = 30
MAX_CANDIDATES = 20_000
MAX_BLIND_TRIALS = 5
"""After this many failures of one op that give no condition, only fixed sizes are tried for its dims."""
MAX_ELEMENTS = 2**28
"""The ranges are lowered until no tensor is larger than this, which is 1 GiB in float32."""
MAX_OUTPUT_ELEMENTS = 2**26
"""An output is kept smaller, as verification holds about 14 copies of it."""
MAX_SMALLEST_FLOPS = 5e11
"""A model that needs more than this for the smallest of the usual images gets smaller ones."""

Shapes = Mapping[str, Shape]


@dataclass(frozen=True)
class _Obstacle:
    """What a failed trial tells about other candidates."""

    reason: str
    dims: set[str]
    forbids: Callable[[Ranges], bool]
    """Takes the ranges of just these dims."""
    _answers: dict[tuple[Range, ...], bool] = field(default_factory=dict)

    def rejects(self, ranges: Ranges) -> bool:
        """Tells whether it rules out these ranges, which may be those of only some dims."""
        if not self.dims <= ranges.keys():
            return False
        own = {name: ranges[name] for name in self.dims}
        if (key := tuple(own.values())) not in self._answers:
            self._answers[key] = self.forbids(own)
        return self._answers[key]


def _meets(ranges: Ranges, condition: Condition) -> bool:
    return bool(condition.test(Domain([ranges]).values(condition.size)).all())


@dataclass(frozen=True)
class Choice:
    """The outcome of a search."""

    shapes: Shapes
    """The inputs' shapes, in which dims that must be equal have one name."""
    kinds: dict[str, Kind]
    ranges: Ranges
    network: Network | None
    """The model as it was imported, or None if no trial succeeded."""
    reasons: dict[str, str]
    """Why a dim does not have the usual range of its kind."""
    merged: dict[str, str]
    """By the name of a dim that was merged into another, the name of that other."""


class RangeSearch:
    def __init__(self, shapes: Shapes, load: Callable[[Shapes, Ranges], Network | None]) -> None:
        """`load` imports the model. It raises SizeFailures, or returns None if no sizes would help."""
        self.load, self.trials = load, 0
        self.merged: dict[str, str] = {}
        self.slow: list[str] = []
        """The dims that were made small to save time."""
        self._start(shapes)

    def _start(self, shapes: Shapes) -> None:
        self.shapes, self.kinds = shapes, kinds_of(list(shapes.values()))
        self.groups = usual_ranges(self.kinds)
        self.widest = {name: span for group in self.groups for name, span in group[0].items()}
        self.obstacles: list[_Obstacle] = []
        self.blind = Counter[str]()

    def run(self) -> Choice:
        while self.trials < MAX_TRIALS and (ranges := self._next()) is not None:
            try:
                network = self._try(ranges)
            except SizeFailures as error:
                if not self._merge_dims(error.failures):
                    self._learn(error.failures, ranges)
                continue
            if not network:
                return self._choice(ranges, None)
            return self._choice(*self._within_time(*self._widened(ranges, network)))
        return self._choice(self.widest, None)

    def _try(self, ranges: Ranges) -> Network | None:
        self.trials += 1
        if network := self.load(self.shapes, ranges):
            _check_lengths(network, ranges)
        return network

    def _allowed(self, candidates: Iterable[Ranges]) -> Iterator[Ranges]:
        return (ranges for ranges in candidates if not any(obstacle.rejects(ranges) for obstacle in self.obstacles))

    def _next(self) -> Ranges | None:
        """Returns the widest ranges that no failure has ruled out."""
        usual, unusual = self._combinations(self.groups), self._combinations(map(self._with_unusual, self.groups))
        return next(itertools.chain(usual, unusual), None)

    def _combinations(self, groups: Iterable[Iterable[Ranges]]) -> Iterator[Ranges]:
        """Yields the allowed ways to take ranges from each group. The first group is the last to be narrowed."""
        for parts in itertools.islice(itertools.product(*map(self._allowed, groups)), MAX_CANDIDATES):
            yield from self._allowed([{name: span for part in parts for name, span in part.items()}])

    def _with_unusual(self, group: list[Ranges]) -> Iterator[Ranges]:
        """Adds every fixed size to a group's ranges: first the same for all its dims, then one for each."""
        dims = list(group[0])
        yield from group
        if self.kinds[dims[0]] is Kind.BATCH and next(self._allowed(group), None):
            return
        yield from (dict.fromkeys(dims, span) for span in unusual_ranges())
        if any(obstacle.dims < {*dims} for obstacle in self.obstacles if obstacle.dims):
            spans = [self.widest[dims[0]], *unusual_ranges()]
            yield from self._combinations([{name: span} for span in spans] for name in dims)

    def _learn(self, failures: Iterable[SizeFailure], tried: Ranges) -> None:
        self.obstacles += [self._obstacle(failure, tried) for failure in failures]

    def _obstacle(self, failure: SizeFailure, tried: Ranges) -> _Obstacle:
        # A fixed dim is a plain number in the network, so any of them may have had a part in the failure.
        fixed = {name: span for name, span in tried.items() if is_fixed(span)}
        if (condition := failure.condition) and (dims := names(condition.size)) and dims <= tried.keys():
            grouped = {name for group in self.groups if dims & group[0].keys() for name in group[0]}
            given = {name: span for name, span in fixed.items() if name in grouped}
            return _Obstacle(
                failure.reason,
                dims | given.keys(),
                lambda ranges: given.items() <= ranges.items() and not _meets(ranges, condition),
            )
        dims = failure.dims & tried.keys()
        self.blind[failure.op] += 1
        others = {name for name in dims if self.kinds[name] is not Kind.BATCH}
        if others and self.blind[failure.op] >= MAX_BLIND_TRIALS:
            return _Obstacle(failure.reason, others, lambda ranges: not all(map(is_fixed, ranges.values())))
        return _Obstacle(failure.reason, dims | fixed.keys(), lambda ranges: ranges.items() <= tried.items())

    def _merge_dims(self, failures: Iterable[SizeFailure]) -> bool:
        """Starts again with one name for dims that a failure shows to be equal. Returns whether there were any."""
        for condition in [failure.condition for failure in failures if failure.condition]:
            if condition.test(np.array([-1, 0, 1])).tolist() != [False, True, False]:
                continue
            dims = [name for name in self.kinds if name in names(condition.size)]
            half = len(dims) // 2
            singly = ({later: first} for first, later in itertools.combinations(dims, 2))
            for merged in [*singly, dict(zip(dims[half:], dims[:half], strict=False))]:
                if merged and _renamed(condition.size, merged) == 0:
                    self.merged = {name: merged.get(kept, kept) for name, kept in self.merged.items()} | merged
                    self._start({k: tuple(_renamed(size, merged) for size in v) for k, v in self.shapes.items()})
                    return True
        return False

    def _widened(self, ranges: Ranges, network: Network) -> tuple[Ranges, Network]:
        """Frees each fixed dim that, given the others, need not be fixed."""
        for name in [name for name, span in ranges.items() if is_fixed(span)]:
            for wider in self._allowed([ranges | {name: self.widest[name]}]):
                try:
                    ranges, network = (wider, found) if (found := self._try(wider)) else (ranges, network)
                except SizeFailures as error:
                    self._learn(error.failures, wider)
        return ranges, network

    def _within_time(self, ranges: Ranges, network: Network) -> tuple[Ranges, Network]:
        """Takes small images if the float32 reference would be too slow on the usual ones, and the model allows."""
        sides = [name for name, span in ranges.items() if self.kinds[name] is Kind.SIDE and not is_fixed(span)]
        if not sides:
            return ranges, network
        flops = sum(node.op.flops(network.context(node)) for node in network.nodes)
        smallest = {name: span.min for name, span in ranges.items()}
        if not (names(flops) <= smallest.keys() and evaluate(flops, smallest) > MAX_SMALLEST_FLOPS):
            return ranges, network
        smaller = ranges | {name: small_side(ranges[name].multiple_of) for name in sides}
        with contextlib.suppress(SizeFailures):
            if found := self._try(smaller):
                self.slow = sides
                return smaller, found
        return ranges, network

    def _choice(self, ranges: Ranges, network: Network | None) -> Choice:
        reasons: dict[str, str] = {}
        for name in [name for name in ranges if ranges[name] != self.widest[name]]:
            obstacles = [obstacle for obstacle in reversed(self.obstacles) if name in obstacle.dims]
            binding = [obstacle for obstacle in obstacles if obstacle.rejects(ranges | {name: self.widest[name]})]
            if causes := binding or obstacles or self.obstacles:
                reasons[name] = f"the usual ranges fail {causes[0].reason}"
        reasons |= dict.fromkeys(self.slow, "larger sizes would take too long to verify")
        if network:
            lowered = _within_memory(network, ranges, self.kinds)
            too_large = "larger sizes would take too much memory to verify"
            reasons = {name: too_large for name in ranges if lowered[name] != ranges[name]} | reasons
            ranges = lowered
        ordered = {name: ranges[name] for name in self.kinds}
        return Choice(self.shapes, self.kinds, ordered, network, reasons, self.merged)


def _renamed(size: Size, merged: Mapping[str, str]) -> Size:
    return evaluate(size, {name: Dim.named(merged.get(name, name)) for name in names(size)})


def _check_lengths(network: Network, ranges: Ranges) -> None:
    """Raises SizeFailures for an empty layer or output, or for an index past the end of an axis."""
    graph = Rewriter(network)
    for node in network.nodes:
        layer = node.op.gemm or node.op.per_image or node.result.name in network.outputs
        needed = [(size, f"the result {node.result.spec} is empty") for size in node.result.shape if layer]
        if node.op.gathers and node.y.constant and len(axes := node.op.mixed_axes(node, node.slots[0]) or ()) == 1:
            (axis,) = axes
            if isinstance(rows := node.x.shape[axis], Dim) and (indices := node.y.read()).size:
                last = max(int(indices.max()), -1 - int(indices.min()))
                needed.append((rows - last, f"axis {axis} of {node.x.spec} needs a length of {last + 1}"))
        if node.op.gathers and (table := table_rows(node, node.slots[1])):
            highest = highest_value(graph, node.y)
            if isinstance(highest, Dim):
                needed.append((table - highest, f"the index reaches {highest}, in a table of {table}"))
        for size, message in needed:
            try:
                if isinstance(size, Dim) and names(size) <= ranges.keys():
                    network.domain.positive(size, message)
            except ShapeError as error:
                raise SizeFailures([], [SizeFailure.of(node.name, error)]) from None


def _within_memory(network: Network, ranges: Ranges, kinds: Mapping[str, Kind]) -> Ranges:
    """Lowers the ranges by steps until the largest tensor is small enough, or until its dims can go no lower."""
    limits = {volume(spec.shape): MAX_ELEMENTS for spec in network.tensors.values()}
    limits |= {volume(spec.shape): MAX_OUTPUT_ELEMENTS for spec in network.outputs.values()}
    limits = {size: limit for size, limit in limits.items() if names(size) <= ranges.keys()}

    def lower(name: str, span: Range) -> Range:
        least = span.min + span.multiple_of if kinds[name] is Kind.BATCH else 2 * span.min
        high = span.max * 3 // 4
        high = min(max(high - high % span.multiple_of, least), span.max)
        return span.model_copy(update={"max": high, "opt": min(span.opt, high)})

    while True:
        largest = {name: span.max for name, span in ranges.items()}
        dims = names(*(size for size, limit in limits.items() if evaluate(size, largest) > limit))
        lowered = {name: lower(name, span) if name in dims else span for name, span in ranges.items()}
        if lowered == ranges:
            return ranges
        ranges = lowered
