"""Keeps only the ONNX reshapes that some op needs, and gives every node and tensor its final name.

The result of a reshape is the same tensor, and is reshaped only for an op that needs the other shape. So a map that a
file keeps as `[B, H, W, C]` stays `[B, H * W, C]` from one block to the next, as fusion needs.
"""

from collections.abc import Mapping
from dataclasses import replace

from pipeline.base.dtypes import DTYPES
from pipeline.base.errors import ConfigError, Problem
from pipeline.config.schema import MAX_RANK
from pipeline.ir import Namer, Network, Node, Shape, ShapeError, SizeError, Tensor, require
from pipeline.ops.onnx.base import OnnxOp, onnx_node
from pipeline.ops.reshape import Reshape


def drop_reshapes(network: Network) -> Network:
    """Raises ConfigError for a tensor whose type or rank no back end has."""
    sinker = _Sinker(network)
    for node in network.nodes:
        try:
            sinker.add(node)
        except (ShapeError, SizeError) as error:
            raise ConfigError(Problem(node.where, str(error), node.name)) from None
    for name in network.outputs:
        sinker.name_output(name)
    return replace(network, nodes=sinker.nodes)


class _Sinker:
    def __init__(self, network: Network) -> None:
        self.domain = network.domain
        self.nodes: list[Node] = []
        self._makers = {tensor: node for node in network.nodes for tensor in node.outputs}
        self._outputs = {tensor.name: tensor for tensor in self._makers if tensor.name in network.outputs}
        self._held: dict[Tensor, Tensor] = {}
        """For each old tensor, the new one that holds its elements, perhaps in another shape."""
        self._reshaped: dict[tuple[Tensor, Shape], Tensor] = {}
        self._unnamed: set[Tensor] = set()
        """The new results that can still take an output's name."""
        self._node_name, self._tensor_name = Namer(), Namer([*network.inputs, *network.outputs])

    def _emit(self, node: Node, like: Tensor) -> tuple[Tensor, ...]:
        """Appends a node whose operands are new tensors, with new results that depend on what `like` does."""
        kept = isinstance(node.op, OnnxOp) and node.outputs
        specs = [t.spec for t in node.outputs] if kept else node.op.results(node, self.domain, len(node.outputs) or 1)
        for spec in [*specs, *(t.spec for slot, t in node.inputs.items() if not node.op.inlines(slot, t))]:
            require(spec.dtype in DTYPES, f"{node.op.op} has a {spec.dtype} tensor; the types are {', '.join(DTYPES)}")
            require(spec.rank <= MAX_RANK, f"{node.op.op} has a tensor {spec}, but the limit is {MAX_RANK} axes")
        name = self._node_name(node.name)
        outputs = tuple(
            Tensor(self._tensor_name(f"{name}_{index}" if index else name), spec, like.depends)
            for index, spec in enumerate(specs)
        )
        self.nodes.append(replace(node, name=name, outputs=outputs))
        self._unnamed.update(outputs)
        return outputs

    def _helper(self, near: Node, name: str) -> Node:
        return Node(name, near.op, {}, (), near.at)

    def _holder(self, tensor: Tensor, user: Node) -> Tensor:
        if tensor.sizes and tensor not in self._held:
            (self._held[tensor],) = self._emit(onnx_node(self._helper(user, "sizes"), "Identity", [tensor]), tensor)
        return self._held.get(tensor, tensor)

    def _shaped(self, tensor: Tensor, shape: Shape, user: Node) -> Tensor:
        source = self._holder(tensor, user)
        if self.domain.same_shape(source.shape, shape):
            return source
        if (source, shape) not in self._reshaped:
            while (maker := self._makers.get(tensor)) and not maker.name:
                tensor = maker.x
            like = maker if maker and maker.is_a("Reshape") else self._helper(user, f"{source.name}/reshape")
            node = replace(like, op=Reshape(shape=shape), inputs={"x": source}, outputs=(), remark="")
            (self._reshaped[source, shape],) = self._emit(node, source)
        return self._reshaped[source, shape]

    def _shapes(self, node: Node) -> Mapping[str, Shape]:
        """Returns the shape in which the node reads each operand: the one that `x` is held in, if the op allows."""
        shapes = {slot: tensor.shape for slot, tensor in node.inputs.items()}
        if isinstance(node.op, OnnxOp) or not (node.op.per_row or node.op.elementwise):
            return shapes
        held, others = self._holder(node.x, node).shape, [t for t in node.inputs.values() if t is not node.x]
        if node.op.per_row and self.domain.same_shape(held[-1:], node.x.shape[-1:]) and all(t.known for t in others):
            return {**shapes, "x": held}
        alike = all(self.domain.same_shape(t.shape, node.x.shape) and not t.known for t in node.inputs.values())
        return dict.fromkeys(shapes, held) if node.op.elementwise and alike else shapes

    def add(self, node: Node) -> None:
        if node.is_a("Reshape") and not node.remark:  # one with a remark must stay, in a quantised part
            self._held[node.result] = self._holder(node.x, node)
            return
        shapes = self._shapes(node)
        inputs = {
            slot: tensor if node.op.inlines(slot, tensor) else self._shaped(tensor, shapes[slot], node)
            for slot, tensor in node.inputs.items()
        }
        self._held |= zip(node.outputs, self._emit(replace(node, inputs=inputs), node.result), strict=True)

    def name_output(self, name: str) -> None:
        tensor = self._outputs[name]
        result = self._shaped(tensor, tensor.shape, maker := self._makers[tensor])
        if result not in self._unnamed:  # it is an input, a constant or another output, so it is copied
            copy = replace(self._helper(maker, name), op=Reshape(shape=tensor.shape), inputs={"x": result})
            (result,) = self._emit(copy, tensor)
        self._unnamed.remove(result)
        result.name = name
