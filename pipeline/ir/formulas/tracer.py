"""What an op's formula is written with. Reading an operand loads it, or traces the formula of the op that makes it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pipeline.base.dims import Shape, Size, volume
from pipeline.base.dtypes import DTYPES, widened
from pipeline.ir.domain import Domain
from pipeline.ir.formulas.index import Index, Position, flatten
from pipeline.ir.formulas.indexer import Indexer, VectorLoop
from pipeline.ir.rewriter import expect
from pipeline.ir.tensor import Tensor

if TYPE_CHECKING:
    from pipeline.ir.network import Node

MANY = 16
"""A loop whose length is known only in the kernel is taken to run this often."""
MAX_UNROLLED = 25
"""Nested loops are unrolled while they have at most this many terms in all, so that their loads can be vectors."""


@dataclass(frozen=True)
class Rows:
    """How an op reduces: it sees its first operand in `shape`, and a row is the elements along `axes`."""

    shape: Shape
    axes: Sequence[int]
    """They are in ascending order."""

    @property
    def row_shape(self) -> list[Size]:
        return [self.shape[axis] for axis in self.axes]

    @property
    def length(self) -> Size:
        return volume(self.row_shape)

    @property
    def count(self) -> Size:
        return volume(size for axis, size in enumerate(self.shape) if axis not in self.axes)

    @property
    def neighbours(self) -> Size:
        """The number of rows that lie side by side in memory. It is 1 where the last axis is reduced."""
        return volume(self.shape[max(self.axes, default=len(self.shape)) + 1 :])

    def first(self, result: Tensor, at: Position) -> Position:
        """Returns a position in the row that becomes an element of `result`, which may lack the reduced axes."""
        kept = iter(at)
        dropped = self.axes if result.spec.rank < len(self.shape) else ()
        return [Index() if axis in dropped else next(kept) for axis in range(len(self.shape))]

    def along(self, at: Position, within: Position) -> list[Index]:
        """Returns the position in the row of `at` that has the indices `within` along the reduced axes."""
        replaced = dict(zip(self.axes, within, strict=True))
        return [replaced.get(axis, index) for axis, index in enumerate(at)]


def value_type(tensor: Tensor) -> str:
    """Returns the C++ type in which a tensor's elements are computed. All floats are computed in float32."""
    return DTYPES[widened(tensor.spec.dtype)].cpp


