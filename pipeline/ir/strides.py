"""Where each element of a tensor came from, after reshapes, transposes and slices. It is exact at every size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pipeline.base.dims import Shape, Size, volume
from pipeline.ir.domain import Domain
from pipeline.ir.rewriter import Rewriter, expect
from pipeline.ir.tensor import Tensor

Run: TypeAlias = tuple[Size, Size]
"""A run is a length and a stride."""
TANGLED = "its elements are moved in a way that has no strides"


@dataclass(frozen=True)
class Strides:
    """Strides map a tensor's elements to its source's. A merged axis has a run for each part, the outermost first."""

    axes: Sequence[Sequence[Run]]
    offset: Size = 0

    @staticmethod
    def of(shape: Shape) -> Strides:
        return Strides([[(size, volume(shape[axis + 1 :]))] for axis, size in enumerate(shape)])

    def transposed(self, *perm: int) -> Strides:
        return Strides([self.axes[axis] for axis in perm], self.offset)

    def sliced(self, axis: int, first: Size, count: Size, stride: int, domain: Domain) -> Strides:
        runs = _joined(self.axes[axis], domain) or [(1, 0)]
        if (first, stride) == (0, 1) and domain.same(count, volume(length for length, _ in runs)):
            return self
        expect(len(runs) == 1, TANGLED)
        axes = [*self.axes[:axis], [(count, runs[0][1] * stride)], *self.axes[axis + 1 :]]
        return Strides(axes, self.offset + first * runs[0][1])

    def reshaped(self, shape: Shape, domain: Domain) -> Strides:
        runs, axes = self.runs(domain), []
        for size in reversed(shape):
            axis: list[Run] = []
            while not domain.same(size, 1):
                expect(runs, TANGLED)
                length, stride = runs.pop()
                if not domain.same(size % length, 0):
                    expect(domain.same(length % size, 0), TANGLED)
                    runs.append((length // size, stride * size))
                    length = size
                axis.insert(0, (length, stride))
                size //= length
            axes.append(axis)
        return Strides(axes[::-1], self.offset)

    def runs(self, domain: Domain) -> list[Run]:
        return _joined((run for axis in self.axes for run in axis), domain)

    def reads_like(self, other: Strides, domain: Domain) -> bool:
        """Tells whether both list the same elements in the same order, whatever their shapes."""
        ours, theirs = ([side.offset, *(size for run in side.runs(domain) for size in run)] for side in (self, other))
        return domain.same_shape(ours, theirs)


def _joined(runs: Iterable[Run], domain: Domain) -> list[Run]:
    joined: list[Run] = []
    for length, stride in runs:
        if joined and domain.same(joined[-1][1], length * stride):
            joined[-1] = (joined[-1][0] * length, stride)
        elif not domain.same(length, 1):
            joined.append((length, stride))
    return joined


def followed(graph: Rewriter, source: Tensor, path: Sequence[Tensor]) -> Strides:
    """Returns the strides of the last tensor of `path`, which leads from `source`. Element-wise ops move nothing."""
    strides = Strides.of(source.shape)
    for tensor, node in zip(path, graph.producers(path), strict=True):
        if not node.op.elementwise:
            strides = node.op.restride(node, strides, tensor, graph.domain).reshaped(tensor.shape, graph.domain)
    return strides
