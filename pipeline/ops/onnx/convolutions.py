"""The ONNX convolutions. Those with one or two spatial axes have kernels, and one axis counts as a height of 1."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from pipeline.base.dims import arithmetic
from pipeline.base.targets import Target
from pipeline.ir import Domain, Kernel, Node, Shape, Size, require, volume
from pipeline.ir.op import OpContext, expect_shape
from pipeline.ops.conv_folding import Convolves
from pipeline.ops.conv_kernels import Convolution
from pipeline.ops.onnx.spatial import Sliding


class IntegerConv(Sliding):
    kinds = "ConvInteger QLinearConv"
    gemm = True

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        return [_convolved(self, node, node.inputs["x3" if self.op == "QLinearConv" else "x1"].shape, domain)]

    def flops(self, context: OpContext) -> Size:
        weight = context.operands["x3" if self.op == "QLinearConv" else "x1"]
        return 2 * volume(context.results[0].shape) * volume(weight.shape[1:])


def _convolved(op: Sliding, node: Node, weight: Shape, domain: Domain) -> Shape:
    x = node.x.shape
    message = f"the filter {list(weight)} does not take the input {list(x)}"
    domain.equal(x[1], weight[1] * op.attrs.get("group", 1), message, "inputs")
    return x[0], weight[0], *op.sides(node, weight[2:], domain)


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a convolution. The defaults are the height of a one-dimensional one."""

    side: Size = 1
    result: Size = 1
    taps: Size = 1
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    output_padding: int = 0

    @property
    def extent(self) -> Size:
        return self.dilation * (self.taps - 1) + 1


class FloatConv(Convolves, Sliding):
    """What Conv and ConvTranspose share."""

    gemm = True
    filter_slots: ClassVar[tuple[str, str]] = ("x1", "x2")

    def check_weights(self, node: Node, outputs: Size, domain: Domain) -> None:
        """Checks what ONNX's own inference does not, and a kernel relies on."""
        weight, groups = node.y.shape, self.attrs.get("group", 1)
        require(min([groups, *self.attrs.get("dilations", ())]) > 0, "group and dilations must be positive", "attrs")
        domain.quotient(weight[0], groups, f"group {groups} must divide the first axis of the filter {list(weight)}")
        stated = self.attrs.get("kernel_shape") or weight[2:]
        require(
            domain.same_shape(stated, weight[2:]), f"kernel_shape {stated} is not that of the filter {list(weight)}"
        )
        if bias := node.operand(2):
            expect_shape({"the bias": bias.spec}, domain, "the bias", [outputs], "inputs")

    def implied_padding(self, axis: Axis) -> Size | None:
        """Returns the sum of an axis's two paddings, if the result's size determines them and `pads` does not."""
        raise NotImplementedError

    def plane(self, context: OpContext) -> tuple[Axis, Axis] | None:
        """Returns the height and the width, or None if there is no kernel for this convolution."""
        x, weight, result = context.operands["x0"].shape, context.operands["x1"].shape, context.results[0].shape
        rank = len(x) - 2
        if rank > 2 or context.quantized or 0 in (*x, *weight):
            return None
        defaults = {"strides": 1, "dilations": 1, "pads": 0, "output_padding": 0}
        attrs = [self.attrs.get(key) or [default] * rank for key, default in defaults.items()]
        axes = [Axis()]
        for axis in map(Axis, x[2:], result[2:], weight[2:], *attrs):
            if (implied := self.implied_padding(axis)) is not None:
                axis = replace(axis, before=self.padding_before(arithmetic("max", implied, 0)))
            axes.append(axis)
        return axes[-2], axes[-1]


class Conv(FloatConv):
    kinds = "Conv"

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        self.check_weights(node, node.y.shape[0], domain)
        return [_convolved(self, node, node.y.shape, domain)]

    def implied_padding(self, axis: Axis) -> Size | None:
        return (axis.result - 1) * axis.stride + axis.extent - axis.side if self.pads_to_same else None

    def _convolution(self, context: OpContext) -> Convolution | None:
        if not (plane := self.plane(context)):
            return None
        y, x = plane
        shape, groups = (*context.operands["x1"].shape[:2], y.taps, x.taps), self.attrs.get("group", 1)
        return Convolution(shape, (y.stride, x.stride), (y.before, x.before), (y.dilation, x.dilation), groups)

    def kernel(self, context: OpContext) -> Kernel | None:
        convolution = self._convolution(context)
        return convolution.kernel(context, "x0", *self.filter_slots) if convolution else None

    def channels_last_kernel(self, context: OpContext, reads_last: bool, target: Target) -> Kernel | None:
        if not (convolution := self._convolution(context)):
            return None
        return convolution.channels_last_kernel(context, reads_last, target, "x0", *self.filter_slots)

    def flops(self, context: OpContext) -> Size:
        return 2 * volume(context.results[0].shape) * volume(context.operands["x1"].shape[1:])


