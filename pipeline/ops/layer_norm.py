from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from pipeline.config.domain import Domain, require
from pipeline.dims import Size
from pipeline.ops.base import (
    Kernel,
    Op,
    Results,
    Site,
    Specs,
    Values,
    expect_weight,
)
from pipeline.specs import Spec

if TYPE_CHECKING:
    from pipeline.ops.emitter import Emitter


class LayerNorm(Op):
    """Normalises the last axis. The statistics are float32 in every precision."""

    op = "layer_norm"
    weights = ("weight", "bias")
    optional = ("bias",)

    epsilon: Annotated[float, Field(ge=0)] = 1e-5
    """Added to the variance."""

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        require(t["x"].rank, "the input must have at least one axis", "inputs")
        for slot in self.weights:
            expect_weight(t, fit, slot, t["x"].shape[-1])
        return [t["x"]]

    def define(self, g: Emitter, v: Values) -> Results:
        x, weight = g.cast(v["x"], "float32"), g.cast(v["weight"], "float32")
        bias = g.cast(v["bias"], "float32") if "bias" in v else None
        return [g.cast(g.LayerNormalization(x, weight, bias, axis=-1, epsilon=self.epsilon), g.site.dtype)]

    def kernel(self, site: Site, merged_width: Size | None = None) -> Kernel:
        """With `merged_width`, x is a map of that width whose patches the kernel merges first."""
        channels = site.operands["weight"].shape[0]
        assert isinstance(channels, int)
        return Kernel(
            "layer_norm",
            {"T": site.cpp, "kChannels": channels, "kMerge": merged_width is not None},
            {"epsilon": self.epsilon, "width": merged_width or 2},
        )
