"""The ONNX ops that rearrange, repeat or make up values, in shapes that their inputs spell out."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from pipeline.base.dims import Shape, Size, volume
from pipeline.base.dtypes import widened
from pipeline.ir import Builder, Domain, Node, Strides, Tensor, literal, require
from pipeline.ir.formulas import Position, Tracer
from pipeline.ir.op import axis_of
from pipeline.ops.onnx.base import KeepsDtype, OnnxOp, listed, listed_axes, onnx_node, reshape_node, sizes
from pipeline.ops.onnx.elementwise import stretched
from pipeline.ops.shared_traits import Joins, Regroups, joined_shape

FAR = 2**61
"""Slices end at the largest int64, which would overflow in a sum."""
PADDING = {"edge": "nearest_inside", "reflect": "reflected", "wrap": "wrapped"}
"""For each mode of Pad, this function of plugin_src/elementwise/formulas.cuh finds the index that is copied."""


class _Moves(KeepsDtype):
    """An op that passes on its first operand's values. It can mix samples only in ways that show in the shape."""

    moved: ClassVar[tuple[str, ...]] = ("x0",)
    mixing_shows = True

    def changes_nothing(self, node: Node, domain: Domain) -> bool:
        return domain.same_shape(self.results(node, domain, 1)[0].shape, node.x.shape)

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        return [node.x] if self.changes_nothing(node, builder.domain) else builder.add(node, count)


class Reshape(Regroups, _Moves):
    kinds = "Reshape Squeeze Unsqueeze Flatten"
    numpy = {"Reshape": lambda x, shape, allowzero: x.reshape(shape)}
    shape_slot = "x1"

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        (spec,) = self.results(node, builder.domain, count)
        same = builder.domain.same_shape(spec.shape, node.x.shape)
        node = reshape_node(node, node.x, spec.shape)
        return [node.x] if same else builder.add(node)

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        x = node.x.shape
        if self.op == "Flatten":
            return [(volume(x[: self.attrs.get("axis", 1)]), volume(x[self.attrs.get("axis", 1) :]))]
        if self.op == "Unsqueeze":
            shape = list(x)
            for axis in sorted(listed_axes(node, 1, len(x) + len(listed(node, 1) or ())) or ()):
                shape.insert(axis, 1)
            return [tuple(shape)]
        if self.op == "Squeeze":
            if (axes := listed_axes(node, 1, len(x))) is None:
                axes = [axis for axis, size in enumerate(x) if (domain.values(size) == 1).any()]
            for axis in axes:
                domain.equal(x[axis], 1, f"Squeeze removes axis {axis} of {list(x)} only when its length is 1")
            return [tuple(size for axis, size in enumerate(x) if axis not in axes)]
        asked, keeps = listed(node, 1) or [], not self.attrs.get("allowzero")
        shape = [x[axis] if size == 0 and keeps and axis < len(x) else size for axis, size in enumerate(asked)]
        message = f"the input {list(x)} does not fill the shape {asked}"
        given = [size for size in shape if size != -1]
        require(len(shape) - len(given) <= 1 and all((domain.values(size) >= 0).all() for size in given), message)
        if -1 in shape:
            shape[shape.index(-1)] = domain.quotient(volume(x), volume(given), message)
        else:
            domain.equal(volume(x), volume(given), message)
        return [tuple(shape)]

    def restride(self, node: Node, strides: Strides, result: Tensor, domain: Domain) -> Strides:
        return strides

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        return f.read_as(node.x, at, node.result.shape)


def before_permuting(at: Position, perm: Sequence[int]) -> Position:
    """Returns the position from which a transpose takes the element at `at`."""
    return [at[perm.index(axis)] for axis in range(len(perm))]


def permutation(transpose: Node) -> list[int]:
    return transpose.attr("perm") or list(reversed(range(transpose.x.spec.rank)))


class Transpose(_Moves):
    kinds = "Transpose"
    numpy = {"Transpose": lambda x, perm=None: x.transpose(perm)}
    permutes = True

    def changes_nothing(self, node: Node, domain: Domain) -> bool:
        return False

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        perm, x = permutation(node), node.x
        require(sorted(perm) == list(range(x.spec.rank)), f"perm {perm} must list each axis of {x.spec} once")
        return [tuple(x.shape[axis] for axis in perm)]

    def restride(self, node: Node, strides: Strides, result: Tensor, domain: Domain) -> Strides:
        return strides.transposed(*permutation(node))

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        return f.read(node.x, before_permuting(at, permutation(node)))


