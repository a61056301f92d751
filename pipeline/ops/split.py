import itertools
from typing import Annotated

from pydantic import Field

from pipeline.config.fields import Integer, Positive, SizeField
from pipeline.ir import Domain, Kernel, Node, Size, Spec, require
from pipeline.ir.op import Emitter, Op, OpContext, Reading, Results, Specs, Values, axis_of, to_channels_first
from pipeline.ops.onnx.base import listed
from pipeline.ops.recognition import checked

MAX_PARTS = 512


class Split(Op):
    """Cuts a tensor along an axis, in one launch. Give `num` or `sections`, and name each result under `outputs`."""

    op = "split"
    any_dtype = mixing_shows = True
    moved = ("x",)
    onnx = ("Split",)

    axis: Integer = 0
    """Negative counts from the end. The axis may be dynamic."""
    num: Annotated[Positive, Field(le=MAX_PARTS)] | None = None
    """The number of equal parts. It divides the axis."""
    sections: Annotated[tuple[SizeField, ...], Field(min_length=1, max_length=MAX_PARTS)] | None = None
    """The parts' lengths, which add up to the axis. One may be -1, for the remainder."""

    @classmethod
    def from_onnx(cls, node: Node) -> Reading:
        return checked(cls, axis=node.attr("axis"), sections=listed(node, 1)), {"x": node.x}

    def _lengths(self, x: Spec, total: Size, domain: Domain) -> list[Size]:
        found = f"found num {self.num} and sections {self.sections and list(self.sections)}"
        require((self.num is None) != (self.sections is None), f"give one of num and sections; {found}", "attrs")
        axis = f"axis {self.axis} of the input {x} has length {total}"
        if self.num:
            message = f"num {self.num} must divide the axis, but {axis}"
            return [domain.quotient(total, self.num, message, "attrs", "num")] * self.num
        sections = list(self.sections or ())
        require(sections.count(-1) <= 1, f"only one of the sections {sections} may be -1", "attrs", "sections")
        known = [section for section in sections if section != -1]
        for section in known:
            domain.positive(section, f"each of the sections {sections} must be positive, or -1", "attrs", "sections")
        given = sum(known)
        message = f"the sections {sections} add up to {given}, but {axis}"
        if -1 in sections:
            domain.positive(total - given, f"{message}, which leaves nothing for the -1", "attrs", "sections")
        else:
            domain.equal(given, total, message, "attrs", "sections")
        return [total - given if section == -1 else section for section in sections]

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        x, axis = specs["x"], axis_of(specs["x"], self.axis)
        lengths = self._lengths(x, x.shape[axis], domain)
        return [x.shaped(*x.shape[:axis], length, *x.shape[axis + 1 :]) for length in lengths]

    def define(self, g: Emitter, operands: Values) -> Results:
        axis = axis_of(g.context.operands["x"], self.axis)
        ends = [0, *itertools.accumulate(spec.shape[axis] for spec in g.context.results)]
        bytewise = g.context.operands["x"].dtype == "uint8"  # TensorRT slices no uint8
        x = g.cast(operands["x"], "float16") if bytewise else operands["x"]
        parts = [g.Slice(x, g.size(start), g.size(end), g.size(axis)) for start, end in itertools.pairwise(ends)]
        return [g.cast(part, "uint8") for part in parts] if bytewise else parts

    def channels_last(self, node: Node) -> Reading:
        return self.model_copy(update={"axis": to_channels_first(node.x.spec.rank)[self.axis]}), node.inputs

    def kernel(self, context: OpContext) -> Kernel:
        attrs = {"axis": axis_of(context.operands["x"], self.axis)}
        return Kernel("split", {"kParts": len(context.results)}, attrs, results=())
