from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from pipeline.config.domain import Domain, require
from pipeline.config.fields import Integer, Positive, SizeField
from pipeline.dims import Size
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


MAX_PARTS = 512


class Split(Op):
    """Cuts a tensor along an axis, in one launch. Give `num` or `sections`, and name each result under `outputs`."""

    op = "split"
    any_dtype = True

    axis: Integer = 0
    """Negative counts from the end. The axis may be dynamic."""
    num: Annotated[Positive, Field(le=MAX_PARTS)] | None = None
    """The number of equal parts. It divides the axis."""
    sections: Annotated[tuple[SizeField, ...], Field(min_length=1, max_length=MAX_PARTS)] | None = None
    """The parts' lengths, which add up to the axis. One may be -1, for the remainder."""

    def _lengths(self, x: Spec, total: Size, fit: Domain) -> list[Size]:
        found = f"found num {self.num} and sections {self.sections and list(self.sections)}"
        require((self.num is None) != (self.sections is None), f"give one of num and sections; {found}", "attrs")
        axis = f"axis {self.axis} of the input {x} has length {total}"
        if self.num:
            return [
                fit.quotient(total, self.num, f"num {self.num} must divide the axis, but {axis}", "attrs", "num")
            ] * self.num
        sections = list(self.sections or ())
        require(sections.count(-1) <= 1, f"only one of the sections {sections} may be -1", "attrs", "sections")
        given = sum(section for section in sections if section != -1)
        message = f"the sections {sections} add up to {given}, but {axis}"
        for section in sections:
            if section != -1:
                fit.positive(section, f"each of the sections {sections} must be positive, or -1", "attrs", "sections")
        if -1 in sections:
            fit.positive(total - given, f"{message}, which leaves nothing for the -1", "attrs", "sections")
        else:
            fit.equal(given, total, message, "attrs", "sections")
        return [total - given if section == -1 else section for section in sections]

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        x, axis = t["x"], axis_of(t["x"], self.axis)
        return [
            x.shaped(*x.shape[:axis], length, *x.shape[axis + 1 :]) for length in self._lengths(x, x.shape[axis], fit)
        ]

    def define(self, g: Emitter, v: Values) -> Results:
        axis = axis_of(g.site.operands["x"], self.axis)
        ends = [0, *itertools.accumulate(spec.shape[axis] for spec in g.site.results)]
        bytewise = g.site.operands["x"].dtype == "uint8"  # TensorRT slices no uint8
        x = g.cast(v["x"], "float16") if bytewise else v["x"]
        parts = [g.Slice(x, g.size(start), g.size(end), g.size(axis)) for start, end in itertools.pairwise(ends)]
        return [g.cast(part, "uint8") for part in parts] if bytewise else parts

    def kernel(self, site: Site) -> Kernel:
        return Kernel("split", {"kParts": len(site.results)}, {"axis": axis_of(site.operands["x"], self.axis)})
