"""Where each element of a tensor came from, after reshapes, transposes and slices. It is exact at every size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pipeline.config.domain import Domain
from pipeline.dims import Shape, Size, volume
from pipeline.importing.shapes import listed, slice_ranges
from pipeline.importing.steps import Step, Tensor, Unlike, expect

Run: TypeAlias = tuple[Size, Size]
"""A length and a stride."""
MOVES = ("Reshape", "Transpose", "Slice", "Split", "Gather")
_TANGLED = "its elements are moved in a way that has no strides"


@dataclass(frozen=True)
class Strides:
    """An axis that merges others has a run for each, the outermost first."""

    axes: Sequence[Sequence[Run]]
    offset: Size = 0

    @staticmethod
    def of(shape: Shape) -> "Strides":
        return Strides([[(size, volume(shape[axis + 1 :]))] for axis, size in enumerate(shape)])

    def transposed(self, *perm: int) -> "Strides":
        return Strides([self.axes[axis] for axis in perm], self.offset)

    def sliced(self, axis: int, first: Size, count: Size, stride: int, fit: Domain) -> "Strides":
        runs = _joined(self.axes[axis], fit) or [(1, 0)]
        if (first, stride) == (0, 1) and fit.same(count, volume(length for length, _ in runs)):
            return self
        expect(len(runs) == 1, _TANGLED)
        axes = [*self.axes[:axis], [(count, runs[0][1] * stride)], *self.axes[axis + 1 :]]
        return Strides(axes, self.offset + first * runs[0][1])

    def reshaped(self, shape: Shape, fit: Domain) -> "Strides":
        runs, axes = self.runs(fit), []
        for size in reversed(shape):
            axis: list[Run] = []
            while not fit.same(size, 1):
                expect(runs, _TANGLED)
                length, stride = runs.pop()
                if not fit.same(size % length, 0):
                    expect(fit.same(length % size, 0), _TANGLED)
                    runs.append((length // size, stride * size))
                    length = size
                axis.insert(0, (length, stride))
                size //= length
            axes.append(axis)
        return Strides(axes[::-1], self.offset)

    def runs(self, fit: Domain) -> list[Run]:
        return _joined((run for axis in self.axes for run in axis), fit)

    def reads_like(self, other: "Strides", fit: Domain) -> bool:
        """Whether both list the same elements in the same order, whatever their shapes."""
        ours, theirs = ([side.offset, *(size for run in side.runs(fit) for size in run)] for side in (self, other))
        return len(ours) == len(theirs) and all(map(fit.same, ours, theirs))

    def after(self, step: Step, result: Tensor, fit: Domain) -> "Strides":
        """`result` is one of the outputs of `step`, whose first input has these strides."""
        if step.kind == "Transpose":
            return self.transposed(*permutation(step))
        moved, rank = self, step.x.spec.rank
        if step.kind == "Slice":
            for axis, (first, count, stride) in enumerate(slice_ranges(step, fit)):
                moved = moved.sliced(axis, first, count, stride, fit)
        elif step.kind == "Split":
            axis = step.attrs.get("axis", 0) % rank
            first = sum(part.shape[axis] for part in step.outputs[: step.outputs.index(result)])
            moved = self.sliced(axis, first, result.shape[axis], 1, fit)
        elif step.kind == "Gather":
            if step.inputs[1].number is None:
                raise Unlike(_TANGLED)
            axis, (index,) = step.attrs.get("axis", 0) % rank, listed(step, 1) or []
            moved = self.sliced(axis, index + step.x.shape[axis] * (index < 0), 1, 1, fit)
        return moved.reshaped(result.shape, fit)


def permutation(transpose: Step) -> list[int]:
    return transpose.attrs.get("perm") or list(reversed(range(transpose.x.spec.rank)))


def _joined(runs: Iterable[Run], fit: Domain) -> list[Run]:
    joined: list[Run] = []
    for length, stride in runs:
        if joined and fit.same(joined[-1][1], length * stride):
            joined[-1] = (joined[-1][0] * length, stride)
        elif not fit.same(length, 1):
            joined.append((length, stride))
    return joined


def followed(source: Tensor, path: Sequence[Tensor], fit: Domain) -> Strides:
    """The strides of the last tensor of `path`. Each is made from the one before, and the first from `source`."""
    strides = Strides.of(source.shape)
    for tensor in path:
        assert tensor.step
        if tensor.step.kind in MOVES:
            strides = strides.after(tensor.step, tensor, fit)
    return strides


def back(tensor: Tensor, *kinds: str) -> tuple[Tensor, list[Tensor]]:
    """What `tensor` is made from by steps of these kinds, and the path from there."""
    path = []
    while step := tensor.made_by(*kinds):
        path.append(tensor)
        tensor = step.x
    return tensor, path[::-1]


def onward(tensor: Tensor, *kinds: str) -> list[Tensor]:
    """The path from `tensor` through steps of these kinds, for as long as each is the only user of the one before."""
    path = []
    while (step := tensor.read_by(*kinds)) and step.x is tensor:
        path.append(tensor := step.result)
    return path


def makers(path: Iterable[Tensor]) -> list[Step]:
    return [tensor.step for tensor in path if tensor.step]
