from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pipeline.config.domain import Domain, require
from pipeline.dims import Size, volume
from pipeline.ops.base import (
    Kernel,
    Op,
    Results,
    Site,
    Specs,
    Values,
    expect_shape,
    expect_weight,
    ranked,
)
from pipeline.ops.quantization import BLOCK, operand_type, packed_rows, quantized
from pipeline.specs import Spec

if TYPE_CHECKING:
    from onnx_ir import Value

    from pipeline.ops.emitter import Emitter


class Linear(Op):
    """`activation(x . weight^T + bias) + residual`, over the last axis. The weight is `[out, in]`, as in PyTorch."""

    op = "linear"
    inputs = ("x", "residual")
    weights = ("weight", "bias")
    optional = ("residual", "bias")
    eight_bit = ("int8", "fp8")

    activation: Literal["none", "gelu"] = "none"
    """Cannot be combined with a residual."""

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        x = t["x"]
        require(x.rank, "the input must have at least one axis", "inputs")
        features, depth = ranked(t["weight"], "[out, in]", "weight")
        message = f"the weight {t['weight']} takes {depth} features, but the input {x} has {x.shape[-1]}"
        fit.equal(x.shape[-1], depth, message, "weights", "weight")
        expect_weight(t, fit, "bias", features)
        result = x.shaped(*x.shape[:-1], features)
        expect_shape(t, fit, "residual", result.shape, "inputs", 1)
        message = "an activation cannot be combined with a residual; use an `add` op"
        require("residual" not in t or self.activation == "none", message, "attrs", "activation")
        return [result]

    def calibrated(self, site: Site) -> tuple[str, ...]:
        return ("x",)

    def _operand(self, g: Emitter, x: Value) -> Value:
        return quantized(g, x, "x", -1)

    def define(self, g: Emitter, v: Values) -> Results:
        weight = g.Transpose(quantized(g, v["weight"], "weight", -1), perm=[1, 0])
        y = g.sum(g.MatMul(self._operand(g, v["x"]), weight), v.get("bias"))
        return [g.sum(g.Gelu(y) if self.activation == "gelu" else y, v.get("residual"))]

    def kernel(self, site: Site, prefix: str = "") -> Kernel:
        """`prefix` starts the names of its slots in a fused op."""
        constants = {
            "T": site.cpp,
            "Q": operand_type(site),
            "kGelu": self.activation == "gelu",
            "kResidual": "residual" in site.operands,
            "kTf32": site.tf32,
            "kChannels": 0,
            "kMerge": False,
        }
        weight, scales = packed_rows(site, f"{prefix}weight")
        libraries = ("cublasLt",) if site.dtype == "float32" else ("cublasLt", "cutlass")
        return Kernel(
            "linear",
            constants,
            {"epsilon": 0.0, "width": 2},
            ["x", f"{prefix}residual", weight, f"{prefix}bias", scales],
            libraries,
        )

    def flops(self, site: Site) -> Size:
        return 2 * volume(site.results[0].shape) * site.operands["x"].shape[-1]


class BlockScaledLinear(Linear):
    """The second layer of a fused MLP. In 8 bits its input has a scale for each block of a row."""

    def _operand(self, g: Emitter, x: Value) -> Value:
        shape = g.site.operands["x"].shape
        return g.reshape(quantized(g, g.reshape(x, -1, BLOCK), "x", -1), *shape)
