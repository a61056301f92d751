import itertools

import numpy as np

from pipeline.config.fields import Positive
from pipeline.ir import Domain, Spec, concrete, volume
from pipeline.ir.op import Emitter, Results, Specs, Value, Values, expect_shape
from pipeline.ops.conv import Conv2d

FAR = 2.0**24
"""An offset this large, or NaN, samples nothing."""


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
    onnx = eight_bit = ()

    deformable_groups: Positive = 1
    """How many sets of offsets there are. Divides C, and is independent of `groups`."""
    im2col_step: Positive = 64
    """Accepted, and never changes the result."""

    @property
    def offset_groups(self) -> int:
        return self.deformable_groups

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        (result,) = super().infer(specs, domain)
        message = f"deformable_groups {self.deformable_groups} must divide the channels of the input {specs['x']}"
        domain.quotient(specs["x"].shape[1], self.deformable_groups, message, "attrs", "deformable_groups")
        points = self.deformable_groups * volume(specs["filter"].shape[2:])
        for index, (slot, channels) in enumerate((("offset", 2 * points), ("mask", points)), 1):
            expect_shape(specs, domain, slot, (result.shape[0], channels, *result.shape[2:]), "inputs", index)
        return [result]

    def _corners(self, g: Emitter, offset: Value, axis: int) -> list[tuple[Value, Value]]:
        """Returns the index and the weight of the two pixels around each sample, along the height or the width.

        `offset` is float32 `[N, D, kh, kw, Ho, Wo]`.
        """
        side, steps = g.context.operands["x"].shape[2 + axis], g.context.results[0].shape[2 + axis]
        kernel = concrete(g.context.operands["filter"].shape, {})[2 + axis]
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

    def define(self, g: Emitter, operands: Values) -> Results:
        batch, channels, height, width = g.context.operands["x"].shape
        outputs, depth, *kernel = g.context.operands["filter"].shape
        sides, sets, taps = g.context.results[0].shape[2:], self.deformable_groups, volume(kernel)
        pixels, shared = volume(sides), channels // sets
        offsets = g.reshape(g.cast(operands["offset"], "float32"), batch, sets, *kernel, 2, *sides)
        rows, columns = (self._corners(g, g.Gather(offsets, g.constant(axis), axis=4), axis) for axis in (0, 1))
        table = g.Transpose(g.reshape(operands["x"], batch * sets, shared, height * width), perm=[0, 2, 1])
        table = g.reshape(g.cast(table, "float32"), batch * sets * height * width, shared)
        starts = g.reshape(g.Mul(g.arange(batch * sets), g.size(height)), batch, sets, 1, 1, 1, 1)
        terms = []
        for (y, down), (x, across) in itertools.product(rows, columns):
            index = g.reshape(g.Add(g.Mul(g.Add(starts, y), g.size(width)), x), batch * sets, taps * pixels)
            terms.append(g.Mul(g.Gather(table, index), g.reshape(g.Mul(down, across), batch * sets, taps * pixels, 1)))
        samples = g.sum(*terms)
        if "mask" in operands:
            samples = g.Mul(samples, g.reshape(g.cast(operands["mask"], "float32"), batch * sets, taps * pixels, 1))
        samples = g.Transpose(g.cast(samples, g.context.dtype), perm=[0, 2, 1])
        samples = g.reshape(samples, batch, self.groups, depth * taps, pixels)
        product = g.MatMul(g.reshape(operands["filter"], 1, self.groups, outputs // self.groups, depth * taps), samples)
        bias = g.reshape(operands["bias"], outputs, 1, 1) if "bias" in operands else None
        return [g.sum(g.reshape(product, batch, outputs, *sides), bias)]