@dataclass(frozen=True)
class Phases:
    """One axis of a transposed convolution as `stride` ordinary ones. See plugin_src/ops/conv_transpose."""

    axis: Axis

    @property
    def dilation(self) -> int:
        """The dilation of each phase's convolution."""
        whole, rest = divmod(self.axis.dilation, self.axis.stride)
        return 1 if rest else whole

    @property
    def taps(self) -> Size:
        return (self.axis.extent - 1) // (self.axis.stride * self.dilation) + 1

    @property
    def padding(self) -> Size:
        """The padding of each phase's convolution. It is negative where the crop takes whole cells."""
        return (self.taps - 1) * self.dilation - self.axis.before // self.axis.stride

    def split(self, array: np.ndarray) -> np.ndarray:
        """Replaces the last axis of a filter by two leading ones, the phase and the tap within it."""
        cells, phases = np.divmod(np.arange(array.shape[-1]) * self.axis.dilation, self.axis.stride)
        taps = cells // self.dilation
        split = np.zeros((self.axis.stride, taps[-1] + 1, *array.shape[:-1]), array.dtype)
        split[phases, taps[-1] - taps] = np.moveaxis(array, -1, 0)
        return split


class ConvTranspose(FloatConv):
    kinds = "ConvTranspose"

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        x, weight = node.x.shape, node.y.shape
        outputs = weight[1] * self.attrs.get("group", 1)
        domain.equal(x[1], weight[0], f"the filter {list(weight)} does not take the input {list(x)}", "inputs")
        self.check_weights(node, outputs, domain)
        extra = self.attrs.get("output_padding") or [0] * len(x[2:])
        require(len(extra) == len(x[2:]), f"output_padding {extra} does not suit the input {list(x)}", "attrs")
        sides = [
            side * stride if self.pads_to_same else (side - 1) * stride + extent + more - before - after
            for (side, extent, stride, before, after), more in zip(self.windows(node, weight[2:]), extra, strict=True)
        ]
        sides = self.attrs.get("output_shape", sides)[-len(sides) :]
        for side in sides:
            domain.positive(side, f"the padding of ConvTranspose leaves nothing of the input {list(x)}", "attrs")
        return [(x[0], outputs, *sides)]

    def scaled(self, array: np.ndarray, scale: np.ndarray) -> np.ndarray:
        groups, outputs = self.attrs.get("group", 1), array.shape[1]
        by_group = array.reshape(groups, len(array) // groups, outputs, -1)
        return (by_group * scale.reshape(groups, 1, outputs, 1)).reshape(array.shape)

    def implied_padding(self, axis: Axis) -> Size | None:
        full = (axis.side - 1) * axis.stride + axis.extent + axis.output_padding
        return full - axis.result if self.pads_to_same or "output_shape" in self.attrs else None

    def kernel(self, context: OpContext) -> Kernel | None:
        if not (plane := self.plane(context)):
            return None
        (y, x), (down, across) = plane, map(Phases, plane)
        groups, (channels, outputs, *_) = self.attrs.get("group", 1), context.operands["x1"].shape
        shape = (groups * outputs * y.stride * x.stride, channels // groups, down.taps, across.taps)

        def arrange(array: np.ndarray) -> np.ndarray:
            by_group = array.reshape(groups, len(array) // groups, array.shape[1], -1, array.shape[-1])
            # phase y, tap y, phase x, tap x; group, input channel, output channel
            split = down.split(across.split(by_group)).transpose(4, 6, 0, 2, 5, 1, 3)
            return split.reshape(-1, *split.shape[4:])

        convolution = Convolution(
            shape, (1, 1), (down.padding, across.padding), (down.dilation, across.dilation), groups
        )
        kernel = convolution.kernel(context, "x0", *self.filter_slots, arrange)
        attrs = {
            "phases": (y.stride, x.stride),
            "filter_dilations": (y.dilation, x.dilation),
            "crop_y": y.before % y.stride,
            "crop_x": x.before % x.stride,
        }
        return replace(kernel, source="conv_transpose", attrs={**kernel.attrs, **attrs})

    def flops(self, context: OpContext) -> Size:
        return 2 * volume(context.operands["x0"].shape) * volume(context.operands["x1"].shape[1:])
