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
from pipeline.ops.windows import OnMap
from pipeline.specs import Spec

if TYPE_CHECKING:
    from pipeline.ops.emitter import Emitter


class PatchMerging(OnMap):
    """Halves a map `[B, H * W, C]` to `[B, H * W / 4, 4 * C]`. H and W are even.

    The four tokens go side by side in Swin's order: top left, bottom left, top right, bottom right.
    """

    op = "patch_merging"
    any_dtype = True

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        self.check_sides(fit, 2, "2")
        batch, channels = self.check_map(t["x"], fit)
        height, width = self.input_resolution
        return [t["x"].shaped(batch, (height // 2) * (width // 2), 4 * channels)]

    def define(self, g: Emitter, v: Values) -> Results:
        batch, _, channels = g.site.operands["x"].shape
        height, width = self.input_resolution
        x = g.Transpose(g.reshape(v["x"], batch, height // 2, 2, width // 2, 2, channels), perm=[0, 1, 3, 4, 2, 5])
        return [g.reshape(x, *g.site.results[0].shape)]

    def kernel(self, site: Site) -> Kernel:
        return Kernel("patch_merging", attrs={"width": self.input_resolution[1]})
