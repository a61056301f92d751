from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.config.domain import Domain, require
from pipeline.config.fields import SizeField
from pipeline.dims import volume
from pipeline.ops.base import (
    Kernel,
    Op,
    Results,
    Site,
    Specs,
    Values,
)
from pipeline.specs import Spec

if TYPE_CHECKING:
    from pipeline.ops.emitter import Emitter


class Reshape(Op):
    """Gives a tensor another shape. Between two plugins it costs no copy."""

    op = "reshape"
    any_dtype = True

    shape: tuple[SizeField, ...]
    """May use dims. One entry may be -1, for what is left; a 0 keeps the input's axis."""

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        x = t["x"]
        shape = [x.shape[axis] if size == 0 and axis < x.rank else size for axis, size in enumerate(self.shape)]
        message = f"the input {x} has {volume(x.shape)} elements, which do not fill the shape {list(self.shape)}"
        known = [size for size in shape if size != -1]
        require(len(shape) - len(known) <= 1, f"only one entry of the shape {shape} may be -1", "attrs", "shape")
        for size in known:
            fit.positive(size, message, "attrs", "shape")
        rest = fit.quotient(volume(x.shape), volume(known), message, "attrs", "shape")
        if -1 not in shape:
            fit.equal(rest, 1, message, "attrs", "shape")
        return [x.shaped(*(rest if size == -1 else size for size in shape))]

    def define(self, g: Emitter, v: Values) -> Results:
        return [g.reshape(v["x"], *g.site.results[0].shape)]

    def kernel(self, site: Site) -> Kernel:
        return Kernel("reshape", aliases={0: 0})
