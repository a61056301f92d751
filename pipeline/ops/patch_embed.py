from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.config.domain import Domain
from pipeline.dims import Size, volume
from pipeline.dtypes import DTYPES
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


class PatchEmbed(Op):
    """Turns an image `[B, C, H, W]` into tokens `[B, H * W / p^2, N]`, one for each p x p patch, in row order.

    The weight is that of a convolution with stride p: `[N, C, p, p]`. p divides H and W.
    """

    op = "patch_embed"
    weights = ("weight", "bias")
    optional = ("bias",)
    converts_input = True

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        batch, channels, *sides = ranked(t["x"], "[B, C, H, W]")
        embed, _, patch, _ = ranked(t["weight"], "[N, C, p, p]", "weight")
        expect_weight(t, fit, "weight", embed, channels, patch, patch)
        expect_weight(t, fit, "bias", embed)
        message = f"the patch size {patch} must divide the height and width of the input {t['x']}"
        return [t["x"].shaped(batch, volume(fit.quotient(side, patch, message, "inputs") for side in sides), embed)]

    def define(self, g: Emitter, v: Values) -> Results:
        batch, tokens, embed = g.site.results[0].shape
        patch = list(g.site.operands["weight"].shape[2:])
        x = g.Conv(v["x"], v["weight"], v.get("bias"), kernel_shape=patch, strides=patch)
        return [g.Transpose(g.reshape(x, batch, embed, tokens), perm=[0, 2, 1])]

    def kernel(self, site: Site) -> Kernel:
        constants = {"T": site.cpp, "In": DTYPES[site.operands["x"].dtype].cpp}
        return Kernel("patch_embed", {**constants, "kTf32": site.tf32}, libraries=("cublasLt",))

    def flops(self, site: Site) -> Size:
        return 2 * volume(site.results[0].shape) * volume(site.operands["weight"].shape[1:])
