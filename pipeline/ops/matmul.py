from typing import Annotated

from pydantic import AliasChoices, Field

from pipeline.base.dtypes import DTYPES
from pipeline.ir import Domain, Kernel, Node, Size, Spec, require, volume
from pipeline.ir.op import Emitter, Op, OpContext, Results, Specs, Value, Values, broadcast
from pipeline.ops.quantization import operand_type, packed_rows, quantized

Scale = Annotated[float, Field(gt=0, ge=1e-30, le=1e30)]


class Matmul(Op):
    """`alpha * op(x) . op(y)`. The axes before the last two broadcast as in NumPy. y is an input or a weight.

    With `precision: int8` it accumulates in int32, and x and y may be int8 tensors. A scale is symmetric: a threshold
    over 127. Without one, the plugin scales each row of op(x) and each column of op(y) at run time.

    The plugin takes any inner size K, as does that of `linear`. Beyond 130,816 in int8, it adds int32 partial sums in
    float32. Beyond 4,096 in fp8, it uses cuBLASLt, which promotes partial sums to float32. Up to there, Hopper's
    faster fp8 accumulator truncates: a sum whose terms all have one sign is up to 2% low for each 1,000 of K, and one
    of mixed signs is not affected. `builder.portable` avoids that. Native int8 layers accumulate in TensorRT's int32.
    """

    op = "matmul"
    inputs = ("x", "y")
    weights = ("y",)
    any_dtype = gemm = mixing_shows = True
    onnx = ("MatMul",)
    eight_bit = ("int8", "fp8")

    transpose_x: bool = Field(False, validation_alias=AliasChoices("transpose_x", "transpose_X"))
    """Also spelled `transpose_X`."""
    transpose_y: bool = Field(False, validation_alias=AliasChoices("transpose_y", "transpose_Y"))
    """Also spelled `transpose_Y`."""
    alpha: Annotated[float, Field(ge=-1e30, le=1e30)] = 1.0
    """Costs no extra pass."""
    scale_x: Scale | None = None
    """Fixes x's int8 scale. An int8 x needs it."""
    scale_y: Scale | None = None
    """Fixes y's int8 scale. An int8 y needs it."""
    scale_out: Scale | None = None
    """Makes the result int8: `saturate(round(product / scale_out))`."""

    def _fixed(self, context: OpContext) -> dict[str, float | None]:
        scales = {"x": self.scale_x, "y": self.scale_y}
        return scales if context.precision == "int8" else dict.fromkeys(scales)

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        x, y = specs["x"], specs["y"]
        for slot, scale in (("x", self.scale_x), ("y", self.scale_y)):
            spec = specs[slot]
            require(spec.rank >= 2, f"{slot} must have at least two axes, but is {spec}", "inputs")
            message = f"{slot} must be floating or int8, but is {spec.dtype}"
            require(spec.floating or spec.dtype == "int8", message, "inputs")
            require(spec.floating or scale, f"{slot} is int8, so scale_{slot} is needed", "attrs")
        rows, depth = x.shape[-2:][:: -1 if self.transpose_x else 1]
        other, columns = y.shape[-2:][:: -1 if self.transpose_y else 1]
        transposes = f"transpose_x {self.transpose_x} and transpose_y {self.transpose_y}".lower()
        message = f"x {x} and y {y}, with {transposes}, have the inner sizes {depth} and {other}"
        domain.equal(depth, other, message, "inputs")
        batch = broadcast(domain, x.shape[:-2], y.shape[:-2], f"the leading axes of x {x} and y {y} do not broadcast")
        return [Spec("int8" if self.scale_out else "float32", (*batch, rows, columns))]

    def precision_for(self, node: Node, asked: str, pinned: bool) -> str:
        integers = self.scale_out or not all(spec.floating for spec in node.specs.values())
        message = f"int8 tensors and scale_out need precision: int8, but it is {asked}"
        require(asked == "int8" or not integers, message, "precision")
        return asked

    def calibrated(self, context: OpContext) -> tuple[str, ...]:
        return tuple(
            slot for slot, scale in self._fixed(context).items() if not scale and slot not in context.constants
        )

    def _operand(self, g: Emitter, operands: Values, slot: str, transposed: bool, inner: int) -> Value:
        spec, value = g.context.operands[slot], operands[slot]
        if not spec.floating:
            scale = g.constant(getattr(self, f"scale_{slot}"), "float32")
            value = g.DequantizeLinear(value, scale, g.constant(0, "int8"))
        elif g.context.quantized:  # float32 around the product, as int32 sums can pass float16's range
            axis = -3 - inner if transposed else inner
            value = quantized(g, g.cast(value, "float32"), slot, axis, self._fixed(g.context)[slot], "float32")
        return g.Transpose(value, perm=[*range(spec.rank - 2), spec.rank - 1, spec.rank - 2]) if transposed else value

    def define(self, g: Emitter, operands: Values) -> Results:
        x = self._operand(g, operands, "x", self.transpose_x, -1)
        y = self._operand(g, operands, "y", self.transpose_y, -2)
        dtype = "float32" if g.context.quantized else g.context.dtype
        if abs(self.alpha) < 1 and not g.context.quantized:  # before the sum can overflow
            product = g.MatMul(g.Mul(x, g.scalar(self.alpha)), y)
        else:
            product = g.MatMul(x, y) if self.alpha == 1 else g.Mul(g.MatMul(x, y), g.constant(self.alpha, dtype))
        if self.scale_out:
            return [g.QuantizeLinear(product, g.constant(self.scale_out, "float32"), g.constant(0, "int8"))]
        return [g.cast(product, g.context.dtype) if g.context.quantized else product]

    def kernel(self, context: OpContext) -> Kernel:
        specs = {"X": context.operands["x"], "Y": context.operands["y"], "Out": context.results[0]}
        types = {name: DTYPES[spec.dtype].cpp for name, spec in specs.items()}
        fixed, transpose_y, y = self._fixed(context), self.transpose_y, ("y", None)
        if context.quantized and "y" in context.constants and context.operands["y"].rank == 2:
            y, fixed["y"], transpose_y = packed_rows(context, "y", not transpose_y, fixed["y"]), None, True  # type: ignore[assignment]
        attrs = {
            "transpose_x": self.transpose_x,
            "transpose_y": transpose_y,
            "alpha": self.alpha * (fixed["x"] or 1.0) * (fixed["y"] or 1.0) / (self.scale_out or 1.0),
            "scale_x": fixed["x"] or 0.0,
            "scale_y": fixed["y"] or 0.0,
        }
        constants = {"T": context.cpp, "Q": operand_type(context), **types, "kTf32": context.tf32}
        libraries = ("cublasLt", "cutlass") if context.quantized else ("cublasLt",)
        return Kernel("matmul", constants, attrs, {"x": "x", "y": y[0], "y_scales": y[1]}, libraries)

    def flops(self, context: OpContext) -> Size:
        return 2 * volume(context.results[0].shape) * context.operands["x"].shape[-2 if self.transpose_x else -1]
