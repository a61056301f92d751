"""The ONNX op that chooses the largest or smallest values, and returns their indices too."""

import math
from collections.abc import Sequence

from pipeline.base.dtypes import DTYPES
from pipeline.ir import Domain, Kernel, Node, Selects, Shape, Tensor, literal
from pipeline.ir.op import Emitter, Op, OpContext, Results, Values, axis_of
from pipeline.ops.onnx.base import OnnxOp, listed, onnx_node


class TopK(OnnxOp):
    kinds = "TopK"

    def upgraded(self, node: Node, opset: int, count: int) -> Node:
        if "k" not in (attrs := dict(self.attrs)):
            return node
        return onnx_node(node, self.op, [node.x, literal([attrs.pop("k")])], **attrs)

    def selects(self, node: Node) -> Selects:
        axis = axis_of(node.x.spec, self.attrs.get("axis", -1))
        return Selects(axis, bool(self.attrs.get("largest", 1)), bool(self.attrs.get("sorted", 1)))

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        x, axis, (k,) = node.x.shape, self.selects(node).axis, listed(node, 1) or [0]
        domain.positive(x[axis] - k + 1, f"TopK takes {k} values from axis {axis} of {node.x.spec}")
        return [(*x[:axis], k, *x[axis + 1 :])] * 2

    def neutral(self, node: Node, slot: str) -> float:
        return -math.inf if self.selects(node).largest else math.inf

    def prefix_slots(self, node: Node) -> Sequence[str]:
        return ["x1"]

    def inlines(self, slot: str, tensor: Tensor) -> bool:
        return slot == "x1"

    def precision_for(self, node: Node, asked: str, pinned: bool) -> str:
        """Takes bf16 too, which ONNX's TopK does not. The definition then selects among float32 copies."""
        return Op.precision_for(self, node, asked, pinned)

    def define(self, g: Emitter, operands: Values) -> Results:
        if g.context.results[0].dtype != "bfloat16":
            return super().define(g, operands)
        values, indices = super().define(g, {**operands, "x0": g.cast(operands["x0"], "float32")})
        return [g.cast(values, "bfloat16"), indices]

    def kernel(self, context: OpContext) -> Kernel:
        values = context.results[0]
        attrs = {"axis": axis_of(values, self.attrs.get("axis", -1)), "largest": bool(self.attrs.get("largest", 1))}
        return Kernel("top_k", {"T": DTYPES[values.dtype].cpp}, attrs, {"x": "x0"}, results=("values", "indices"))
