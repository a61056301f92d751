from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.config.domain import Domain, require
from pipeline.config.fields import Integer
from pipeline.dtypes import DTYPES
from pipeline.ops.base import (
    Kernel,
    Op,
    Results,
    Site,
    Specs,
    Values,
    axis_of,
)
from pipeline.specs import Spec

if TYPE_CHECKING:
    from pipeline.ops.emitter import Emitter


class Transpose(Op):
    """Permutes the axes."""

    op = "transpose"
    any_dtype = True

    perm: tuple[Integer, ...]
    """For each axis of the result, the input's. Negative counts from the end."""

    def _axes(self, x: Spec) -> list[int]:
        return [axis_of(x, axis, "perm") for axis in self.perm]

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        x, axes = t["x"], self._axes(t["x"])
        message = f"perm {list(self.perm)} must list each axis of the input {x} once"
        require(x.rank and sorted(axes) == list(range(x.rank)), message, "attrs", "perm")
        return [x.shaped(*(x.shape[axis] for axis in axes))]

    def define(self, g: Emitter, v: Values) -> Results:
        return [g.Transpose(v["x"], perm=self._axes(g.site.operands["x"]))]

    def kernel(self, site: Site) -> Kernel:
        x = site.operands["x"]
        return Kernel("transpose", {"T": f"uint{8 * DTYPES[x.dtype].size}_t"}, {"perm": self._axes(x)})


class Reformat(Op):
    """To or from a custom op's memory format. The pipeline places it; TensorRT does the work itself."""

    op = "reformat"

    def define(self, g: Emitter, v: Values) -> Results:
        return [g.Identity(v["x"])]

    def kernel(self, site: Site) -> Kernel:
        return Kernel("reformat")
