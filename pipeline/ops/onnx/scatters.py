"""The ONNX ops that write values at given indices."""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.base.dtypes import DTYPES
from pipeline.ir import Builder, Domain, Kernel, Node, Shape, Tensor, concrete, literal, names, require
from pipeline.ir.op import OpContext, axis_of, expect_shape
from pipeline.ops.onnx.base import OnnxOp, Steps, onnx_node, sizes

REDUCTIONS = ("none", "add", "mul", "max", "min")
"""The order is that of `Reduction` in the kernel."""


class _Scatters(OnnxOp):
    """An op whose result is its first operand, with the updates in its third written at the indices in its second."""

    scatters = True

    @property
    def reduction(self) -> str:
        return self.attrs.get("reduction", "none")

    def updates_shape(self, node: Node, domain: Domain) -> Shape:
        """Returns the shape that the updates must have. Raises ShapeError unless the indices fit the data."""
        raise NotImplementedError

    def kernel_axis(self, context: OpContext) -> int:
        """Returns the axis that single indices select along, or -1 if the indices are coordinates."""
        return -1

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        return [self._mean(builder, node)] if self.reduction == "mean" else builder.add(node, count)

    def _mean(self, builder: Builder, node: Node) -> Tensor:
        """Spells the mean of opset 29 as a sum over a count, which both include the data. Integers round down."""
        data, updates, adding = node.x, node.inputs["x2"], {**self.attrs, "reduction": "add"}
        wide = "float32" if data.spec.floating else "int64"
        step = Steps(builder, replace(node, remark="16 bits cannot hold its sums and counts"))
        values = [step("Cast", tensor, to=DTYPES[wide].onnx) for tensor in (data, updates)]
        ones = [step("Expand", literal(1, wide), sizes(tensor.shape)) for tensor in (data, updates)]
        total, number = (step(self.op, start, node.y, added, **adding) for start, added in (values, ones))
        if not data.spec.floating:
            total = step("Sub", total, step("Mod", total, number))
        return step("Cast", step("Div", total, number), to=DTYPES[data.spec.dtype].onnx)

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        message = f"the reduction must be one of {', '.join(REDUCTIONS)} and mean, but is {self.reduction!r}"
        require(self.reduction in REDUCTIONS, message, "attrs", "reduction")
        updates, shape = node.inputs["x2"].spec, self.updates_shape(node, domain)
        # In `x[mask] = y`, only the data makes the two lengths equal. Their bounds are compared once they are padded.
        if names(*shape).isdisjoint(domain.lengths):
            expect_shape({"the updates": updates}, domain, "the updates", shape, "inputs")
        return [node.x.shape]

    def passes_on(self, slot: str) -> bool:
        return slot != "x1"

    def inlines(self, slot: str, tensor: Tensor) -> bool:
        return False

    def kernel(self, context: OpContext) -> Kernel:
        indices, result, axis = context.operands["x1"], context.results[0], self.kernel_axis(context)
        constants = {
            "T": DTYPES[result.dtype].cpp,
            "Position": DTYPES[indices.dtype].cpp,
            "kReduction": REDUCTIONS.index(self.reduction),
            "kRank": indices.shape[-1] if axis < 0 else result.rank,
            "kAxis": axis,
        }
        return Kernel(
            "scatter", constants, {}, {"data": "x0", "indices": "x1", "updates": "x2"}, aliases={"out": "data"}
        )


class ScatterElements(_Scatters):
    kinds = "ScatterElements Scatter"

    def upgraded(self, node: Node, opset: int, count: int) -> Node:
        return onnx_node(node, "ScatterElements", node.operands, **self.attrs)

    def updates_shape(self, node: Node, domain: Domain) -> Shape:
        data, indices, (along,) = node.x.spec, node.y.spec, self.indexed_axes(node)
        message = f"the indices {indices} do not fit the data {data}"
        require(indices.rank == data.rank, message, "inputs")
        for axis in set(range(data.rank)) - {along}:
            domain.positive(data.shape[axis] - indices.shape[axis] + 1, message, "inputs")
        return indices.shape

    def mixed_axes(self, node: Node, slot: str) -> Sequence[int]:
        (along,) = self.indexed_axes(node)
        return [axis for axis, size in enumerate(node.x.shape) if axis == along or size != node.y.shape[axis]]

    def indexed_axes(self, node: Node) -> Sequence[int]:
        return [axis_of(node.x.spec, self.attrs.get("axis", 0))]

    def kernel_axis(self, context: OpContext) -> int:
        return axis_of(context.results[0], self.attrs.get("axis", 0))


class ScatterND(_Scatters):
    kinds = "ScatterND"

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        indices = Steps(builder, node).int64(node.y)
        return super().build(builder, replace(node, inputs={**node.inputs, "x1": indices}), count)

    def indexed_axes(self, node: Node) -> Sequence[int]:
        return range(*concrete(node.y.shape[-1:], {}))

    def updates_shape(self, node: Node, domain: Domain) -> Shape:
        data, indices = node.x.spec, node.y.spec
        depth = indices.shape[-1] if indices.rank else None
        message = f"the last axis of the indices {indices} must have a fixed length of at most {data.rank}"
        require(isinstance(depth, int) and depth <= data.rank, message, "inputs")
        assert isinstance(depth, int)
        return (*indices.shape[:-1], *data.shape[depth:])
