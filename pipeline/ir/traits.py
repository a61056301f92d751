"""What an op tells the passes about itself, so that no pass has to know ops by name. Every default is the safe one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from pipeline.base.dims import Dim, Shape, Size

if TYPE_CHECKING:
    from pipeline.ir.domain import Domain
    from pipeline.ir.network import Node
    from pipeline.ir.strides import Strides
    from pipeline.ir.tensor import Tensor


class Selects(NamedTuple):
    """How an op chooses among the scores in its first operand. Its last result is their indices."""

    axis: int
    largest: bool
    ordered: bool


class SampleIndex(NamedTuple):
    """Says that integers are `stride` times their sample's number in the batch, plus an offset from `low` to `high`."""

    stride: Size
    low: Size
    high: Size
    coordinates: bool = False
    """The last axis holds coordinates for a gather, and this describes only the first of them."""

    @property
    def exact(self) -> bool:
        return self.low == self.high

    def stays_within(self, rows: Size) -> bool:
        """Tells whether each sample addresses only itself, on an axis that has `rows` entries for each."""
        margins = self.low, rows - 1 - self.high
        return self.stride == rows and all(isinstance(margin, int) and margin >= 0 for margin in margins)


class Traits:
    elementwise: ClassVar[bool] = False
    """Each element of the op's result depends only on the operands' elements at the same index."""
    per_row: ClassVar[bool] = False
    """The op works along the last axis only, so the other axes may be grouped in any way."""
    commutative: ClassVar[bool] = False
    gemm: ClassVar[bool] = False
    """The op is a matrix multiplication or a convolution."""
    windowed: ClassVar[bool] = False
    """Each element of the op's result takes several of an operand's, so it is too costly to compute twice."""
    epilogue: ClassVar[bool] = False
    """TensorRT fuses the op into the GEMM before it."""
    attends: ClassVar[bool] = False
    """The op turns attention scores into weights, so a flag that is added to its operand is a mask."""

    def cheap(self, node: Node) -> bool:
        """Tells whether the op is element-wise, with a formula so short that a GEMM's epilogue can take it."""
        return False

    def selects(self, node: Node) -> Selects | None:
        return None

    def quantizes(self, node: Node) -> str | None:
        """Returns the 8-bit precision that it rounds to or from, if it is a Q/DQ node."""
        return None

    # What happens to values.

    moved: ClassVar[tuple[str, ...]] = ()
    """The values in these slots reach the op's results unchanged."""
    permutes: ClassVar[bool] = False
    """The op's result holds each element of its first operand exactly once."""
    reshapes: ClassVar[bool] = False
    """The op's result holds the elements of its first operand in the same order."""
    gathers: ClassVar[bool] = False
    """The op's second operand holds indices into the `mixed_axes` of its first."""

    def moves(self, slot: str) -> bool:
        return slot in self.moved

    def permutation(self, node: Node) -> tuple[int, ...] | None:
        """For a transpose, returns the operand's axis for each axis of the result."""
        return None

    def passes_on(self, slot: str) -> bool:
        """Tells whether an operand's values are moved or plainly computed with, so that large ones stay large."""
        return self.elementwise or self.moves(slot)

    def inverts(self, node: Node, slot: str) -> bool:
        """Tells whether it subtracts the operand from a constant, as `1 - mask` does."""
        return False

    def restride(self, node: Node, strides: Strides, result: Tensor, domain: Domain) -> Strides:
        """Returns where a result's elements come from, given where those of its first operand do."""
        raise NotImplementedError

    float32_slots: ClassVar[Mapping[str, str]] = {}
    """The arithmetic that leads up to these slots stays in float32. Each has the reason that reports show."""

    # What it does with the padding of an axis whose length depends on data.

    scatters: ClassVar[bool] = False
    """The op's result is its first operand, changed at the indices in its second."""
    native_synchronizes: ClassVar[bool] = False
    """The op's definition has a loop, for which TensorRT waits on the host, so its engine cannot be captured."""

    def indexed_axes(self, node: Node) -> Sequence[int] | None:
        """For a gather or a scatter, returns the axes of the first operand that the second holds indices into."""
        return self.mixed_axes(node, node.slots[0]) if self.gathers else None

    def joined_axis(self, node: Node) -> int | None:
        """Returns the axis along which the result is the operands one after another, if it is."""
        return None

    def neutral(self, node: Node, slot: str) -> float | None:
        """Returns a value that can pad an operand along any axis, and leave the start of each result as it is."""
        return None

    def prefix_slots(self, node: Node) -> Sequence[str]:
        """Returns the slots where a longer operand, or a larger size, only adds to the ends of the results."""
        return [self.shape_slot]

    # Whether it keeps the samples of a batch apart.

    per_image: ClassVar[tuple[str, ...]] = ()
    """In these slots, the op treats each item along the first axis independently."""
    mixing_shows: ClassVar[bool] = False
    """The op can mix values along an axis only by dropping, resizing or repeating the axis, which its shapes show."""
    shape_slot: ClassVar[str] = ""
    """This slot or attribute spells out the shape of the op's result."""
    counts: ClassVar[bool] = False
    """The op's values number the positions in its result, as those of Range do."""

    def mixed_axes(self, node: Node, slot: str) -> Sequence[int] | None:
        """Returns the axes of an operand along which it may move or combine values, or None if that is not known."""
        if selects := self.selects(node):
            return [selects.axis]
        if self.per_image:
            return range(1 if slot in self.per_image else 0, node.inputs[slot].spec.rank)
        return () if self.elementwise or self.mixing_shows else None

    def keeps_axis(self, operand: Shape, axis: int, result: Shape, out: int) -> bool:
        """Tells whether the samples along an axis of an operand are those along the axis `out` of a result."""
        return operand[axis] == result[out]

    def may_name(self, node: Node, setting: str, batch: Dim) -> bool:
        """Tells whether a slot or attribute can hold the batch's size without an answer depending on it."""
        return setting == self.shape_slot

    def sample_index(self, node: Node, given: Sequence[SampleIndex | None], batch: Dim) -> SampleIndex | None:
        """Describes an integer result, from what is known of its operands."""
        keeps = len(node.outputs) == 1 and self.moves(node.slots[0]) and not self.gathers
        return given[0] if keeps and not self.mixed_axes(node, node.slots[0]) else None
