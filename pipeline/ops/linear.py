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
    expect_weight,
    ranked,
)
from pipeline.specs import Spec

if TYPE_CHECKING:
    from pipeline.ops.emitter import Emitter


class Linear(Op):
    """`activation(x . weight^T + bias) + residual`, over the last axis. The weight is `[out, in]`, as in PyTorch."""

    op = "linear"
    inputs = ("x", "residual")
    weights = ("weight", "bias")
    optional = ("residual", "bias")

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
        expect_weight(t, fit, "residual", *result.shape)
        message = "an activation cannot be combined with a residual; use an `add` op"
        require("residual" not in t or self.activation == "none", message, "attrs", "activation")
        return [result]

    def define(self, g: Emitter, v: Values) -> Results:
        y = g.sum(g.MatMul(v["x"], g.Transpose(v["weight"], perm=[1, 0])), v.get("bias"))
        return [g.sum(g.Gelu(y) if self.activation == "gelu" else y, v.get("residual"))]

    def kernel(self, site: Site) -> Kernel:
        flags = {"kGelu": self.activation == "gelu", "kResidual": "residual" in site.operands, "kTf32": site.tf32}
        libraries = ("cublasLt",) if site.dtype == "float32" else ("cublasLt", "cutlass")
        return Kernel("linear", {"T": site.cpp, **flags}, libraries=libraries)

    def flops(self, site: Site) -> Size:
        return 2 * volume(site.results[0].shape) * site.operands["x"].shape[-1]
