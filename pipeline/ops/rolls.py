"""Finds the rolls around a transpose of six axes, from which `window_partition` and `reverse_roll` are recognised."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pipeline.ir import Node, Rewriter, Size, Tensor, expect
from pipeline.ops.onnx.movement import permutation, slice_ranges
from pipeline.ops.windows import MERGING, WINDOWS


@dataclass
class Rolls:
    """The rolls on one side of a transpose."""

    far: Tensor
    """The tensor at the end of the rolls that is away from the transpose."""
    nodes: list[Node] = field(default_factory=list)
    starts: list[tuple[int, Size]] = field(default_factory=list)
    """For each roll, this holds its axis and the index that it brings to the front."""

    def take(self, graph: Rewriter, concat: Node) -> Tensor | None:
        """If a Concat joins the end of a tensor and its start, adds that roll and returns the tensor."""
        tail, head = (graph.producer(part, "Slice") for part in (concat.x, concat.y))
        if len(concat.inputs) != 2 or not tail or not head or tail.x is not head.x:
            return None
        x, axis = tail.x, concat.attr("axis") % tail.x.spec.rank
        start = head.result.shape[axis]
        for part, (first, count) in ((tail, (start, x.shape[axis] - start)), (head, (0, start))):
            wanted = [(first, count, 1) if other == axis else (0, size, 1) for other, size in enumerate(x.shape)]
            found = slice_ranges(part, graph.domain)
            if not graph.domain.same_shape([*itertools.chain(*found)], [*itertools.chain(*wanted)]):
                return None
        self.nodes += [concat, tail, head]
        self.starts.append((axis, start))
        return x

    def shift(self, graph: Rewriter, shape: Sequence[Size], sign: int) -> Size:
        """Returns the op's `shift_size`. `shape` is the map's, and `sign` is -1 for the rolls that undo a shift."""
        if not self.starts:
            return 0
        message = f"the roll is of {self.far.spec}, not of the map {list(shape)}"
        expect(graph.domain.same_shape(self.far.shape, shape), message)
        axes = sorted(axis for axis, _ in self.starts)
        expect(axes == [1, 2], f"the roll is over the axes {axes}, not over the height and the width, [1, 2]")
        (_, down), (_, across) = sorted(self.starts, key=lambda roll: roll[0])
        choices = [(down, across), (down - shape[1], across - shape[2])][::sign]
        shifts = [rows * sign for rows, columns in choices if graph.domain.same(rows, columns)]
        expect(shifts, "the height and the width are rolled by different amounts")
        return shifts[0]


def rolls_before(graph: Rewriter, tensor: Tensor) -> Rolls:
    rolls = Rolls(tensor)
    while (concat := graph.producer(rolls.far, "Concat")) and (rolled := rolls.take(graph, concat)):
        rolls.far = rolled
    return rolls


def rolls_after(graph: Rewriter, tensor: Tensor) -> Rolls:
    def readers(x: Tensor) -> Iterator[Node]:
        return (concat for cut in graph.users(x, "Slice") for concat in graph.users(cut.result, "Concat"))

    rolls = Rolls(tensor)
    while concat := next((concat for concat in readers(rolls.far) if rolls.take(graph, concat)), None):
        rolls.far = concat.result
    return rolls


def pads_to_windows(graph: Rewriter, shape: Sequence[Size], padded: Sequence[Size], window: int) -> bool:
    """Tells whether one map `[B, H, W, C]` is another, padded to whole windows."""
    sides = ((side + window - 1) // window * window for side in shape[1:3])
    return graph.domain.same_shape((shape[0], *sides, *shape[3:]), padded)


def window_of(graph: Rewriter, transpose: Node, reverse: bool) -> int | None:
    """Returns the window's size if the transpose cuts a map into windows or, with `reverse`, merges them again."""
    shape, perm = transpose.x.shape, permutation(transpose)
    if len(shape) != 6 or not isinstance(window := shape[4], int) or window not in shape[2:4]:
        return None
    if (perm == MERGING and shape[2] == window == 2) or _reverses(graph, transpose, window) != reverse:
        return None
    expect(perm == WINDOWS, f"its permutation is {perm}; windows have {WINDOWS}, and patch merging {MERGING}")
    return window


def _reverses(graph: Rewriter, transpose: Node, window: int) -> bool:
    """Tells whether the transpose merges windows into a map, rather than cutting a map into windows.

    When a row has as many windows as a window has columns, the shapes fit both, so the neighbouring ops decide.
    """
    batch, rows, third, fourth, _, channels = transpose.x.shape
    if third != fourth:
        return fourth == window
    after = [transpose.result, *graph.onward(transpose.result, "Reshape")]
    source, before = graph.back(transpose.x, "Reshape")
    if rolls_after(graph, after[-1]).nodes:
        return True
    if rolls_before(graph, source).nodes:
        return False

    def has_map(tensors: Sequence[Tensor]) -> bool:
        return any(graph.domain.same_shape(t.shape, (batch, rows * window, window * window, channels)) for t in tensors)

    return has_map(after) and not has_map([source, *before])
