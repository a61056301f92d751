from typing import Annotated, ClassVar

from pydantic import Field

from pipeline.base.targets import Target
from pipeline.config.fields import Natural, Pair, Positive
from pipeline.ir import Domain, Kernel, Node, Size, Spec, volume, weight
from pipeline.ir.op import Emitter, Op, OpContext, Reading, Results, Specs, Value, Values, expect_weight, ranked
from pipeline.ops.conv_folding import Convolves, fold_scale_and_shift
from pipeline.ops.conv_kernels import Convolution
from pipeline.ops.linear import Linear
from pipeline.ops.quantization import quantized
from pipeline.ops.recognition import checked

Step = Pair[Annotated[Positive, Field(le=1 << 16)]]


class Conv2d(Convolves, Op):
    """A convolution of `[N, C, H, W]` with the filter `[O, C / groups, kh, kw]`.

    In 8 bits it has a scale for each output channel, and the range of its input is calibrated. As a plugin it has 8
    bits only [on Hopper and in some shapes](precision.md#8-bits), and otherwise runs in fp16.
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

    def convolve(self, g: Emitter, x: Value, weight: Value, operands: Values) -> Value:
        attrs = {"strides": list(self.strides), "pads": [*self.paddings] * 2, "dilations": list(self.dilations)}
        return g.Conv(x, weight, operands.get("bias"), group=self.groups, **attrs)

    def define(self, g: Emitter, operands: Values) -> Results:
        x, weight = (quantized(g, operands[slot], slot, 1) for slot in ("x", "filter"))
        return [self.convolve(g, x, weight, operands)]

    def convolution(self, context: OpContext) -> Convolution:
        shape = context.operands["filter"].shape
        return Convolution(shape, self.strides, self.paddings, self.dilations, self.groups, self.offset_groups)

    def kernel(self, context: OpContext) -> Kernel | None:
        return None if context.quantized else self.convolution(context).kernel(context, "x", *self.filter_slots)

    def channels_last(self, node: Node) -> Reading:
        """Reads a 1 x 1 convolution as a linear layer on each pixel."""
        taps, plain = node.inputs["filter"], (self.strides, self.paddings, self.groups) == ((1, 1), (0, 0), 1)
        if not plain or taps.shape[2:] != (1, 1) or "offset" in node.inputs:
            return None
        matrix = weight(taps.name, taps.spec.shaped(*taps.shape[:2]), lambda: taps.read()[:, :, 0, 0])
        return Linear(), {"x": node.x, "weight": matrix, "bias": node.inputs.get("bias")}

    def channels_last_kernel(self, context: OpContext, reads_last: bool, target: Target) -> Kernel | None:
        if "offset" in context.operands:
            return None
        return self.convolution(context).channels_last_kernel(context, reads_last, target, "x", *self.filter_slots)

    def flops(self, context: OpContext) -> Size:
        return 2 * volume(context.results[0].shape) * volume(context.operands["filter"].shape[1:])
