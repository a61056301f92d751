"""The ONNX op that accumulates along an axis."""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.base.dtypes import DTYPES
from pipeline.ir import Builder, Domain, Kernel, Node, Shape, Tensor, require
from pipeline.ir.op import OpContext
from pipeline.ops.onnx.base import OnnxOp, listed_axes


class CumSum(OnnxOp):
    kinds = "CumSum"

    axis: int | None = None
    """The value of its second operand, if that is a constant."""

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        if node.y.values is not None:
            axes = listed_axes(node, 1, node.x.spec.rank) or []
            require(len(axes) == 1, f"CumSum takes one axis, but gets {axes}")
            node = replace(node, op=self.model_copy(update={"axis": axes[0]}))
        return builder.add(node, count)

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        return [node.x.shape]

    def passes_on(self, slot: str) -> bool:
        return slot == "x0"

    def mixed_axes(self, node: Node, slot: str) -> Sequence[int] | None:
        return None if self.axis is None else [self.axis]

    def neutral(self, node: Node, slot: str) -> float:
        return 0

    def inlines(self, slot: str, tensor: Tensor) -> bool:
        return slot == "x1" and super().inlines(slot, tensor)

    def kernel(self, context: OpContext) -> Kernel | None:
        if self.axis is None:
            return None
        flags = {key: bool(self.attrs.get(key)) for key in ("exclusive", "reverse")}
        return Kernel("cumsum", {"T": DTYPES[context.results[0].dtype].cpp}, {"axis": self.axis, **flags}, {"x": "x0"})
