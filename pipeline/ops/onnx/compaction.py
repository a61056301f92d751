"""The ONNX ops whose result has an axis whose length depends on data.

While a front end builds the graph, that length is a dim of its own, which the shape rules carry like any other.
`frontends/padding.py` then gives the axis its upper bound. The op fills the rest of the axis with zeros, and has the
true length as a second result.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.base.dtypes import DTYPES
from pipeline.ir import (
    Builder,
    Dim,
    Domain,
    Kernel,
    Node,
    Shape,
    Size,
    Spec,
    Tensor,
    literal,
    require,
    supported,
    volume,
)
from pipeline.ir.op import Emitter, OpContext, Results, Value, Values, axis_of, ranked
from pipeline.ops.onnx.base import OnnxOp, Steps

MAX_COMPARED_DEPTH = 6
"""Two operands count as the same if they are the same ops, at most this many deep, on the same tensors."""


class DataShaped(OnnxOp):
    """An op whose result's shape depends on its operands' values, so these must be constants."""

    kinds = "Unique"

    def results(self, node: Node, domain: Domain, count: int) -> Sequence[Spec]:
        message = f"the shape of {self.op}'s result depends on data, not only on the dims; leave it out of the model"
        supported(_constant(node), message)
        found = self.compute([tensor.read() if tensor else None for tensor in node.operands], count)
        return [Spec(array.dtype.name, array.shape) for array in found]


def _constant(node: Node) -> bool:
    return all(tensor.constant for tensor in node.inputs.values())


def _same_values(builder: Builder, left: Tensor, right: Tensor, depth: int = MAX_COMPARED_DEPTH) -> bool:
    if left is right or left.spec != right.spec:
        return left is right
    if left.values is not None and right.values is not None:
        return np.array_equal(left.values, right.values)
    one, other = builder.producers.get(left), builder.producers.get(right)
    if not (depth and one and other) or one.outputs.index(left) != other.outputs.index(right):
        return False
    alike = repr((one.op.op, one.op, *one.inputs)) == repr((other.op.op, other.op, *other.inputs))
    return alike and all(_same_values(builder, one.inputs[s], other.inputs[s], depth - 1) for s in one.inputs)


class Compacts(DataShaped):
    """An op that lists the indices of what it keeps. Its results are that list and, as int64 `[1]`, its length."""

    length: Dim | None = None
    """The dim that stands for the list's length, until the list is padded."""

    def normalized(self, builder: Builder, node: Node) -> Node:
        """Returns the node with the operands that the kernel takes. Raises ShapeError."""
        raise NotImplementedError

    def bound(self, node: Node, domain: Domain) -> Size:
        """Returns the greatest length that the list can have."""
        raise NotImplementedError

    def list_shape(self, node: Node, length: Size) -> Shape:
        raise NotImplementedError

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        require(count == 1, f"{self.op} has 1 result, but {count} are named", "outputs")
        if _constant(node):
            return builder.add(node, count)
        self.dtypes(node, builder.domain, count)
        node = self.normalized(builder, node)
        # `x[mask]` and `y[mask]` each export a NonZero of their own, and later ops need their lengths to be one dim.
        for earlier in builder.nodes:
            alike = earlier.is_a(self.op) and vars(earlier.op)["attrs"] == self.attrs and len(earlier.outputs) == 2
            if alike and all(_same_values(builder, earlier.inputs[slot], t) for slot, t in node.inputs.items()):
                return [earlier.result]
        if (bound := self.bound(node, builder.domain)) == 0:
            return [literal(np.zeros(self.list_shape(node, 0), "int64"))]
        while (name := builder.fresh("count")) in builder.domain.profiles[0]:
            pass
        node = replace(node, op=self.model_copy(update={"length": builder.domain.add_length(name, bound)}))
        return [builder.append(node, node.op.results(node, builder.domain, 2)).result]

    def results(self, node: Node, domain: Domain, count: int) -> Sequence[Spec]:
        if count == 1:  # it is being folded
            return super().results(node, domain, count)
        return [Spec("int64", self.list_shape(node, self.length or self.bound(node, domain))), Spec("int64", (1,))]

    def mixed_axes(self, node: Node, slot: str) -> Sequence[int]:
        return range(node.inputs[slot].spec.rank)

    def inlines(self, slot: str, tensor: Tensor) -> bool:
        return tensor.constant and super().inlines(slot, tensor)


def true_offsets(g: Emitter, mask: Value, total: Size) -> tuple[Value, Value]:
    """Writes the offsets of a mask's true elements, padded with zeros to the `total` that it has, and their count.

    Each offset is scattered to its rank. ONNX's own NonZero would not do, as TensorRT-RTX cannot build it.
    """
    mask = g.reshape(mask, total)
    ones = g.cast(mask, "int64")
    ranks = g.Where(mask, g.CumSum(ones, g.constant(0), exclusive=1), g.size(total))
    zeros = g.ConstantOfShape(g.size(total + 1), value=np.zeros(1, "int64"))
    return g.Slice(g.ScatterElements(zeros, ranks, g.arange(total)), g.size(0), g.size(total)), g.ReduceSum(ones)


class NonZero(Compacts):
    kinds = "NonZero"

    def normalized(self, builder: Builder, node: Node) -> Node:
        supported(node.x.spec.rank, "NonZero takes a tensor with at least one axis")
        helper = replace(node, name=f"{node.name}/Cast", remark="16 bits would round small values to zero")
        return replace(node, inputs={"x0": Steps(builder, helper)("Cast", node.x, to=DTYPES["bool"].onnx)})

    def bound(self, node: Node, domain: Domain) -> Size:
        return volume(node.x.shape)

    def list_shape(self, node: Node, length: Size) -> Shape:
        return (node.x.spec.rank, length)

    def neutral(self, node: Node, slot: str) -> float:
        return 0

    def define(self, g: Emitter, operands: Values) -> Results:
        shape = g.context.operands["x0"].shape
        offsets, count = true_offsets(g, operands["x0"], volume(shape))
        strides = [volume(shape[axis + 1 :]) for axis in range(len(shape))]
        steps, lengths = (g.reshape(g.sizes(sizes), len(shape), 1) for sizes in (strides, shape))
        return [g.Mod(g.Div(offsets, steps), lengths), count]

    def kernel(self, context: OpContext) -> Kernel:
        return Kernel("non_zero", operands={"x": "x0"}, results=("coordinates", "count"))


class Compress(DataShaped):
    kinds = "Compress"

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        """Adds a Gather of the positions at which the condition holds."""
        self.dtypes(node, builder.domain, count)
        step = Steps(builder, node)
        x = node.x if "axis" in self.attrs else step.reshape(node.x, volume(node.x.shape))
        axis, (flags,) = axis_of(x.spec, self.attrs.get("axis", 0)), ranked(node.y.spec, "[length]", "the condition")
        builder.domain.positive(x.shape[axis] - flags + 1, f"the condition is longer than axis {axis} of {x.spec}")
        positions = step("NonZero", node.y)
        return [step("Gather", x, step.reshape(positions, positions.shape[1]), axis=axis)]
