"""Exact shape rules for the ONNX ops that compute with sizes. ONNX's own inference does the rest."""

from collections.abc import Callable, Sequence
from typing import Any

from pipeline.config.domain import Domain, require
from pipeline.dims import Shape, Size, volume
from pipeline.importing.arithmetic import least, most
from pipeline.importing.steps import Step, Tensor, Unsupported
from pipeline.ops.base import axis_of, broadcast

FAR = 2**61
"""Slices end at the largest int64, which would overflow in a sum."""


def listed(step: Step, position: int) -> list[Any] | None:
    """The values of an input that steers the step, or None if it is left out."""
    if (tensor := step.operand(position)) is None:
        return None
    if tensor.values is None:
        raise Unsupported(f"the shape of {step.kind}'s result depends on data, but shapes must follow from the dims")
    return tensor.values.ravel().tolist()


def _axes(step: Step, position: int, rank: int) -> list[int] | None:
    axes = listed(step, position)
    for axis in axes or ():
        require(isinstance(axis, int) and -rank <= axis < rank, f"axis {axis} is outside a tensor of {rank} axes")
    return axes and [axis % rank for axis in axes]


def _reshape(step: Step, fit: Domain) -> Shape:
    x, asked = step.x.shape, listed(step, 1) or []
    keeps = not step.attrs.get("allowzero")
    shape = [x[axis] if size == 0 and keeps and axis < len(x) else size for axis, size in enumerate(asked)]
    message = f"the input {list(x)} does not fill the shape {asked}"
    require(shape.count(-1) <= 1 and all((fit.values(size) >= 0).all() for size in shape if size != -1), message)
    known = volume(size for size in shape if size != -1)
    if -1 in shape:
        shape[shape.index(-1)] = fit.quotient(volume(x), known, message)
    else:
        fit.equal(volume(x), known, message)
    return tuple(shape)


def _squeeze(step: Step, fit: Domain) -> Shape:
    x = step.x.shape
    axes = _axes(step, 1, len(x))
    if axes is None:
        axes = [axis for axis, size in enumerate(x) if (fit.values(size) == 1).any()]
    for axis in axes:
        fit.equal(x[axis], 1, f"Squeeze removes axis {axis} of {list(x)} only when its length is 1")
    return tuple(size for axis, size in enumerate(x) if axis not in axes)


def _unsqueeze(step: Step, fit: Domain) -> Shape:
    shape = list(step.x.shape)
    for axis in sorted(_axes(step, 1, len(shape) + len(listed(step, 1) or ())) or ()):
        shape.insert(axis, 1)
    return tuple(shape)


def _flatten(step: Step, fit: Domain) -> Shape:
    axis = step.attrs.get("axis", 1)
    return volume(step.x.shape[:axis]), volume(step.x.shape[axis:])


RESHAPES: dict[str, Callable[[Step, Domain], Shape]] = {
    "Reshape": _reshape,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Flatten": _flatten,
}


def slice_ranges(step: Step, fit: Domain) -> list[tuple[Size, Size, int]]:
    """The first index, the count and the stride along each axis."""
    starts, ends = listed(step, 1) or [], listed(step, 2) or []
    axes, strides = _axes(step, 3, step.x.spec.rank) or range(len(starts)), listed(step, 4) or [1] * len(starts)
    ranges: list[tuple[Size, Size, int]] = [(0, size, 1) for size in step.x.shape]
    require(len(starts) == len(ends) == len(axes) == len(strides) <= len(ranges), "Slice's inputs differ in length")
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        require(isinstance(stride, int) and stride, f"a slice's step must be a fixed number, not 0; found {stride}")
        length, back = step.x.shape[axis], int(stride < 0)
        first = _clamped(start, length, 0, length - back, fit)
        span = (_clamped(end, length, -back, length - back, fit) - first) * (1 - 2 * back)
        ranges[axis] = (first, most((span + abs(stride) - 1) // abs(stride), 0, fit), stride)
    return ranges


def _clamped(index: Size, length: Size, low: Size, high: Size, fit: Domain) -> Size:
    index = max(-FAR, min(index, FAR)) if isinstance(index, int) else index
    negative = fit.values(index) < 0
    require(negative.all() or not negative.any(), f"the slice's bound {index} changes sign; narrow the dims")
    return most(least(index + length if negative.all() else index, high, fit), low, fit)


def _concat(step: Step, fit: Domain) -> list[Shape]:
    first, axis = step.x.shape, axis_of(step.x.spec, step.attrs["axis"])
    for part in step.inputs[1:]:
        message = f"the inputs {list(first)} and {part.spec} may differ only in axis {axis}"
        require(part.spec.rank == len(first), message)
        for other in set(range(len(first))) - {axis}:
            fit.equal(first[other], part.shape[other], message)
    return [(*first[:axis], sum(part.shape[axis] for part in step.inputs), *first[axis + 1 :])]


def _split(step: Step, fit: Domain) -> list[Shape]:
    x, axis, lengths = step.x.shape, axis_of(step.x.spec, step.attrs.get("axis", 0)), listed(step, 1) or []
    fit.equal(sum(lengths), x[axis], f"the parts {lengths} do not add up to axis {axis} of {list(x)}")
    return [(*x[:axis], length, *x[axis + 1 :]) for length in lengths]


def _stretched(shapes: Sequence[Shape], fit: Domain) -> list[Shape]:
    result: Shape = ()
    for shape in shapes:
        ones = tuple(1 if fit.same(size, 1) else size for size in shape)
        result = broadcast(fit, result, ones, f"the shapes {list(result)} and {list(shape)} do not broadcast")
    return [result]


def _pad(step: Step, fit: Domain) -> list[Shape]:
    shape = list(step.x.shape)
    return [tuple(size + before + after for size, (before, after) in zip(shape, paddings(step), strict=True))]


def paddings(step: Step) -> list[tuple[Size, Size]]:
    """Before and after each axis."""
    rank, pads = step.x.spec.rank, listed(step, 1) or []
    axes = _axes(step, 3, rank) or range(rank)
    require(len(pads) == 2 * len(axes), f"Pad has {len(pads)} pads for {len(axes)} axes")
    given = {axis: (pads[index], pads[index + len(axes)]) for index, axis in enumerate(axes)}
    return [given.get(axis, (0, 0)) for axis in range(rank)]


def _tile(step: Step, fit: Domain) -> list[Shape]:
    repeats = listed(step, 1) or []
    require(len(repeats) == step.x.spec.rank, f"Tile has the repeats {repeats} for the input {step.x.spec}")
    return [tuple(size * count for size, count in zip(step.x.shape, repeats, strict=True))]


def _elementwise(step: Step, fit: Domain) -> list[Shape]:
    return _stretched([tensor.shape for tensor in step.inputs], fit)


# Their results have the type of their first input.
RULES: dict[str, Callable[[Step, Domain], list[Shape]]] = {
    "Slice": lambda step, fit: [tuple(count for _, count, _ in slice_ranges(step, fit))],
    "Concat": _concat,
    "Split": _split,
    "Expand": lambda step, fit: _stretched([step.x.shape, tuple(listed(step, 1) or ())], fit),
    "Pad": _pad,
    "Tile": _tile,
    **dict.fromkeys(["Add", "Sub", "Mul", "Div"], _elementwise),
}


def even_parts(x: Tensor, axis: int, count: int) -> list[Size]:
    """What a Split without lengths makes: the last part may be shorter."""
    length = x.shape[axis_of(x.spec, axis)]
    part = (length + count - 1) // count
    return [*[part] * (count - 1), length - part * (count - 1)]
