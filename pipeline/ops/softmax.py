from pipeline.config.fields import Integer
from pipeline.ir import Domain, Kernel, Node, Spec
from pipeline.ir.op import Emitter, Op, OpContext, Reading, Results, Specs, Values, axis_of


class Softmax(Op):
    """Softmax over one axis. The kernel computes in float32."""

    op = "softmax"
    onnx = ("Softmax",)
    attends = True

    axis: Integer = -1
    """Negative counts from the end."""

    @classmethod
    def from_onnx(cls, node: Node) -> Reading:
        return cls(axis=node.attr("axis", -1)), {"x": node.x}

    def mixed_axes(self, node: Node, slot: str) -> list[int]:
        return [self.axis]

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        axis_of(specs["x"], self.axis)
        return [specs["x"]]

    def define(self, g: Emitter, operands: Values) -> Results:
        return [g.Softmax(operands["x"], axis=self.axis)]

    def kernel(self, context: OpContext) -> Kernel:
        return Kernel("softmax", {"T": context.cpp}, {"axis": axis_of(context.operands["x"], self.axis)})
