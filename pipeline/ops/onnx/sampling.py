"""The ONNX ops that interpolate between the pixels of an image."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from pipeline.ir import Dim, Domain, Node, Shape, Size, Tensor, names, require, supported
from pipeline.ir.formulas import Index, Position, Tracer
from pipeline.ir.op import axis_of
from pipeline.ops.onnx.base import OnnxOp, listed, onnx_node
from pipeline.ops.onnx.spatial import COORDINATES, PerImage


@dataclass(frozen=True)
class Tap:
    """A tap is one of the pixels, along one axis, that a sample is interpolated from."""

    index: Index
    weight: str = ""
    """An empty weight is 1."""
    inside: str = ""
    """If this condition is given and is false, the pixel counts as 0."""


Taps: TypeAlias = Callable[[Callable[[Tap], str]], str]
"""The taps of an axis take the term of one tap, and return the sum of the terms."""
TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


def _each(*taps: Tap) -> Taps:
    return lambda term: " + ".join(map(term, taps))


def _interpolated(f: Tracer, x: Tensor, axes: Sequence[Taps], at: Position = ()) -> str:
    """Returns the sum over the taps of every axis."""
    if len(at) == len(axes):
        return f.read(x, at)

    def term(tap: Tap) -> str:
        value = _interpolated(f, x, axes, [*at, tap.index])
        value = f"{tap.weight} * {value}" if tap.weight else value
        return f.let(f"{tap.inside} ? {value} : 0" if tap.inside else value)

    return f.let(axes[len(at)](term))


def _neighbours(f: Tracer, point: str, mode: str, steepness: float) -> list[tuple[str, str]]:
    """Returns each pixel around a point, as a float, with its weight for linear or cubic interpolation."""
    first, count = f.let(f"floorf({point})"), TAPS[mode]
    pixels = [f.let(f"{first} + {step}") for step in range(1 - count // 2, 1 + count // 2)]
    return [(pixel, f.let(f"{mode}_weight({pixel} - {point}, {f.number(steepness)})")) for pixel in pixels]


class GridSample(PerImage):
    kinds = "GridSample"
    per_image = ("x0", "x1")
    needs_float32 = "coordinates need float32"
    windowed = True

    def upgraded(self, node: Node, opset: int, count: int) -> Node:
        mode = self.attrs.get("mode", "linear").removeprefix("bi")
        return onnx_node(node, self.op, node.operands, **{**self.attrs, "mode": mode})

    def has_formula(self, node: Node) -> bool:
        known = self.attribute("mode") in TAPS and self.attribute("padding_mode") in ("zeros", "border", "reflection")
        return known and node.x.spec.floating and node.x.spec.rank <= 5

    def _taps(self, f: Tracer, coordinate: str, size: Size) -> Taps:
        mode, padding, corners = map(self.attribute, ("mode", "padding_mode", "align_corners"))

        def padded(point: str) -> str:
            return point if padding == "zeros" else f.let(f"{padding}_padded<{corners}>({point}, {f.size(size)})")

        def tap(pixel: str, weight: str = "") -> Tap:
            inside, index = f.inside(f.index(f"whole({pixel})"), size)
            return Tap(index, weight, inside)

        point = f.let(f"pixel_at<{corners}>({coordinate}, {f.size(size)})")
        if mode == "nearest":
            return _each(tap(f"rintf({padded(point)})"))
        if mode == "linear":
            return _each(*itertools.starmap(tap, _neighbours(f, padded(point), mode, 0.0)))
        return _each(*(tap(padded(pixel), weight) for pixel, weight in _neighbours(f, point, mode, -0.75)))

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        image, channel, *pixel = at
        coordinates = [f.read(node.y, [image, *pixel, Index() + column]) for column in reversed(range(len(pixel)))]
        spatial = [self._taps(f, value, size) for value, size in zip(coordinates, node.x.shape[2:], strict=True)]
        return _interpolated(f, node.x, [_each(Tap(image)), _each(Tap(channel)), *spatial])


SOURCE_POINTS = {
    "half_pixel": "({i} + 0.5f) / {scale} - 0.5f",
    "half_pixel_symmetric": "{size} / 2 * (1 - {count} / ({scale} * {size})) + ({i} + 0.5f) / {scale} - 0.5f",
    "pytorch_half_pixel": "{count} > 1 ? ({i} + 0.5f) / {scale} - 0.5f : 0",
    "align_corners": "{count} > 1 ? {i} * ({size} - 1) / ({count} - 1) : 0",
    "asymmetric": "{i} / {scale}",
    "tf_crop_and_resize": "{count} > 1 ? {start} * ({size} - 1) + {i} * ({end} - {start}) * ({size} - 1) / "
    "({count} - 1) : 0.5f * ({start} + {end}) * ({size} - 1)",
}
"""These give the point in the input, which has `size` pixels, of pixel `i` of the result, which has `count`."""
ROUNDINGS = {
    "round_prefer_floor": "ceilf({} - 0.5f)",
    "round_prefer_ceil": "floorf({} + 0.5f)",
    "floor": "floorf({})",
    "ceil": "ceilf({})",
}


def _scaled(size: Size, scale: float, domain: Domain) -> Size:
    """Returns `floor(size * scale)` as ONNX Runtime computes it, in float32. ONNX's own inference uses float64."""
    lengths = (domain.values(size).astype(np.float32) * np.float32(scale)).astype(np.int64)
    if isinstance(size, int):
        return int(lengths[0])
    ratio = Fraction(scale).limit_denominator(10_000)
    exact = np.array_equal(domain.values(size) * ratio.numerator // ratio.denominator, lengths)
    require(exact, f"{size} times the scale {scale:g} has no exact formula in float32; give Resize its sizes")
    return size * ratio.numerator // ratio.denominator


class Resize(OnnxOp):
    kinds = "Resize Upsample"
    shape_slot = "x3"
    windowed = True

    def upgraded(self, node: Node, opset: int, count: int) -> Node:
        """Leaves out each input that is an empty tensor, and spells out the sampling of the older opsets."""
        operands = [tensor if tensor and 0 not in tensor.shape else None for tensor in node.operands]
        attrs, nearest = dict(self.attrs), self.attrs.get("mode", "nearest") == "nearest"
        if opset < 11 or self.op == "Upsample":
            # These opsets do not say how to round. ONNX Runtime rounds up along an axis that shrinks, and else down.
            shrinks = {scale < 1 for scale in listed(node, 1) or () if nearest and scale != 1}
            supported(len(shrinks) < 2, f"{self.op} shrinks one axis and stretches another; export it with opset 13")
            attrs |= {COORDINATES: "asymmetric", "nearest_mode": "ceil" if True in shrinks else "floor"}
            operands = [node.x, None, node.operand(1)]
        elif attrs.get(COORDINATES) == "tf_half_pixel_for_nn":  # half_pixel + 0.5, until opset 12
            floors = nearest and attrs.get("nearest_mode") == "floor"
            supported(floors, "tf_half_pixel_for_nn can be imported only with the mode nearest, rounding down")
            attrs |= {COORDINATES: "half_pixel", "nearest_mode": "round_prefer_ceil"}
        return onnx_node(node, "Resize", operands, **attrs)

    def _axes(self, node: Node) -> list[int]:
        return [axis_of(node.x.spec, axis) for axis in self.attrs.get("axes") or range(node.x.spec.rank)]

    @property
    def _stretches(self) -> bool:
        return self.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape] | None:
        shape, axes, lengths = list(node.x.shape), self._axes(node), listed(node, 3)
        if lengths and not self._stretches:
            return None
        given = lengths or listed(node, 2) or []
        require(len(given) == len(axes) and (lengths or min(given) > 0), "Resize needs a scale or size for each axis")
        for axis, value in zip(axes, given, strict=True):
            shape[axis] = value if lengths else _scaled(shape[axis], value, domain)
        return [tuple(shape)]

    def mixed_axes(self, node: Node, slot: str) -> Sequence[int]:
        axes, x, result = self._axes(node), node.x.shape, node.result.shape
        if not self._stretches or self.attrs.get(COORDINATES) == "tf_crop_and_resize":
            return axes
        scaled = [axis for axis, scale in zip(axes, listed(node, 2) or (), strict=False) if scale != 1]
        # Interpolation reads its neighbours even at a weight of 0, which would spread one sample's NaN to the next.
        blended = () if self.attrs.get("mode", "nearest") == "nearest" else range(2, len(x))
        return [*scaled, *blended, *(axis for axis, size in enumerate(x) if size != result[axis])]

    def may_name(self, node: Node, setting: str, batch: Dim) -> bool:
        """Refuses to stretch a constant across the samples."""
        return setting == self.shape_slot and bool(names(batch) & names(*node.x.shape))

    def has_formula(self, node: Node) -> bool:
        mode, rounding, points = map(self.attribute, ("mode", "nearest_mode", COORDINATES))
        known = mode in TAPS and rounding in ROUNDINGS and points in SOURCE_POINTS
        return known and (mode == "nearest" or node.x.spec.floating)

    def _scales(self, f: Tracer, node: Node) -> dict[int, str]:
        """Returns the scale of each axis that is resized."""
        axes, x, crops = self._axes(node), node.x.shape, self.attribute(COORDINATES) == "tf_crop_and_resize"
        if not (lengths := listed(node, 3)):
            scales = zip(axes, listed(node, 2) or (), strict=True)
            return {axis: f.number(scale) for axis, scale in scales if scale != 1 or crops}
        sizes = dict(zip(axes, lengths, strict=True))
        ratios = {axis: f.let(f"float({f.size(n)}) / float({f.size(x[axis])})") for axis, n in sizes.items()}
        if self._stretches:
            return {axis: ratio for axis, ratio in ratios.items() if crops or not f.domain.same(sizes[axis], x[axis])}
        function = "smaller" if self.attribute("keep_aspect_ratio_policy") == "not_larger" else "larger"
        return dict.fromkeys(axes, f.let(functools.reduce(f"{function}({{}}, {{}})".format, ratios.values())))

    def _point(self, f: Tracer, node: Node, axis: int, index: Index, scale: str) -> str:
        values = {"i": f.text(index), "size": f.size(node.x.shape[axis]), "count": f.size(node.result.shape[axis])}
        if self.attribute(COORDINATES) == "tf_crop_and_resize":
            axes, region = self._axes(node), node.operand(1)
            for name, column in (("start", axes.index(axis)), ("end", axes.index(axis) + len(axes))):
                values[name] = f.read(region, [Index() + column]) if region else str(int(name == "end"))
        floats = {name: f"float({value})" for name, value in values.items()}
        return f.let(SOURCE_POINTS[self.attribute(COORDINATES)].format(scale=scale, **floats), "float")

    def _taps(self, f: Tracer, point: str, scale: str, size: Size) -> Taps:
        mode, steepness = self.attribute("mode"), self.attribute("cubic_coeff_a")

        def nearest(pixel: str) -> Index:
            return f.index(f"nearest_inside(whole({pixel}), {f.size(size)})")

        if mode == "nearest":
            return _each(Tap(nearest(ROUNDINGS[self.attribute("nearest_mode")].format(point))))
        if not (self.attribute("antialias") or self.attribute("exclude_outside")):
            return _each(*(Tap(nearest(pixel), weight) for pixel, weight in _neighbours(f, point, mode, steepness)))
        # Antialiasing widens the filter by as much as the image shrinks. The weights are scaled to add up to 1.
        narrowing = f.let(f"fminf({scale}, 1.f)" if self.attribute("antialias") else "1.f")
        reach = f.let(f"ceilf({TAPS[mode] // 2} / {narrowing})")

        def tap(step: Index) -> Tap:
            pixel = f.let(f"floorf({point}) - {reach} + 1 + {f.text(step)}")
            weight = f"{mode}_weight(({pixel} - {point}) * {narrowing}, {f.number(steepness)})"
            inside = f"Index(whole({pixel})) < {f.size(size)}" if self.attribute("exclude_outside") else "true"
            return Tap(nearest(pixel), f.let(f"{inside} ? {weight} : 0"))

        def summed(term: Callable[[Tap], str]) -> str:
            return f.loop("Sum<float>", f"Index(2 * {reach})", lambda step: term(tap(step)))

        return lambda term: f"{summed(term)} / {summed(lambda tap: tap.weight)}"

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        axes, conditions = [_each(Tap(index)) for index in at], []
        for axis, scale in self._scales(f, node).items():
            point, size = self._point(f, node, axis, at[axis], scale), node.x.shape[axis]
            axes[axis] = self._taps(f, point, scale, size)
            conditions.append(f"{point} >= 0 && {point} <= float({f.size(size)}) - 1")
        value = _interpolated(f, node.x, axes)
        if self.attribute(COORDINATES) != "tf_crop_and_resize":
            return value
        return f"{' && '.join(conditions)} ? {value} : {f.number(self.attribute('extrapolation_value'))}"
