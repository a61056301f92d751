import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from pipeline.config.fields import Natural, Pair, Positive
from pipeline.ir import Domain, Kernel, Node, Operand, Packed, Shape, Size, Spec, concrete, volume, weight
from pipeline.ir.op import Emitter, Op, OpContext, Reading, Results, Specs, Values, expect_weight, ranked
from pipeline.ops.conv_folding import Convolves, fold_scale_and_shift
from pipeline.ops.linear import Linear
from pipeline.ops.quantization import quantized
from pipeline.ops.recognition import checked

Step = Pair[Annotated[Positive, Field(le=1 << 16)]]
NO_EPILOGUE = {"Epilogue": "void", "kResidual": False}
MAX_DEPTHWISE_TAPS = 15
"""The depthwise kernel holds a row of the filter in registers."""
MAX_DEPTHWISE_STEP = 64
"""It also unrolls the pixels under a strip, whose number grows with the stride and the dilation."""


@dataclass(frozen=True)
class Convolution:
    """A two-dimensional convolution as plugin_src/conv/dispatch.cuh runs it."""

    filter_shape: Shape
    strides: Sequence[int]
    paddings: Sequence[Size]
    """The padding before each axis. That after it follows from the size of the result."""
    dilations: Sequence[int]
    groups: int
    offset_groups: int = 1

    def kernel(
        self,
        context: OpContext,
        x: str,
        weight: str,
        bias: str,
        arrange: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> Kernel:
        """Returns the kernel for the operands in these slots.

        Tensor cores need a constant filter, which `arrange` brings to `filter_shape` before it is packed.
        """
        segment, block, warps, packed, deformable = 0, 0, 1, None, "offset" in context.operands
        if context.dtype != "float32" and weight in context.constants:
            outputs, depth, height, width = concrete(self.filter_shape, {})
            # A segment is the channels that share a group and a deformable group. A lone one can be padded.
            segment = math.gcd(depth, depth * self.groups // self.offset_groups)
            if self.groups == self.offset_groups == 1:
                segment += -segment % 8
            block = 64 if segment % 64 == 0 else segment
            if segment % 8 == 0 and height * width <= 49:
                warps = min(8, 1 << ((outputs // self.groups - 1) // 32).bit_length())
                if deformable and height * width > 32:  # a table of 64 pixels' samples would not fit sm_75's 64 KiB
                    warps = max(warps, 2)
                packed = Packed(
                    context.dtype,
                    lambda arrays: pack_filter(arrange(arrays[weight]), self.groups, segment, block, warps),
                )
        constants = {
            "T": context.cpp,
            "kDeformable": deformable,
            "kTensorCores": packed is not None,
            "kWarpsDown": warps,
            "kReadsLast": False,
            "kWritesLast": False,
            **NO_EPILOGUE,
        }
        attrs = {
            "kernel_height": self.filter_shape[2],
            "kernel_width": self.filter_shape[3],
            "strides": self.strides,
            "padding_y": self.paddings[0],
            "padding_x": self.paddings[1],
            "dilations": self.dilations,
            "groups": self.groups,
            "deformable_groups": self.offset_groups,
            "segment_channels": segment,
            "block_channels": block,
        }
        operands: dict[str, Operand] = {
            "x": x,
            "offset": "offset",
            "mask": "mask",
            "filter": packed or weight,
            "bias": bias,
            "residual": None,
        }
        return Kernel("conv", constants, attrs, operands, ("cutlass",) if packed else ())

    def channels_last_kernel(
        self, context: OpContext, reads_last: bool, x: str, weight: str, bias: str
    ) -> Kernel | None:
        """Returns the kernel that `Op.channels_last_kernel` asks for, or None if this convolution has none."""
        if weight not in context.constants:
            return None
        outputs, depth, _, taps = concrete(self.filter_shape, {})
        if depth == 1 and outputs == self.groups > 1:
            fits = taps <= MAX_DEPTHWISE_TAPS and max(self.strides[1], self.dilations[1]) <= MAX_DEPTHWISE_STEP
            return self._depthwise_kernel(context, x, weight, bias) if fits and reads_last else None
        kernel = self.kernel(context, x, weight, bias)
        if not kernel.constants["kTensorCores"] or (reads_last and depth * self.groups % 8):
            return None
        constants = {**kernel.constants, "kReadsLast": reads_last, "kWritesLast": True}
        return replace(kernel, constants=constants, open_epilogue=True)

    def _depthwise_kernel(self, context: OpContext, x: str, weight: str, bias: str) -> Kernel:
        channels, _, height, width = concrete(self.filter_shape, {})
        constants = {"T": context.cpp, "kTaps": width, "kStride": self.strides[1], "kDilation": self.dilations[1]}
        attrs = {
            "kernel_height": height,
            "stride_y": self.strides[0],
            "dilation_y": self.dilations[0],
            "padding_y": self.paddings[0],
            "padding_x": self.paddings[1],
        }
        packed = Packed(context.dtype, lambda arrays: arrays[weight].reshape(channels, -1).T)
        operands: dict[str, Operand] = {"x": x, "filter": packed, "bias": bias, "residual": None}
        return Kernel("depthwise_conv", constants | NO_EPILOGUE, attrs, operands, open_epilogue=True)


class Conv2d(Convolves, Op):
    """A convolution of `[N, C, H, W]` with the filter `[O, C / groups, kh, kw]`.

    Only its native form has 8 bits, with a scale for each output channel. Where it must be a plugin, it runs in fp16.
    A `BatchNormalization` that follows it is folded into the filter and the bias.
    """

    op = "conv2d"
    onnx: ClassVar[tuple[str, ...]] = ("Conv",)
    gemm = True
    per_image = ("x", "offset", "mask")
    eight_bit: ClassVar[tuple[str, ...]] = ("int8", "fp8")
    weights = ("filter", "bias")
    optional: ClassVar[tuple[str, ...]] = ("bias",)
    rules = (fold_scale_and_shift,)

    strides: Step = (1, 1)
    """One number, or `[height, width]`."""
    paddings: Pair[Annotated[Natural, Field(le=1 << 16)]] = (0, 0)
    """Zeros on both sides. One number, or `[height, width]`."""
    dilations: Step = (1, 1)
    """One number, or `[height, width]`."""
    groups: Positive = 1
    """Divides C and O."""

    @classmethod
    def from_onnx(cls, node: Node) -> Reading:
        pads, (x, *weights) = node.attr("pads", [0] * 4), node.inputs.values()
        explicit = node.attr("auto_pad", "NOTSET") in ("NOTSET", "VALID") and pads[:2] == pads[2:]
        if not (x.spec.rank == 4 and explicit and all(tensor.constant for tensor in weights)):
            return None
        steps = {key: node.attr(key, 1) for key in ("strides", "dilations")}
        op = checked(cls, paddings=pads[:2], groups=node.attr("group", 1), **steps)
        return op, {"x": x, "filter": node.y, "bias": node.operand(2)}

    @property
    def offset_groups(self) -> int:
        return 1

    def calibrated(self, context: OpContext) -> tuple[str, ...]:
        return ("x",)

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        x, weight = specs["x"], specs["filter"]
        batch, channels, *sides = ranked(x, "[N, C, H, W]")
        outputs, depth, *kernel = ranked(weight, "[O, C / groups, kh, kw]", "filter")
        message = f"groups {self.groups} must divide the {outputs} filters of {weight}"
        domain.quotient(outputs, self.groups, message, "attrs", "groups")
        taken = depth * self.groups
        message = f"the filter {weight} with groups {self.groups} takes {taken} channels, but the input is {x}"
        domain.equal(channels, taken, message, "weights", "filter")
        expect_weight(specs, domain, "bias", outputs)
        shape = [batch, outputs]
        for side, size, stride, padding, dilation in zip(
            sides, kernel, self.strides, self.paddings, self.dilations, strict=True
        ):
            room = side + 2 * padding - dilation * (size - 1)
            message = f"the filter {weight} with dilations {list(self.dilations)} is larger than the input {x}"
            domain.positive(room, f"{message} with paddings {list(self.paddings)}", "attrs")
            shape.append((room - 1) // stride + 1)
        return [x.shaped(*shape)]

    def define(self, g: Emitter, operands: Values) -> Results:
        attrs = {"strides": list(self.strides), "pads": [*self.paddings] * 2, "dilations": list(self.dilations)}
        x, weight = (quantized(g, operands[slot], slot, 1) for slot in ("x", "filter"))
        return [g.Conv(x, weight, operands.get("bias"), group=self.groups, **attrs)]

    def _convolution(self, context: OpContext) -> Convolution:
        shape = context.operands["filter"].shape
        return Convolution(shape, self.strides, self.paddings, self.dilations, self.groups, self.offset_groups)

    def kernel(self, context: OpContext) -> Kernel | None:
        return None if context.quantized else self._convolution(context).kernel(context, "x", *self.filter_slots)

    def channels_last(self, node: Node) -> Reading:
        """Reads a 1 x 1 convolution as a linear layer on each pixel."""
        taps, plain = node.inputs["filter"], (self.strides, self.paddings, self.groups) == ((1, 1), (0, 0), 1)
        if not plain or taps.shape[2:] != (1, 1) or "offset" in node.inputs:
            return None
        matrix = weight(taps.name, taps.spec.shaped(*taps.shape[:2]), lambda: taps.read()[:, :, 0, 0])
        return Linear(), {"x": node.x, "weight": matrix, "bias": node.inputs.get("bias")}

    def channels_last_kernel(self, context: OpContext, reads_last: bool) -> Kernel | None:
        if "offset" in context.operands:
            return None
        return self._convolution(context).channels_last_kernel(context, reads_last, "x", *self.filter_slots)

    def flops(self, context: OpContext) -> Size:
        return 2 * volume(context.results[0].shape) * volume(context.operands["filter"].shape[1:])


def pack_filter(weight: np.ndarray, groups: int, segment: int, block: int, warps: int) -> np.ndarray:
    """Packs a filter as plugin_src/conv/sm80.cuh reads it: for each 32 outputs and 16 of K, two A fragments."""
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