def _slice(x: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(starts[i], ends[i], 1 if steps is None else steps[i])
    return x[tuple(index)]


def _clamped(index: Size, length: Size, low: Size, high: Size, domain: Domain) -> Size:
    index = max(-FAR, min(index, FAR)) if isinstance(index, int) else index
    negative = domain.values(index) < 0
    require(negative.all() or not negative.any(), f"the slice's bound {index} changes sign; narrow the dims")
    return domain.most(domain.least(index + length if negative.all() else index, high), low)


def slice_ranges(node: Node, domain: Domain) -> list[tuple[Size, Size, int]]:
    """Returns the first index, the count and the stride of a Slice along each axis."""
    starts, ends = listed(node, 1) or [], listed(node, 2) or []
    axes, strides = listed_axes(node, 3, node.x.spec.rank) or range(len(starts)), listed(node, 4) or [1] * len(starts)
    ranges: list[tuple[Size, Size, int]] = [(0, size, 1) for size in node.x.shape]
    require(len(starts) == len(ends) == len(axes) == len(strides) <= len(ranges), "Slice's inputs differ in length")
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        require(isinstance(stride, int) and stride, f"a slice's step must be a fixed number, not 0; found {stride}")
        length, back = node.x.shape[axis], 1 if stride < 0 else 0
        first = _clamped(start, length, 0, length - back, domain)
        span = _clamped(end, length, -back, length - back, domain) - first
        ranges[axis] = (first, domain.most(((-span if back else span) + abs(stride) - 1) // abs(stride), 0), stride)
    return ranges


class Slice(_Moves):
    kinds = "Slice"
    numpy = {"Slice": _slice}

    def changes_nothing(self, node: Node, domain: Domain) -> bool:
        return min(listed(node, 4) or [1]) > 0 and super().changes_nothing(node, domain)

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        return [tuple(length for _, length, _ in slice_ranges(node, domain))]

    def mixed_axes(self, node: Node, slot: str) -> Sequence[int]:
        steps = listed(node, 4) or []
        return [axis for axis, step in zip(listed(node, 3) or range(len(steps)), steps, strict=False) if step != 1]

    def restride(self, node: Node, strides: Strides, result: Tensor, domain: Domain) -> Strides:
        for axis, (first, length, stride) in enumerate(slice_ranges(node, domain)):
            strides = strides.sliced(axis, first, length, stride, domain)
        return strides

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        ranges = zip(at, slice_ranges(node, f.domain), strict=True)
        return f.read(node.x, [index * max(-FAR, min(stride, FAR)) + first for index, (first, _, stride) in ranges])

    def prefix_slots(self, node: Node) -> Sequence[str]:
        from_start = all(isinstance(start, int) and start >= 0 for start in listed(node, 1) or ())
        return ["x0", "x2"] if from_start and min(listed(node, 4) or [1]) > 0 else []


class Concat(Joins, _Moves):
    kinds = "Concat"
    numpy = {"Concat": lambda *parts, axis: np.concatenate(parts, axis)}

    def upgraded(self, node: Node, opset: int, count: int) -> Node:
        parts = [part for part in node.inputs.values() if volume(part.shape) != 0]
        return onnx_node(node, self.op, parts or [node.x], **self.attrs)

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        return [joined_shape(list(node.specs.values()), self.attrs["axis"], domain)]

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        axis, choices = axis_of(node.x.spec, self.attrs["axis"]), ""
        along = at[axis]
        for part in node.inputs.values():
            inside, index = f.inside(along, part.shape[axis])
            choices += f"{inside} ? {f.read(part, [*at[:axis], index, *at[axis + 1 :]])} : "
            along -= part.shape[axis]
        return f"{choices}0"


class Split(_Moves):
    kinds = "Split"
    numpy = {"Split": lambda x, lengths, axis=0: tuple(np.split(x, np.cumsum(lengths)[:-1], axis))}

    def upgraded(self, node: Node, opset: int, count: int) -> Node:
        """Spells out the lengths of even parts, of which the last may be shorter."""
        axis = self.attrs.get("axis", 0)
        length = node.x.shape[axis_of(node.x.spec, axis)]
        part = (length + count - 1) // count
        lengths = node.operand(1) or sizes([*[part] * (count - 1), length - part * (count - 1)])
        return onnx_node(node, self.op, [node.x, lengths], axis=axis)

    def changes_nothing(self, node: Node, domain: Domain) -> bool:
        return False

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        x, axis, lengths = node.x.shape, axis_of(node.x.spec, self.attrs["axis"]), listed(node, 1) or []
        domain.equal(sum(lengths), x[axis], f"the parts {lengths} do not add up to axis {axis} of {list(x)}")
        return [(*x[:axis], length, *x[axis + 1 :]) for length in lengths]

    def restride(self, node: Node, strides: Strides, result: Tensor, domain: Domain) -> Strides:
        axis = axis_of(node.x.spec, self.attrs["axis"])
        first = sum(part.shape[axis] for part in node.outputs[: node.outputs.index(result)])
        return strides.sliced(axis, first, result.shape[axis], 1, domain)


class Repeat(_Moves):
    kinds = "Expand Tile"
    numpy = {"Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))}
    shape_slot = "x1"

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        given = listed(node, 1) or []
        if self.op == "Expand":
            return [stretched([node.x.shape, tuple(given)], domain)]
        require(len(given) == node.x.spec.rank, f"Tile has the repeats {given} for the input {node.x.spec}")
        return [tuple(size * repeats for size, repeats in zip(node.x.shape, given, strict=True))]

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        if self.op == "Expand":
            return f.read(node.x, at)
        axes = zip(at, node.x.shape, listed(node, 1) or [], strict=True)
        return f.read(node.x, [index if repeats == 1 else f.remainder(index, size) for index, size, repeats in axes])


def paddings(pad: Node) -> list[tuple[Size, Size]]:
    """Returns what a Pad adds before and after each axis."""
    rank, pads = pad.x.spec.rank, listed(pad, 1) or []
    axes = listed_axes(pad, 3, rank) or range(rank)
    require(len(pads) == 2 * len(axes), f"Pad has {len(pads)} pads for {len(axes)} axes")
    given = {axis: (pads[index], pads[index + len(axes)]) for index, axis in enumerate(axes)}
    return [given.get(axis, (0, 0)) for axis in range(rank)]


class Pad(_Moves):
    kinds = "Pad"
    moved = ()

    def upgraded(self, node: Node, opset: int, count: int) -> Node:
        if "value" not in (attrs := dict(self.attrs)):
            return node
        return onnx_node(node, self.op, [node.x, node.y, literal(attrs.pop("value"), "float32")], **attrs)

    def changes_nothing(self, node: Node, domain: Domain) -> bool:
        return all(domain.same(size, 0) for sides in paddings(node) for size in sides)

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        return [tuple(size + sum(sides) for size, sides in zip(node.x.shape, paddings(node), strict=True))]

    def mixed_axes(self, node: Node, slot: str) -> Sequence[int]:
        return [axis for axis, sides in enumerate(paddings(node)) if any(sides)]

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        """A negative pad crops the axis, and the padding is then made from what is left."""
        mode, source, conditions = self.attribute("mode"), list(at), ["true"]
        for axis, (before, after) in enumerate(paddings(node)):
            cropped = f.domain.most(-before, 0)
            length = node.x.shape[axis] - cropped - f.domain.most(-after, 0)
            index = at[axis] - before - cropped
            if not f.domain.same(length, node.result.shape[axis]) and mode == "constant":
                inside, index = f.inside(index, length)
                conditions.append(inside)
            elif not f.domain.same(length, node.result.shape[axis]):
                index = f.index(f"{PADDING[mode]}({f.signed(index)}, {f.size(length)})")
            source[axis] = index + cropped
        value, fill = f.read(node.x, source), node.operand(2)
        return f"{' && '.join(conditions)} ? {value} : {f.read(fill) if fill else 0}"

    def has_formula(self, node: Node) -> bool:
        return self.attribute("mode") in ("constant", *PADDING)

    def prefix_slots(self, node: Node) -> Sequence[str]:
        return ["x1"] if self.neutral(node, "x0") is not None else []

    def neutral(self, node: Node, slot: str) -> float | None:
        """Returns its constant, unless the place where the input starts in the result is not fixed."""
        fixed = all(isinstance(before, int) for before, _ in paddings(node))
        if not fixed or self.attrs.get("mode", "constant") != "constant":
            return None
        return value.number if (value := node.operand(2)) else 0


class CenterCropPad(OnnxOp):
    kinds = "CenterCropPad"

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        axes = [axis_of(node.x.spec, axis) for axis in self.attrs.get("axes") or range(node.x.spec.rank)]
        given = dict(zip(axes, listed(node, 1) or (), strict=True))
        return [tuple(given.get(axis, size) for axis, size in enumerate(node.x.shape))]


class ShapeOf(OnnxOp):
    kinds = "Shape Size"

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        shape = node.x.shape[self.attrs.get("start", 0) : self.attrs.get("end")]
        return [literal(np.array(shape if self.op == "Shape" else volume(shape), object))]


class Filled(OnnxOp):
    """An op whose only input is its result's shape."""

    kinds = "HannWindow HammingWindow BlackmanWindow"

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        return [tuple(listed(node, 0) or ())]


class ConstantOfShape(Filled):
    kinds = "ConstantOfShape"
    numpy = {kinds: lambda shape, value=None: np.full(shape, np.float32(0) if value is None else value.flat[0])}
    shape_slot = "x0"

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        spec = node.result.spec.shaped()
        value = literal(np.reshape(self.attrs.get("value", 0), ()), widened(spec.dtype))
        return f.read(value.converted(value.name, spec))
