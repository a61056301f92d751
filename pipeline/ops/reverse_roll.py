from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.config.domain import Domain
from pipeline.config.fields import SizeField
from pipeline.dims import volume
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


class ReverseRoll(Windowed):
    """Merges windows `[B * windows, window_size^2, C]` into a map `[B, H * W, C]`, and undoes the cyclic shift."""

    op = "reverse_roll"
    any_dtype = True
    beats_native = True

    window_number: SizeField | None = None
    """If given, the number of windows in one image."""
    window_len: SizeField | None = None
    """If given, the number of tokens in one window."""

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        length = self.window_size**2
        if self.window_len is not None:
            message = f"window_len is {self.window_len}, but window_size {self.window_size} squared is {length}"
            fit.equal(self.window_len, length, message, "attrs", "window_len")
        if self.window_number is not None:
            covered = self.window_number * length
            message = f"window_number {self.window_number} * window_len {length} is {covered}, but H * W is"
            fit.equal(covered, volume(self.padded), f"{message} {volume(self.padded)}", "attrs", "window_number")
        batch, channels = self.check_windows(t["x"], fit)
        return [t["x"].shaped(batch, self.tokens, channels)]

    def define(self, g: Emitter, v: Values) -> Results:
        batch, _, channels = g.site.results[0].shape
        return [self.merge(g, v["x"], batch, channels)]

    def kernel(self, site: Site) -> Kernel:
        return Kernel("reverse_roll", {"kPartition": False}, self.geometry)
