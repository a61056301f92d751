from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Annotated, ClassVar

import numpy as np
from pydantic import Field

from pipeline.config.domain import Domain
from pipeline.config.fields import Natural, Pair, Positive
from pipeline.dims import Size, concrete, volume
from pipeline.ops.base import (
    Kernel,
    Op,
    Packed,
    Results,
    Site,
    Specs,
    Values,
    expect_shape,
    expect_weight,
    ranked,
)
from pipeline.specs import Spec

if TYPE_CHECKING:
    from onnx_ir import Value

    from pipeline.ops.emitter import Emitter


FAR = 2.0**24
"""An offset this large, or NaN, samples nothing."""
Step = Pair[Annotated[Positive, Field(le=1 << 16)]]


class Conv2d(Op):
    """A convolution of `[N, C, H, W]` with the filter `[O, C / groups, kh, kw]`."""

    op = "conv2d"
    weights = ("filter", "bias")
    optional: ClassVar[tuple[str, ...]] = ("bias",)

    strides: Step = (1, 1)
    """One number, or `[height, width]`."""
    paddings: Pair[Annotated[Natural, Field(le=1 << 16)]] = (0, 0)
    """Zeros on both sides. One number, or `[height, width]`."""
    dilations: Step = (1, 1)
    """One number, or `[height, width]`."""
    groups: Positive = 1
    """Divides C and O."""

    @property
    def offset_groups(self) -> int:
        return 1

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        x, weight = t["x"], t["filter"]
        batch, channels, *sides = ranked(x, "[N, C, H, W]")
        outputs, depth, *kernel = ranked(weight, "[O, C / groups, kh, kw]", "filter")
        fit.quotient(
            outputs,
            self.groups,
            f"groups {self.groups} must divide the {outputs} filters of {weight}",
            "attrs",
            "groups",
        )
        message = (
            f"the filter {weight} with groups {self.groups} takes {depth * self.groups} channels, but the input is {x}"
        )
        fit.equal(channels, depth * self.groups, message, "weights", "filter")
        expect_weight(t, fit, "bias", outputs)
        shape = [batch, outputs]
        for side, size, stride, padding, dilation in zip(
            sides, kernel, self.strides, self.paddings, self.dilations, strict=True
        ):
            room = side + 2 * padding - dilation * (size - 1)
            message = f"the filter {weight} with dilations {list(self.dilations)} is larger than the input {x}"
            fit.positive(room, f"{message} with paddings {list(self.paddings)}", "attrs")
            shape.append((room - 1) // stride + 1)
        return [x.shaped(*shape)]

    def define(self, g: Emitter, v: Values) -> Results:
        attrs = {"strides": list(self.strides), "pads": [*self.paddings] * 2, "dilations": list(self.dilations)}
        return [g.Conv(v["x"], v["filter"], v.get("bias"), group=self.groups, **attrs)]

    def kernel(self, site: Site) -> Kernel:
        outputs, depth, height, width = concrete(site.operands["filter"].shape, {})
        # A segment is the channels that share a group and a deformable group. A lone one can be padded.
        segment = math.gcd(depth, depth * self.groups // self.offset_groups)
        segment += -segment % 8 * (self.groups == self.offset_groups == 1)
        block = 64 if segment % 64 == 0 else segment
        warps = min(8, 1 << ((outputs // self.groups - 1) // 32).bit_length())
        tensor_cores = site.dtype != "float32" and segment % 8 == 0 and height * width <= 49
        packed = Packed(site.dtype, lambda arrays: pack_filter(arrays["filter"], self.groups, segment, block, warps))
        constants = {
            "kDeformable": "offset" in site.operands,
            "kTensorCores": tensor_cores,
            "kWarpsDown": warps if tensor_cores else 1,
        }
        attrs = {
            "kernel": [height, width],
            "strides": self.strides,
            "paddings": self.paddings,
            "dilations": self.dilations,
        }
        groups = {"groups": self.groups, "deformable_groups": self.offset_groups}
        return Kernel(
            "conv",
            {"T": site.cpp, **constants},
            {**attrs, **groups, "segment_channels": segment, "block_channels": block},
            ["x", "offset", "mask", packed if tensor_cores else "filter", "bias"],
            ("cutlass",) if tensor_cores else (),
        )

    def flops(self, site: Site) -> Size:
        return 2 * volume(site.results[0].shape) * volume(site.operands["filter"].shape[1:])


def pack_filter(weight: np.ndarray, groups: int, segment: int, block: int, warps: int) -> np.ndarray:
    """The order that plugin_src/conv/tensor_cores.cuh reads: for each 32 outputs and 16 of K, two A fragments."""
    outputs, depth = len(weight) // groups, weight.shape[1]
    weight = np.pad(
        weight.reshape(groups, outputs, depth, -1),
        [(0, 0), (0, -outputs % (32 * warps)), (0, -depth % segment), (0, 0)],
    )
    rows, taps = weight.shape[0] * weight.shape[1], weight.shape[3]
    by_segment = weight.reshape(rows, -1, block, taps).swapaxes(2, 3).reshape(rows, -1, segment * taps)
    by_segment = np.pad(by_segment, [(0, 0), (0, 0), (0, -segment * taps % 64)])
    # warp, tile, lower rows, lane's row; 16 of K, later columns, lane's column, pair
    return by_segment.reshape(rows // 32, 2, 2, 8, -1, 2, 4, 2).transpose(0, 4, 1, 3, 6, 5, 2, 7).reshape(rows, -1)


class DeformableConv(Conv2d):
    """Deformable convolution, equal to torchvision's `deform_conv2d` and ONNX's `DeformConv`.

    With K = kh * kw and D = `deformable_groups`, offset is `[N, 2 * D * K, Ho, Wo]`, holding dy then dx for each tap,
    and mask is `[N, D * K, Ho, Wo]`. Sampling is bilinear with float32 coordinates. Outside the image, and at a NaN or
    infinite offset, the input counts as 0.
    """

    op = "deformable_conv"
    inputs = ("x", "offset", "mask")
    optional = ("mask", "bias")
    beats_native = True

    deformable_groups: Positive = 1
    """How many sets of offsets there are. Divides C, and is independent of `groups`."""
    im2col_step: Positive = 64
    """Accepted, and never changes the result."""

    @property
    def offset_groups(self) -> int:
        return self.deformable_groups

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        (result,) = super().infer(t, fit)
        message = f"deformable_groups {self.deformable_groups} must divide the channels of the input {t['x']}"
        fit.quotient(t["x"].shape[1], self.deformable_groups, message, "attrs", "deformable_groups")
        points = self.deformable_groups * volume(t["filter"].shape[2:])
        for index, (slot, channels) in enumerate((("offset", 2 * points), ("mask", points)), 1):
            expect_shape(t, fit, slot, (result.shape[0], channels, *result.shape[2:]), "inputs", index)
        return [result]

    def _corners(self, g: Emitter, offset: Value, axis: int) -> list[tuple[Value, Value]]:
        """Along the height or the width: the index and weight of the two pixels around each sample.

        `offset` is float32 `[N, D, kh, kw, Ho, Wo]`.
        """
        side, steps = g.site.operands["x"].shape[2 + axis], g.site.results[0].shape[2 + axis]
        kernel = concrete(g.site.operands["filter"].shape, {})[2 + axis]
        taps = np.arange(kernel).reshape(-1, *[1] * (3 - axis)) * self.dilations[axis] - self.paddings[axis]
        origins = g.reshape(g.Mul(g.arange(steps), g.size(self.strides[axis])), steps, *[1] * (1 - axis))
        zero, one, far = (g.constant(number, "float32") for number in (0, 1, FAR))
        offset = g.Where(g.Less(g.Abs(offset), far), offset, far)
        whole = g.Floor(offset)
        first, fraction = g.Add(g.cast(whole, "int64"), g.Add(origins, g.constant(taps))), g.Sub(offset, whole)
        corners = []
        for index, weight in ((first, g.Sub(one, fraction)), (g.Add(first, g.size(1)), fraction)):
            clamped = g.Min(g.Max(index, g.size(0)), g.size(side - 1))
            corners.append((clamped, g.Where(g.Equal(clamped, index), weight, zero)))
        return corners

    def define(self, g: Emitter, v: Values) -> Results:
        batch, channels, height, width = g.site.operands["x"].shape
        outputs, depth, *kernel = g.site.operands["filter"].shape
        sides, sets, taps = g.site.results[0].shape[2:], self.deformable_groups, volume(kernel)
        pixels, shared = volume(sides), channels // sets
        offsets = g.reshape(g.cast(v["offset"], "float32"), batch, sets, *kernel, 2, *sides)
        rows, columns = (self._corners(g, g.Gather(offsets, g.constant(axis), axis=4), axis) for axis in (0, 1))
        table = g.Transpose(g.reshape(v["x"], batch * sets, shared, height * width), perm=[0, 2, 1])
        table = g.reshape(g.cast(table, "float32"), batch * sets * height * width, shared)
        starts = g.reshape(g.Mul(g.arange(batch * sets), g.size(height)), batch, sets, 1, 1, 1, 1)
        terms = []
        for (y, down), (x, across) in itertools.product(rows, columns):
            index = g.reshape(g.Add(g.Mul(g.Add(starts, y), g.size(width)), x), batch * sets, taps * pixels)
            terms.append(g.Mul(g.Gather(table, index), g.reshape(g.Mul(down, across), batch * sets, taps * pixels, 1)))
        samples = g.sum(*terms)
        if "mask" in v:
            samples = g.Mul(samples, g.reshape(g.cast(v["mask"], "float32"), batch * sets, taps * pixels, 1))
        samples = g.reshape(
            g.Transpose(g.cast(samples, g.site.dtype), perm=[0, 2, 1]), batch, self.groups, depth * taps, pixels
        )
        product = g.MatMul(g.reshape(v["filter"], 1, self.groups, outputs // self.groups, depth * taps), samples)
        bias = g.reshape(v["bias"], outputs, 1, 1) if "bias" in v else None
        return [g.sum(g.reshape(product, batch, outputs, *sides), bias)]
