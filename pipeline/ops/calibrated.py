"""The ops that the convolutions with calibrated ranges are lowered to. The maps between them stay in 8 bits.

Such a map has one scale, its `step`. It is an int8 tensor, also where its bytes are fp8 values.
"""

import numpy as np

from pipeline.base.targets import Target
from pipeline.ir import Domain, Kernel, Node, Spec
from pipeline.ir.formulas import Position, Tracer
from pipeline.ir.op import (
    Emitter,
    Op,
    OpContext,
    Reading,
    Results,
    Specs,
    Value,
    Values,
    to_channels_first,
    to_channels_last,
)
from pipeline.ops.conv import Conv2d
from pipeline.ops.quantization import rounded_steps, scaled_at_run_time, storage


def _fp8_bytes(g: Emitter, values: Value) -> Value:
    """Returns the E4M3 encoding of values that it holds exactly, as signed bytes in float32."""
    size = g.Abs(values)
    # The small addend keeps the logarithm of a power of two from rounding down. Subnormals share the exponent -6.
    exponent = g.Floor(g.Add(g.Div(g.Log(g.Max(size, g.scalar(2**-6))), g.scalar(np.log(2))), g.scalar(0.01)))
    mantissa = g.Round(g.Div(size, g.Pow(g.scalar(2), g.Sub(exponent, g.scalar(3)))))
    code = g.Add(g.Mul(g.Add(exponent, g.scalar(6)), g.scalar(8)), mantissa)
    return g.Where(g.Less(values, g.scalar(0)), g.Sub(code, g.scalar(128)), code)


def _decoded(g: Emitter, x: Value, bits: str, step: float) -> Value:
    """Looks each byte up in a table. A negative index counts from its end, as the byte's unsigned value would."""
    table = np.arange(256, dtype=np.uint8).view(storage(bits)).astype(np.float32) * np.float32(step)
    return g.Gather(g.constant(table, g.context.dtype), g.cast(x, "int32"))


class _Conversion(Op):
    """Converts a map to or from the 8-bit precision `bits`."""

    internal = elementwise = True

    bits: str
    step: float


class Quantize(_Conversion):
    """Rounds a map to 8 bits, and saturates."""

    op = "quantize"

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        return [specs["x"].typed("int8")]

    def define(self, g: Emitter, operands: Values) -> Results:
        steps = rounded_steps(g, g.Div(operands["x"], g.scalar(self.step)), self.bits)
        return [g.cast(steps if self.bits == "int8" else _fp8_bytes(g, steps), "int8")]

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        steps = f"{f.read(node.x, at)} * {f.number(1 / self.step)}"
        if self.bits == "int8":
            return f"convert<int8_t>(Vec<float, 1>{{{steps}}})[0]"
        return f"int8_t(__nv_cvt_float_to_fp8({steps}, __NV_SATFINITE, __NV_E4M3))"


class Dequantize(_Conversion):
    """Returns the values of a map that `quantize` has made."""

    op = "dequantize"

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        return [specs["x"].typed("float32")]

    def define(self, g: Emitter, operands: Values) -> Results:
        return [_decoded(g, operands["x"], self.bits, self.step)]

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        byte = f.read(node.x, at)
        steps = byte if self.bits == "int8" else f"__half(__nv_cvt_fp8_to_halfraw({byte}, __NV_E4M3))"
        return f"float({steps}) * {f.number(self.step)}"


class CalibratedConv(Conv2d):
    """A convolution of a map that `quantize` has made, from channels last to channels last."""

    step: float

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        x = specs["x"].typed("float32")
        (y,) = super().infer({**specs, "x": x.shaped(*(x.shape[axis] for axis in to_channels_first(4)))}, domain)
        return [y.shaped(*(y.shape[axis] for axis in to_channels_last(4)))]

    def define(self, g: Emitter, operands: Values) -> Results:
        shape = g.context.operands["filter"].shape
        x = g.Transpose(_decoded(g, operands["x"], g.context.precision, self.step), perm=to_channels_first(4))
        taps = g.reshape(scaled_at_run_time(g, g.reshape(operands["filter"], shape[0], -1), -1), *shape)
        return [g.Transpose(self.convolve(g, x, taps, operands), perm=to_channels_last(4))]

    def kernel(self, context: OpContext) -> Kernel:
        return self.convolution(context).hopper_kernel(context, "x", *self.filter_slots, self.step)

    def channels_last(self, node: Node) -> Reading:
        return None

    def channels_last_kernel(self, context: OpContext, reads_last: bool, target: Target) -> None:
        return None
