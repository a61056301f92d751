from pipeline.config.fields import Integer
from pipeline.ir import Domain, Kernel, Node, Spec
from pipeline.ir.formulas import Position, Rows, Tracer
from pipeline.ir.op import Emitter, Op, OpContext, Reading, Results, Specs, Values, axis_of
from pipeline.ops.onnx.reductions import is_long, log_sum_exp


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

    def kernel(self, context: OpContext) -> Kernel | None:
        x = context.operands["x"]
        return (
            None
            if is_long(x.shape[self.axis])
            else Kernel("softmax", {"T": context.cpp}, {"axis": axis_of(x, self.axis)})
        )

    def has_formula(self, node: Node) -> bool:
        return is_long(node.x.shape[self.axis])

    def rows(self, node: Node) -> Rows:
        return Rows(node.x.shape, [axis_of(node.x.spec, self.axis)])

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        top, total = log_sum_exp(f, node.x, self.rows(node), at)
        return f"expf({f.read(node.x, at)} - {top}) * {f.let(f'1 / {total}')}"
