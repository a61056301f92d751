from pipeline.config.fields import Integer
from pipeline.ir import Domain, Kernel, Node, Spec
from pipeline.ir.op import Emitter, Op, OpContext, Reading, Results, Specs, Values, axis_of, to_channels_first
from pipeline.ops.shared_traits import Joins, joined_shape
from pipeline.ops.split import MAX_PARTS


class Concat(Joins, Op):
    """Joins any number of tensors along an axis, in one launch."""

    op = "concat"
    inputs = ("x0", "x1", "...")
    any_dtype = True
    onnx = ("Concat",)

    axis: Integer = 0
    """Negative counts from the end."""

    def input_slots(self, count: int) -> tuple[str, ...]:
        return tuple(f"x{index}" for index in range(min(max(count, 1), MAX_PARTS)))

    @classmethod
    def from_onnx(cls, node: Node) -> Reading:
        return (cls(axis=node.attr("axis")), node.inputs) if len(node.inputs) <= MAX_PARTS else None

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        return [specs["x0"].shaped(*joined_shape(list(specs.values()), self.axis, domain))]

    def define(self, g: Emitter, operands: Values) -> Results:
        return [g.Concat(*operands.values(), axis=self.axis)]

    def channels_last(self, node: Node) -> Reading:
        return self.model_copy(update={"axis": to_channels_first(node.x.spec.rank)[self.axis]}), node.inputs

    def kernel(self, context: OpContext) -> Kernel:
        attrs = {"axis": axis_of(context.results[0], self.axis)}
        return Kernel("concat", {"kParts": len(context.operands)}, attrs, self.by_slot(context))
