"""Finds the parts of a network that its file has already quantised, which must stay as they are."""

from dataclasses import replace

from pipeline.ir import Network, Node, Rewriter, Tensor
from pipeline.ops.onnx.base import OnnxOp
from pipeline.ops.onnx.quantization import in_quantized_part


def _quantized_nodes(network: Network) -> dict[Node, str]:
    """Returns the Q/DQ nodes, their readers, and the epilogues before them, each with the precision to report."""
    found: dict[Node, str] = {}
    rounded: dict[Tensor, str] = {}
    for node in network.nodes:
        if precision := node.op.quantizes(node):
            found[node] = rounded[node.result] = precision
        elif bits := [rounded[tensor] for tensor in node.inputs.values() if tensor in rounded]:
            found[node] = "fp32" if node.op.gemm and len(bits) < 2 else bits[0]
            rounded |= {node.result: bits[0]} if node.op.permutes else {}
    graph = Rewriter(network)
    for node in reversed(network.nodes):
        user = graph.only_user(node.result)
        if node.op.epilogue and user and user in found and (user.op.epilogue or user.op.quantizes(user)):
            found.setdefault(node, found[user])
    return found


def keep_quantized_parts(network: Network) -> Network:
    if not any(node.op.quantizes(node) for node in network.nodes):
        return network
    found = _quantized_nodes(network)

    def kept(node: Node) -> Node:
        if node not in found or not node.name:
            return node
        op = node.op
        if isinstance(op, OnnxOp):
            op = in_quantized_part(type(op)).model_construct(**{**vars(op), "bits": found[node]})
        return replace(node, op=op, remark="the file is quantised here")

    return replace(network, nodes=list(map(kept, network.nodes)))
