"""The ONNX ops that normalise images `[N, C, ...]`, and then scale and shift each channel."""

from collections.abc import Sequence

from pipeline.ir import Domain, Node, Shape, supported, volume
from pipeline.ir.formulas import Position, Rows, Tracer, flatten
from pipeline.ops.onnx.base import onnx_node
from pipeline.ops.onnx.reductions import standardized
from pipeline.ops.onnx.spatial import PerImage


class BatchNormalization(PerImage):
    kinds = "BatchNormalization"
    epilogue = True

    def upgraded(self, node: Node, opset: int, count: int) -> Node:
        attrs = dict(self.attrs)
        supported(attrs.pop("spatial", 1), "a BatchNormalization with statistics for each pixel cannot be imported")
        return onnx_node(node, self.op, node.operands, **attrs)

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        scale, shift, mean, variance = (f.read(tensor, at[1:2]) for tensor in list(node.inputs.values())[1:])
        factor = f.let(f"{scale} * rsqrtf({variance} + {f.number(self.attribute('epsilon'))})")
        return f"({f.read(node.x, at)} - {mean}) * {factor} + {shift}"


class InstanceNormalization(PerImage):
    kinds = "InstanceNormalization"

    def rows(self, node: Node) -> Rows:
        return Rows(node.x.shape, range(2, node.x.spec.rank))

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        rows = self.rows(node)
        within = f.unflatten(flatten(at, node.x.shape), rows.shape)
        unit = standardized(f, node.x, rows, within, self.attribute("epsilon"))
        return f"{unit} * {f.read(node.y, at[1:2])} + {f.read(node.inputs['x2'], at[1:2])}"


class GroupNormalization(InstanceNormalization):
    kinds = "GroupNormalization"

    def upgraded(self, node: Node, opset: int, count: int) -> Node:
        supported(opset >= 21, "ONNX withdrew this GroupNormalization; use opset 17, or 21 up")
        return node

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        groups, x = self.attrs["num_groups"], node.x.spec
        domain.quotient(x.shape[1], groups, f"{groups} groups do not divide the channels of {x}", "attrs")
        return [x.shape]

    def rows(self, node: Node) -> Rows:
        (batch, channels, *sides), groups = node.x.shape, self.attrs["num_groups"]
        return Rows((batch, groups, channels // groups * volume(sides)), [2])
