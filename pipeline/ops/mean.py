from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from pipeline.config.domain import Domain, require
from pipeline.config.fields import Integer, Many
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


class Mean(Op):
    """The mean over one axis, or over neighbouring axes. The sum is float32 in every precision."""

    op = "mean"

    axis: Annotated[Many[Integer], Field(min_length=1)]
    """An axis, or a list of neighbouring ones. Negative counts from the end."""
    keepdims: bool = False
    """Whether the axes stay, with length 1."""

    def _axes(self, x: Spec) -> list[int]:
        return sorted(axis_of(x, axis) for axis in self.axis)

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        x, axes = t["x"], self._axes(t["x"])
        message = f"the axes {list(self.axis)} must be distinct neighbours; use one `mean` for each run of them"
        require(axes == list(range(axes[0], axes[-1] + 1)), message, "attrs", "axis")
        return [x.shaped(*x.shape[: axes[0]], *[1] * len(axes) * self.keepdims, *x.shape[axes[-1] + 1 :])]

    def define(self, g: Emitter, v: Values) -> Results:
        axes = g.constant(self._axes(g.site.operands["x"]))
        return [g.cast(g.ReduceMean(g.cast(v["x"], "float32"), axes, keepdims=int(self.keepdims)), g.site.dtype)]

    def kernel(self, site: Site) -> Kernel:
        axes = self._axes(site.operands["x"])
        return Kernel("mean", {"T": site.cpp}, {"first": axes[0], "last": axes[-1]})
