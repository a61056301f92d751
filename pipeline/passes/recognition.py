"""Finds the built-in ops among a network's ONNX nodes. Each op declares how it is spelled in ONNX."""

import contextlib
from collections import defaultdict
from dataclasses import replace

from pipeline.ir import Domain, Network, Node, PatternMismatch, Rewriter, ShapeError, SizeError
from pipeline.ir.op import Op
from pipeline.ops import built_in_ops
from pipeline.ops.onnx.base import OnnxOp
from pipeline.ops.onnx.quantization import InQuantizedPart


def recognize_patterns(network: Network) -> Network:
    """Applies every op's rules, which may replace several nodes by one."""
    graph = Rewriter(network)
    ops = [*(type(node.op) for node in network.nodes if isinstance(node.op, OnnxOp)), *built_in_ops().values()]
    rules = [*(rule for op in ops for rule in op.rules), *(rule for op in ops for rule in op.late_rules)]
    for rule in {id(rule): rule for rule in rules}.values():
        graph.apply(rule)
    return graph.finish()


def _read_as(kind: type[Op], node: Node, domain: Domain) -> Node | None:
    """Returns the node as this built-in op, if the op does just the same."""
    if any(0 in tensor.shape for tensor in node.tensors) or not (kind.any_dtype or node.x.spec.floating):
        return None
    with contextlib.suppress(PatternMismatch, ShapeError, SizeError):
        if reading := kind.from_onnx(node):
            read = replace(node, op=reading[0], inputs={slot: t for slot, t in reading[1].items() if t})
            read.op.results(read, domain, len(node.outputs))
            return None if any(tensor.sizes for tensor in read.inputs.values()) else read
    return None


def read_single_nodes(network: Network) -> Network:
    """Makes each ONNX node that is a built-in op on its own that op, so that it has a kernel and can be fused."""
    readers = defaultdict(list)
    for kind in built_in_ops().values():
        for name in kind.onnx:
            readers[name].append(kind)

    def read(node: Node) -> Node:
        plain = isinstance(node.op, OnnxOp) and not isinstance(node.op, InQuantizedPart)
        readings = (_read_as(kind, node, network.domain) for kind in readers[node.op.op] if plain)
        return next(filter(None, readings), node)

    return replace(network, nodes=list(map(read, network.nodes)))