class Tracer(Indexer):
    """Every value is a C++ expression. Its operands are names that these methods return."""

    def __init__(self, nodes: Sequence[Node], domain: Domain, runs: Size, width: int) -> None:
        super().__init__(domain, runs, width)
        self._producers = {tensor: node for node in nodes for tensor in node.outputs}
        self._values: dict[tuple[Tensor, tuple[Index, ...]], str] = {}
        self._types: dict[str, str] = {}
        sizes = [size for node in nodes for tensor in node.tensors for size in tensor.shape]
        self._may_be_empty = any((domain.values(size) == 0).any() for size in sizes)
        self.evaluations: Counter[Node] = Counter()
        """How often each op computes a value in one launch. One that only passes values on counts as 0."""
        self.reductions = 0
        self.has_serial_loops = False
        """Whether a thread combines a window of single elements."""
        self._unrolled = 1

    def number(self, value: float | Size) -> str:
        """Returns a parameter that holds a float, or an integer or a size as int64."""
        return self.program.parameter("float" if isinstance(value, float) else "int64_t", value)

    def bind(self, tensor: Tensor, expression: str) -> None:
        """Makes an expression the tensor's first element, in place of a load."""
        self._values[tensor, (Index(),) * tensor.spec.rank] = self.let(expression, value_type(tensor))

    def read(self, tensor: Tensor, at: Position = ()) -> str:
        """Returns the tensor's element at a position that lies inside it, with NumPy's broadcasting."""
        aligned = [*[Index()] * tensor.spec.rank, *at][len(at) :]
        at = tuple(Index() if self.domain.same(n, 1) else i for i, n in zip(aligned, tensor.shape, strict=True))
        if (tensor, at) not in self._values:
            node = self._producers.get(tensor)
            name = self._traced(node, tensor, at) if node else self._load(tensor, flatten(at, tensor.shape))
            self._values[tensor, at], self._types[name] = name, value_type(tensor)
        return self._values[tensor, at]

    def read_as(self, tensor: Tensor, at: Position, shape: Sequence[Size]) -> str:
        """Returns the element at a position of the tensor, as if the tensor had this shape."""
        same = self.domain.same_shape(shape, tensor.shape)
        return self.read(tensor, at if same else self.unflatten(flatten(at, shape), tensor.shape))

    def _traced(self, node: Node, result: Tensor, at: Position) -> str:
        expression = node.op.formula(self, replace(node, outputs=(result,)), at)
        if self._types.get(expression) == value_type(result):  # it passes an operand's value on
            return expression
        name = self.let(expression, value_type(result))
        self.evaluations[node] += self.program.home(name).runs
        return name

    def _load(self, tensor: Tensor, offset: Index) -> str:
        type = value_type(tensor)
        if tensor.sizes:
            *others, last = map(self.number, tensor.sizes)
            choices = "".join(f"{self.text(offset)} == {i} ? {size} : " for i, size in enumerate(others))
            return self.let(choices + last, type)
        if tensor.constant and volume(tensor.shape) == 1:
            value = tensor.stored().item()
            return self.let(self.number(value if tensor.spec.floating else int(value)), type)
        pointer = self.program.parameter(f"const {DTYPES[tensor.spec.dtype].cpp}*", tensor)
        if self._may_be_empty:  # no index is safe in an empty tensor
            inside = f"{self.text(offset)} < {self.size(volume(tensor.shape))}"
            return self.let(f"{inside} ? {type}({pointer}[{self.text(offset)}]) : 0", type)
        if not (vector := self.across_lanes(offset)):
            self.has_serial_loops |= self._unrolled > 1
            return self.let(f"{type}({pointer}[{self.text(offset)}])", type)
        first, lane, sizes = vector
        name = self.let(f"load<N>({pointer} + {self.text(first)})")
        self.conditions[name] = [pointer, *sizes]
        return self.let(f"{type}({name}[{lane}])", type)

    def loop(self, reducer: str, count: int | str, term: Callable[[Index], str]) -> str:
        """Combines `term(0)` to `term(count - 1)` in one thread, as for a window. `count` may be an expression."""
        if isinstance(count, int) and 0 < count * self._unrolled <= MAX_UNROLLED:
            self._unrolled *= count
            terms = [self.let(term(Index() + step), f"{reducer}::Value") for step in range(count)]
            self._unrolled //= count
            return self.let(functools.reduce(f"{reducer}::combine({{}}, {{}})".format, terms))
        self.has_serial_loops = True
        with self.program.loop(count if isinstance(count, int) else MANY) as (name, block):
            body = block.render(f"return {term(Index.variable(name))};")
        return self.let(f"combined<{reducer}>({count}, [&](Index {name}) {body})")

    def reduce(self, reducer: str, rows: Rows, at: Position, term: Callable[[Position, Index], str]) -> str:
        """Combines terms over the row of `at`, with all the threads that share the row.

        `reducer` is a type in plugin_src/elementwise/reducers.cuh. `term` gets each position, and its index in the row.
        """
        with self.vector_loop(rows.length, rows.neighbours == 1) as loop:
            value = term(rows.along(at, self.unflatten(loop.index, rows.row_shape)), loop.index)
            (values,), gathering = self.gathered(loop, [(f"{reducer}::Value", value)])
            body = loop.block.render(f"{gathering}\nreturn {values};")
        arguments = f"{self.reductions}, {self.size(rows.length)}, [&](Index {loop.first}) {body}"
        self.reductions += 1
        name = self.let(f"team.reduce<{reducer}, {loop.width}>({arguments})")
        expect(self.program.home(name) is self.program.body, "a reduction would differ within a row")
        return name

    def gathered(self, loop: VectorLoop, values: Sequence[tuple[str, str]]) -> tuple[list[str], str]:
        """Takes types and expressions. Returns a vector for each, and the statements that fill them lane by lane."""
        vectors = {self.program.declare(loop.block): value for value in values}
        filling = loop.lanes.render(
            "\n".join(f"{name}[{loop.lane}] = {value};" for name, (_, value) in vectors.items())
        )
        lines = [
            *(f"Vec<{type}, {loop.width}> {name};" for name, (type, _) in vectors.items()),
            "#pragma unroll",
            f"for (Index {loop.lane} = 0; {loop.lane} < {loop.width}; ++{loop.lane}) {filling}",
        ]
        return list(vectors), "\n".join(lines)
