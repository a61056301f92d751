"""The rules for window partition and reverse with their rolls, and for patch merging."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pipeline.config.domain import Domain
from pipeline.dims import Shape, Size
from pipeline.importing.shapes import paddings, slice_ranges
from pipeline.importing.steps import Graph, Step, Tensor, Unlike, expect, expect_private
from pipeline.importing.strides import Strides, back, followed, makers, onward, permutation
from pipeline.ops.patch_merging import PatchMerging
from pipeline.ops.reverse_roll import ReverseRoll
from pipeline.ops.window_partition import WindowPartition

_WINDOWS, _MERGE = [0, 1, 3, 2, 4, 5], [0, 1, 3, 4, 2, 5]


@dataclass
class _Rolls:
    """The rolls on one side of a transpose."""

    far: Tensor
    """The tensor at their other end."""
    steps: list[Step] = field(default_factory=list)
    starts: list[tuple[int, Size]] = field(default_factory=list)
    """Each one's axis, and the index that it brings to the front."""


def _roll(concat: Step, fit: Domain) -> tuple[Tensor, int, Size] | None:
    """If it joins the end of a tensor and its start: that tensor, the axis, and where the end begins."""
    tail, head = (part.made_by("Slice") for part in (concat.inputs[0], concat.inputs[-1]))
    if len(concat.inputs) != 2 or not tail or not head or tail.x is not head.x:
        return None
    x, axis = tail.x, concat.attrs["axis"] % tail.x.spec.rank
    start = head.result.shape[axis]
    for part, (first, count) in ((tail, (start, x.shape[axis] - start)), (head, (0, start))):
        wanted = [(first, count, 1) if other == axis else (0, size, 1) for other, size in enumerate(x.shape)]
        if not all(map(fit.same, itertools.chain(*slice_ranges(part, fit)), itertools.chain(*wanted))):
            return None
    return x, axis, start


def _rolls_before(tensor: Tensor, fit: Domain) -> _Rolls:
    rolls = _Rolls(tensor)
    while (concat := rolls.far.made_by("Concat")) and (found := _roll(concat, fit)):
        rolls.far = found[0]
        rolls.steps += [concat, *makers(concat.inputs)]
        rolls.starts.append(found[1:])
    return rolls


def _rolls_after(tensor: Tensor, fit: Domain) -> _Rolls:
    def readers(x: Tensor) -> Iterator[Step]:
        return (
            concat for cut in x.users if cut.kind == "Slice" for concat in cut.result.users if concat.kind == "Concat"
        )

    rolls = _Rolls(tensor)
    while hit := next(((concat, found) for concat in readers(rolls.far) if (found := _roll(concat, fit))), None):
        concat, found = hit
        rolls.far = concat.result
        rolls.steps += [concat, *makers(concat.inputs)]
        rolls.starts.append(found[1:])
    return rolls


def _shift(rolls: _Rolls, shape: Sequence[Size], sign: int, graph: Graph) -> Size:
    """The op's `shift_size`. `shape` is the map's, and `sign` is -1 for the rolls that undo a shift."""
    if not rolls.starts:
        return 0
    expect(graph.same(rolls.far.shape, tuple(shape)), f"the roll is of {rolls.far.spec}, not of the map {list(shape)}")
    axes = sorted(axis for axis, _ in rolls.starts)
    expect(axes == [1, 2], f"the roll is over the axes {axes}, not over the height and the width, [1, 2]")
    (_, down), (_, across) = sorted(rolls.starts, key=lambda roll: roll[0])
    choices = [(down, across), (down - shape[1], across - shape[2])][::sign]
    shifts = [rows * sign for rows, columns in choices if graph.domain.same(rows, columns)]
    expect(shifts, "the height and the width are rolled by different amounts")
    return shifts[0]


