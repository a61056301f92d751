from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.config.domain import Domain
from pipeline.config.fields import Integer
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


class Softmax(Op):
    """Softmax over one axis. The kernel computes in float32."""

    op = "softmax"

    axis: Integer = -1
    """Negative counts from the end."""

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        axis_of(t["x"], self.axis)
        return [t["x"]]

    def define(self, g: Emitter, v: Values) -> Results:
        return [g.Softmax(v["x"], axis=self.axis)]

    def kernel(self, site: Site) -> Kernel:
        return Kernel("softmax", {"T": site.cpp}, {"axis": axis_of(site.operands["x"], self.axis)})
