"""Index arithmetic in a generated kernel, and the proof that neighbouring elements can be moved as one vector.

A thread takes N neighbouring elements of a loop, whose index is then `first + lane`. A quotient that is the same in
every lane, and a load that is contiguous across them, are computed once for all N. That holds if some sizes are
multiples of N, which each launch checks. If one is not, the kernel runs with N = 1.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pipeline.base.dims import Size, evaluate
from pipeline.ir.domain import Domain
from pipeline.ir.formulas.index import CONSTANT, Index
from pipeline.ir.formulas.program import Block, Program


@dataclass(frozen=True)
class VectorLoop:
    first: str
    lane: str
    block: Block
    lanes: Block
    width: str
    """The C++ constant for the number of lanes."""

    @property
    def index(self) -> Index:
        first = Index.variable(self.first)
        return first if self.width == "1" else first + Index.variable(self.lane)


class Indexer:
    """Indices are unsigned in C++, so a negative one compares as larger than any size."""

    def __init__(self, domain: Domain, runs: Size, width: int) -> None:
        self.domain, self.width = domain, width
        self._largest = [case.dims for case in domain.cases(["max"])]
        self.program = Program(self.at_most(runs))
        self.let = self.program.let
        self.conditions: dict[str, list[str]] = {}
        """For a variable, the parameters that must be aligned for it to be right when N is above 1."""
        self._highest: dict[str, Size] = {CONSTANT: 1}
        self._quotients: dict[Index, tuple[Index, Size]] = {}
        self._vector_loops: list[VectorLoop] = []

    @property
    def has_lanes(self) -> bool:
        return bool(self._vector_loops)

    def at_most(self, size: Size) -> int:
        """Returns a size at the largest shapes."""
        return max(evaluate(size, dims) for dims in self._largest)

    def size(self, size: Size) -> str:
        return self.program.parameter("Index", size)

    def text(self, index: Index) -> str:
        """Returns the name of a variable that holds the index."""
        if len(index.terms) == 1 and index.terms[0][0] != CONSTANT and index.terms[0][1] == 1:
            return index.terms[0][0]
        terms = [
            self.size(factor) if name == CONSTANT else name if factor == 1 else f"{name} * {self.size(factor)}"
            for name, factor in index.terms
        ]
        return self.let(" + ".join(terms) or "0", "Index")

    def signed(self, index: Index) -> str:
        return f"Signed({self.text(index)})"

    def below(self, name: str, size: Size) -> Index:
        """Returns a variable as an index, and records that it is always below `size`."""
        self._highest[name] = size - 1
        return Index.variable(name)

    def index(self, expression: str) -> Index:
        """Returns an expression as an index. It must not be negative."""
        return Index.variable(self.let(expression, "Index"))

    def inside(self, index: Index, size: Size) -> tuple[str, Index]:
        """Returns the condition that an index lies within an axis, and an index that is safe to read either way."""
        condition = self.let(f"{self.text(index)} < {self.size(size)}", "bool")
        return condition, self.index(f"{condition} ? {self.text(index)} : 0")

    def look_up(self, value: str, size: Size) -> tuple[str, Index]:
        """Does what `inside` does for an index that is data. A negative one counts from the end."""
        return self.inside(self.index(f"from_either_end({value}, {self.size(size)})"), size)

    def _never_negative(self, index: Index) -> bool:
        return all((self.domain.values(factor) >= 0).all() for _, factor in index.terms)

    def _stays_below(self, index: Index, size: Size) -> bool:
        if not (self._never_negative(index) and all(name in self._highest for name, _ in index.terms)):
            return False
        highest = sum(self._highest[name] * factor for name, factor in index.terms)
        return bool((self.domain.values(size - highest) > 0).all())

    def quotient(self, index: Index, divisor: Size) -> Index:
        """Returns `index // divisor`, for an index that is not negative."""
        if divisor == 0:
            return Index()
        exact = [(name, factor // divisor) for name, factor in index.terms if factor // divisor * divisor == factor]
        whole = Index.of(exact)
        if not (rest := index - whole * divisor).terms:
            return whole
        if not self._never_negative(index):  # a part of it might not fit in an Index
            whole, rest = Index(), index
        if self._stays_below(rest, divisor):
            return whole
        if rest in self._quotients:
            dividend, earlier = self._quotients[rest]
            return whole + self.quotient(dividend, earlier * divisor)
        vector = self.across_lanes(rest, divisor)
        divider = self.program.parameter("Divisor<Index>", divisor)
        name = self.let(f"{divider}.quotient({self.text(vector[0] if vector else rest)})", "Index")
        if vector:
            self.conditions[name] = vector[2]
        self._quotients[Index.variable(name)] = rest, divisor
        return whole + Index.variable(name)

    def remainder(self, index: Index, divisor: Size) -> Index:
        return index - self.quotient(index, divisor) * divisor

    def unflatten(self, offset: Index, shape: Sequence[Size]) -> list[Index]:
        """Returns the position of an offset in a contiguous tensor."""
        at = [Index()] * len(shape)
        axes = [axis for axis, size in enumerate(shape) if not self.domain.same(size, 1)]
        for axis in reversed(axes):
            outer = Index() if axis == axes[0] else self.quotient(offset, shape[axis])
            at[axis], offset = offset - outer * shape[axis], outer
        return at

    def _can_align(self, size: Size) -> bool:
        return bool((self.domain.values(size) % self.width == 0).any())

    def across_lanes(self, index: Index, *multiples: Size) -> tuple[Index, str, list[str]] | None:
        """Tells whether an index counts up by one from lane to lane, from a multiple of N.

        If so, returns its value in the first lane, the lane's name, and the sizes that must be multiples of N.
        """
        terms = dict(index.terms)
        loop = next((loop for loop in self._vector_loops if terms.get(loop.lane) == 1), None)
        if not loop:
            return None
        del terms[loop.lane]
        sizes = [*multiples, *(factor for name, factor in terms.items() if name != loop.first)]
        if self.program.home(" ".join(terms)).depth >= loop.lanes.depth or not all(map(self._can_align, sizes)):
            return None
        return Index.of(terms.items()), loop.lane, list(map(self.size, sizes))

    @contextlib.contextmanager
    def vector_loop(self, count: Size, contiguous: bool) -> Iterator[VectorLoop]:
        """Opens a loop that runs once for each run of the kernel's body. It has lanes only if it is `contiguous`."""
        program, wide = self.program, contiguous and count != 1 and self._can_align(count)
        with program.loop(self.at_most(count), program.body) as (first, block), program.loop(1) as (lane, lanes):
            loop = VectorLoop(first, lane, block, lanes, "N" if wide else "1")
            self._highest |= {first: count - 1, lane: 0}  # this bounds their sum, and they never occur apart
            if wide:
                self.conditions[first] = [self.size(count)]
                self._vector_loops.append(loop)
            yield loop
