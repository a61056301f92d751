from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pipeline.config.domain import Domain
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
from pipeline.specs import Spec

if TYPE_CHECKING:
    from pipeline.ops.emitter import Emitter


class Pointwise(Op):
    onnx: ClassVar[str]
    functor: ClassVar[str]
    """A struct in plugin_src/pointwise."""

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        x, y = t["x"], t.get("y", t["x"])
        return [x.shaped(*broadcast(fit, x.shape, y.shape, f"the shapes {x} and {y} do not broadcast"))]

    def define(self, g: Emitter, v: Values) -> Results:
        return g.node(self.onnx, [v[slot] for slot in self.inputs], {}, 1)

    def kernel(self, site: Site) -> Kernel:
        types = {"In": DTYPES[site.operands["x"].dtype].cpp, "Out": DTYPES[site.results[0].dtype].cpp}
        return Kernel("pointwise", {**types, "kArity": len(self.inputs), "Function": f"struct {self.functor}"})


class Add(Pointwise):
    """`x + y`, with NumPy's broadcasting."""

    op = "add"
    onnx = functor = "Add"
    inputs = ("x", "y")
    weights = ("y",)


class Mul(Add):
    """`x * y`, with NumPy's broadcasting."""

    op = "mul"
    onnx = functor = "Mul"


class Relu(Pointwise):
    """`max(x, 0)`."""

    op = "relu"
    onnx = functor = "Relu"


class Sigmoid(Pointwise):
    """`1 / (1 + exp(-x))`."""

    op = "sigmoid"
    onnx = functor = "Sigmoid"


class Gelu(Pointwise):
    """GELU, in its erf form."""

    op = "gelu"
    onnx = "Gelu"
    functor = "ErfGelu"


class Cast(Pointwise):
    """Between floating types. The pipeline places it; a config cannot."""

    op = "cast"
    functor = "Cast"

    def define(self, g: Emitter, v: Values) -> Results:
        return [g.cast(v["x"], g.site.results[0].dtype)]
