from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.config.domain import Domain
from pipeline.ops.base import (
    Kernel,
    Results,
    Site,
    Specs,
    Values,
)
from pipeline.ops.windows import Windowed
from pipeline.specs import Spec

if TYPE_CHECKING:
    from pipeline.ops.emitter import Emitter


class WindowPartition(Windowed):
    """Shifts a map `[B, H * W, C]` and cuts it into windows `[B * windows, window_size^2, C]`.

    `reverse_roll` is its inverse.
    """

    op = "window_partition"
    any_dtype = True
    beats_native = True

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        self.check_grid(fit)
        batch, channels = self.check_map(t["x"], fit)
        return [t["x"].shaped(batch * self.count, self.window_size**2, channels)]

    def define(self, g: Emitter, v: Values) -> Results:
        batch, _, channels = g.site.operands["x"].shape
        return [self.partition(g, v["x"], batch, channels)]

    def kernel(self, site: Site) -> Kernel:
        return Kernel("reverse_roll", {"kPartition": True}, self.geometry)
