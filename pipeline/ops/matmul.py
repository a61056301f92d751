from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import AliasChoices, Field

from pipeline.config.domain import Domain, require
from pipeline.dims import Size, volume
from pipeline.dtypes import DTYPES
from pipeline.ops.base import (
    Kernel,
    Op,
    Results,
    Site,
    Specs,
    Values,
    broadcast,
)
from pipeline.ops.quantization import operand_type, packed_rows, quantized
from pipeline.specs import Spec

if TYPE_CHECKING:
    from onnx_ir import Value

    from pipeline.ops.emitter import Emitter


Scale = Annotated[float, Field(gt=0, ge=1e-30, le=1e30)]


class Matmul(Op):
    """`alpha * op(x) . op(y)`. The axes before the last two broadcast as in NumPy. y is an input or a weight.

    With `precision: int8` the sums are int32, and x and y may be int8 tensors. A scale is symmetric: a threshold over
    127. Without one, the plugin scales each row of op(x) and each column of op(y) at run time.
    """

    op = "matmul"
    inputs = ("x", "y")
    weights = ("y",)
    any_dtype = True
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

    def _fixed(self, site: Site) -> dict[str, float | None]:
        scales = {"x": self.scale_x, "y": self.scale_y}
        return scales if site.precision == "int8" else dict.fromkeys(scales)

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        x, y = t["x"], t["y"]
        for slot, scale in (("x", self.scale_x), ("y", self.scale_y)):
            require(t[slot].rank >= 2, f"{slot} must have at least two axes, but is {t[slot]}", "inputs")
            require(
                t[slot].floating or t[slot].dtype == "int8",
                f"{slot} must be floating or int8, but is {t[slot].dtype}",
                "inputs",
            )
            require(t[slot].floating or scale, f"{slot} is int8, so scale_{slot} is needed", "attrs")
        rows, depth = x.shape[-2:][:: -1 if self.transpose_x else 1]
        other, columns = y.shape[-2:][:: -1 if self.transpose_y else 1]
        transposes = f"transpose_x {self.transpose_x} and transpose_y {self.transpose_y}".lower()
        fit.equal(
            depth, other, f"x {x} and y {y}, with {transposes}, have the inner sizes {depth} and {other}", "inputs"
        )
        batch = broadcast(fit, x.shape[:-2], y.shape[:-2], f"the leading axes of x {x} and y {y} do not broadcast")
        return [Spec("int8" if self.scale_out else "float32", (*batch, rows, columns))]

    def precision_for(self, t: Specs, asked: str, pinned: bool) -> str:
        integers = self.scale_out or not all(spec.floating for spec in t.values())
        require(
            asked == "int8" or not integers,
            f"int8 tensors and scale_out need precision: int8, but it is {asked}",
            "precision",
        )
        return asked

    def calibrated(self, site: Site) -> tuple[str, ...]:
        return tuple(slot for slot, scale in self._fixed(site).items() if not scale and slot not in site.constants)

    def _operand(self, g: Emitter, v: Values, slot: str, transposed: bool, inner: int) -> Value:
        spec, value = g.site.operands[slot], v[slot]
        if not spec.floating:
            value = g.DequantizeLinear(
                value, g.constant(getattr(self, f"scale_{slot}"), "float32"), g.constant(0, "int8")
            )
        elif g.site.quantized:  # float32 around the product, as int32 sums can pass float16's range
            axis = -3 - inner if transposed else inner
            value = quantized(g, g.cast(value, "float32"), slot, axis, self._fixed(g.site)[slot], "float32")
        return g.Transpose(value, perm=[*range(spec.rank - 2), spec.rank - 1, spec.rank - 2]) if transposed else value

    def define(self, g: Emitter, v: Values) -> Results:
        x, y = self._operand(g, v, "x", self.transpose_x, -1), self._operand(g, v, "y", self.transpose_y, -2)
        dtype = "float32" if g.site.quantized else g.site.dtype
        if abs(self.alpha) < 1 and not g.site.quantized:  # before the sum can overflow
            product = g.MatMul(g.Mul(x, g.scalar(self.alpha)), y)
        else:
            product = g.MatMul(x, y) if self.alpha == 1 else g.Mul(g.MatMul(x, y), g.constant(self.alpha, dtype))
        if self.scale_out:
            return [g.QuantizeLinear(product, g.constant(self.scale_out, "float32"), g.constant(0, "int8"))]
        return [g.cast(product, g.site.dtype) if g.site.quantized else product]

    def kernel(self, site: Site) -> Kernel:
        types = {
            name: DTYPES[spec.dtype].cpp
            for name, spec in zip(
                ("X", "Y", "Out"), [site.operands["x"], site.operands["y"], *site.results], strict=True
            )
        }
        fixed, transpose_y, y = self._fixed(site), self.transpose_y, ("y", None)
        if site.quantized and "y" in site.constants and site.operands["y"].rank == 2:
            y, fixed["y"], transpose_y = packed_rows(site, "y", not transpose_y, fixed["y"]), None, True  # type: ignore[assignment]
        attrs = {
            "transpose_x": self.transpose_x,
            "transpose_y": transpose_y,
            "alpha": self.alpha * (fixed["x"] or 1.0) * (fixed["y"] or 1.0) / (self.scale_out or 1.0),
            "scale_x": fixed["x"] or 0.0,
            "scale_y": fixed["y"] or 0.0,
        }
        constants = {"T": site.cpp, "Q": operand_type(site), **types, "kTf32": site.tf32}
        return Kernel(
            "matmul", constants, attrs, ["x", *y], ("cublasLt", "cutlass") if site.quantized else ("cublasLt",)
        )

    def flops(self, site: Site) -> Size:
        return 2 * volume(site.results[0].shape) * site.operands["x"].shape[-2 if self.transpose_x else -1]
