from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.config.domain import Domain, require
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
from pipeline.ops.split import MAX_PARTS
from pipeline.specs import Spec

if TYPE_CHECKING:
    from pipeline.ops.emitter import Emitter


class Concat(Op):
    """Joins any number of tensors along an axis, in one launch."""

    op = "concat"
    inputs = ("x0", "x1", "...")
    any_dtype = True

    axis: Integer = 0
    """Negative counts from the end."""

    def input_slots(self, count: int) -> tuple[str, ...]:
        return tuple(f"x{index}" for index in range(min(max(count, 1), MAX_PARTS)))

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        first, axis = t["x0"], axis_of(t["x0"], self.axis)
        for index, spec in enumerate(t.values()):
            require(spec.dtype == first.dtype, f"the inputs are {first.dtype} and {spec.dtype}", "inputs", index)
            message = f"the inputs {first} and {spec} may differ only in axis {self.axis}"
            require(spec.rank == first.rank, message, "inputs", index)
            for other in set(range(first.rank)) - {axis}:
                fit.equal(first.shape[other], spec.shape[other], message, "inputs", index)
        return [
            first.shaped(*first.shape[:axis], sum(spec.shape[axis] for spec in t.values()), *first.shape[axis + 1 :])
        ]

    def define(self, g: Emitter, v: Values) -> Results:
        return [g.Concat(*v.values(), axis=self.axis)]

    def kernel(self, site: Site) -> Kernel:
        return Kernel("concat", {"kParts": len(site.operands)}, {"axis": axis_of(site.results[0], self.axis)})