def _reaches_whole_windows(sides: Sequence[Size], padded: Sequence[Size], window: int, graph: Graph) -> bool:
    return graph.same(tuple((side + window - 1) // window * window for side in sides), tuple(padded))


def _partition(graph: Graph, transpose: Step, window: int) -> None:
    batch, rows, _, columns, _, channels = transpose.x.shape
    shape: Shape = (batch, rows * window, columns * window, channels)
    rolled, path = back(transpose.x, "Reshape")
    rolls = _rolls_before(rolled, graph.domain)
    shift, source, sides = _shift(rolls, shape, 1, graph), rolls.far, shape[1:3]
    old = [transpose, *makers(path), *rolls.steps]
    if ((pad := source.made_by("Pad")) and source.user is not None) or (pad and rolls.steps):
        fill = pad.operand(2)
        zeros = pad.attrs.get("mode", "constant") == "constant" and (not fill or fill.number == 0)
        fits = zeros and graph.same(source.shape, shape) and all(before == 0 for before, _ in paddings(pad))
        fits = fits and graph.same(pad.x.shape[::3], shape[::3])
        if fits and _reaches_whole_windows(pad.x.shape[1:3], sides, window, graph):
            source, sides = pad.x, pad.x.shape[1:3]
            old.append(pad)
    if len(old) == 1 + len(path):  # the reshapes cost nothing, so others may use them
        old, source = [transpose], transpose.x
    expect_private(old, transpose.result)
    op = WindowPartition(
        window_size=window, input_resolution=(sides[0], sides[1]), shift_size=shift, pad=sides != shape[1:3]
    )
    graph.replace(old, op, {"x": source}, transpose.result, view=(batch, op.tokens, channels))


def _reverse(graph: Graph, transpose: Step, window: int) -> None:
    batch, rows, columns, _, _, channels = transpose.x.shape
    shape: Shape = (batch, rows * window, columns * window, channels)
    path = onward(transpose.result, "Reshape")
    rolls = _rolls_after([transpose.result, *path][-1], graph.domain)
    shift, result, sides = _shift(rolls, shape, -1, graph), rolls.far, shape[1:3]
    old = [transpose, *makers(path), *rolls.steps]
    if (crops := onward(result, "Slice")[:2]) and graph.same(result.shape, shape):
        kept = crops[-1].shape
        corner = all(
            first == 0 and by == 1 for cut in makers(crops) for first, _, by in slice_ranges(cut, graph.domain)
        )
        if corner and graph.same(kept[::3], shape[::3]) and _reaches_whole_windows(kept[1:3], sides, window, graph):
            result, sides = crops[-1], kept[1:3]
            old += makers(crops)
    expect_private(old, result)
    op = ReverseRoll(
        window_size=window, input_resolution=(sides[0], sides[1]), shift_size=shift, pad=sides != shape[1:3]
    )
    graph.replace(old, op, {"x": transpose.x}, result, view=(batch * rows * columns, window * window, channels))


def _rather_reverses(graph: Graph, transpose: Step) -> bool:
    """When a row has as many windows as a window has columns, the shapes fit both. The neighbours tell which."""
    batch, rows, window, _, _, channels = transpose.x.shape
    whole = (batch, rows * window, window * window, channels)
    after = [transpose.result, *onward(transpose.result, "Reshape")]
    if _rolls_after(after[-1], graph.domain).steps:
        return True
    source, before = back(transpose.x, "Reshape")
    if _rolls_before(source, graph.domain).steps:
        return False
    return any(graph.same(t.shape, whole) for t in after) and not any(
        graph.same(t.shape, whole) for t in (source, *before)
    )


def windows(graph: Graph, transpose: Step) -> None:
    """A transpose of six axes, with the rolls, padding or crop beside it."""
    shape, perm = transpose.x.shape, permutation(transpose)
    if len(shape) != 6 or not isinstance(window := shape[4], int) or window not in shape[2:4]:
        return
    if perm == _MERGE and shape[2] == window == 2:
        op = PatchMerging(input_resolution=(2 * shape[1], 2 * shape[3]))
        graph.replace([transpose], op, {"x": transpose.x}, transpose.result, view=(shape[0], op.tokens, shape[5]))
        return
    expect(perm == _WINDOWS, f"its permutation is {perm}; windows have {_WINDOWS}, and patch merging {_MERGE}")
    reverses = shape[3] == window and (shape[2] != window or _rather_reverses(graph, transpose))
    (_reverse if reverses else _partition)(graph, transpose, window)


def merging_by_slices(graph: Graph, concat: Step) -> None:
    """Four slices of every second row and column, side by side."""
    traced, fit = [back(part, "Slice") for part in concat.inputs], graph.domain
    x = traced[0][0]
    if len(traced) != 4 or x.spec.rank != 4 or not all(source is x and path for source, path in traced):
        return
    batch, height, width, channels = x.shape
    if not all(graph.same(part.shape, (batch, height // 2, width // 2, channels)) for part in concat.inputs):
        return
    expect(concat.attrs["axis"] in (-1, 3), "the slices are not joined along the channels")
    expect(fit.same(height % 2, 0) and fit.same(width % 2, 0), "the height and the width are not always even")
    for (_, path), (column, row) in zip(traced, itertools.product((0, 1), repeat=2), strict=True):
        wanted = Strides.of(x.shape).sliced(1, row, height // 2, 2, fit).sliced(2, column, width // 2, 2, fit)
        if not followed(x, path, fit).reads_like(wanted, fit):
            raise Unlike("the slices are not in the order top left, bottom left, top right, bottom right")
    old = [concat, *makers(tensor for _, path in traced for tensor in path)]
    expect_private(old, concat.result)
    op = PatchMerging(input_resolution=(height, width))
    graph.replace(old, op, {"x": x}, concat.result, view=(batch, op.tokens, channels))
