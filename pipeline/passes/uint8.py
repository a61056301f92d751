"""Holds uint8 tensors as int32 between layers, for TensorRT, which takes uint8 only as an input or an output."""

from dataclasses import replace

from pipeline.base.dtypes import DTYPES
from pipeline.ir import Namer, Network, Node, Tensor, literal, weight
from pipeline.ops.onnx.base import OnnxOp, onnx_node, takes

_WIDE = "int32"


def _is_bytes(tensor: Tensor) -> bool:
    return tensor.spec.dtype == "uint8"


def _widens(network: Network, node: Node) -> bool:
    """Tells whether the node has uint8 tensors, and can do the same work on int32."""
    slots = [slot for slot, tensor in node.inputs.items() if _is_bytes(tensor)]
    if node.is_a("Cast"):
        return _is_bytes(node.result) or (bool(slots) and node.x.name not in network.inputs)
    if not slots or node.op.custom or node.op.quantizes(node):
        return False
    return not isinstance(node.op, OnnxOp) or all(takes(node.op.op, int(slot[1:]), _WIDE) for slot in slots)


def _wraps(node: Node) -> bool:
    """Tells whether the node's result may lie outside 0 to 255 before it is stored."""
    if node.is_a("Cast"):
        return not node.x.spec.floating and node.x.spec.dtype != "bool"
    return node.op.elementwise


def widen_uint8(network: Network) -> Network:
    if not any(_widens(network, node) for node in network.nodes):
        return network
    nodes: list[Node] = []
    wide: dict[Tensor, Tensor] = {}
    fresh = Namer([*network.tensors, *(node.name for node in network.nodes)])

    def copy_of(tensor: Tensor) -> Tensor:
        return Tensor(fresh(f"{tensor.name}:{_WIDE}"), tensor.spec.typed(_WIDE), tensor.depends)

    def add(near: Node, kind: str, operands: list[Tensor], result: Tensor) -> Tensor:
        attrs = {"to": DTYPES[result.spec.dtype].onnx} if kind == "Cast" else {}
        helper = replace(near, name=fresh(f"{near.name}/{kind}"), impl="native", covers=(), serves=near.name)
        nodes.append(replace(onnx_node(helper, kind, operands, **attrs), outputs=(result,)))
        return result

    def operand(near: Node, tensor: Tensor) -> Tensor:
        if not _is_bytes(tensor):
            return tensor
        if tensor.values is not None:
            return literal(tensor.values, _WIDE)
        if tensor not in wide and tensor.constant:
            wide[tensor] = weight(tensor.name, tensor.spec.typed(_WIDE), lambda: tensor.read().astype(_WIDE))
        elif tensor not in wide:
            wide[tensor] = add(near, "Cast", [tensor], copy_of(tensor))
        return wide[tensor]

    for node in network.nodes:
        if not _widens(network, node):
            nodes.append(node)
            continue
        inputs = {slot: operand(node, tensor) for slot, tensor in node.inputs.items()}
        made = {tensor: copy_of(tensor) for tensor in node.outputs if _is_bytes(tensor)}
        nodes.append(replace(node, inputs=inputs, outputs=tuple(made.get(t, t) for t in node.outputs), impl="native"))
        for tensor, result in made.items():
            wide[tensor] = add(node, "Mod", [result, literal(256, _WIDE)], copy_of(tensor)) if _wraps(node) else result
            add(node, "Cast", [wide[tensor]], tensor)  # dropped below, unless an output or another op needs it
    return replace(network, nodes=nodes).yielding(network.outputs)
