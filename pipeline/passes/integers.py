"""Works out what a network's integer inputs mean, and keeps those that can be large out of 16 bits."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from pipeline.config.schema import Input
from pipeline.ir import Network, Node, Rewriter, Size, Tensor
from pipeline.passes.precision import raisable

EXACT_IN_16_BITS = 256
"""bfloat16 holds every integer up to this."""


@dataclass(frozen=True)
class Role:
    """What an input's values are to the network."""

    kind: Literal["index", "mask", "quantity", "unknown"]
    rows: int = 0
    """For an index, the length of the shortest table that it selects from."""


def table_rows(node: Node, slot: str) -> int | None:
    """Returns the length of the axis that the operand indexes, if it indexes one axis of a fixed length."""
    axes = node.op.gathers and slot == node.slots[1] and node.op.mixed_axes(node, node.slots[0])
    return rows if axes and len(axes) == 1 and isinstance(rows := node.x.shape[axes[0]], int) else None


def _role(network: Network, name: str, users: Mapping[str, list[tuple[Node, str]]]) -> Role:
    spec = network.inputs[name]
    tables, as_flag, opaque = [], spec.dtype == "bool", False
    pending, seen = [(name, True)], set()
    while pending:
        tensor, unchanged = entry = pending.pop()
        if entry in seen:
            continue
        seen.add(entry)
        integer = not network.tensors[tensor].floating
        as_flag |= network.tensors[tensor].dtype == "bool"
        for node, slot in users[tensor]:
            as_flag |= unchanged and node.op.inverts(node, slot)
            if unchanged and (rows := table_rows(node, slot)):
                tables.append(rows)
            elif node.op.moves(slot):
                pending += [(result.name, unchanged) for result in node.outputs]
            elif integer and node.op.passes_on(slot) and node.result.spec.dtype != "bool":
                pending += [(result.name, False) for result in node.outputs]
            else:
                opaque |= integer
    named_mask = "mask" in name.lower() and (not spec.floating or spec.rank == 2)
    if spec.rank and (named_mask or (as_flag and not spec.floating and not tables and _feeds_softmax(network, name))):
        return Role("mask")
    if tables:
        return Role("index", min(tables))
    return Role("unknown" if opaque or as_flag or spec.floating else "quantity")


def highest_value(graph: Rewriter, tensor: Tensor, depth: int = 8) -> Size | None:
    """Returns an upper bound of an integer that is counted up from flags, as RoBERTa's positions are, or else None."""
    if tensor.spec.dtype == "bool":
        return 1
    if tensor.number is not None:
        return int(tensor.number) if tensor.number >= 0 and not tensor.spec.floating else None
    node = graph.producer(tensor, "Cast", "Reshape", "reshape", "CumSum", "Add", "Mul")
    if not (node and depth) or (first := highest_value(graph, node.x, depth - 1)) is None:
        return None
    if node.is_a("CumSum"):
        return None if node.y.number is None else first * node.x.shape[int(node.y.number)]
    if not node.is_a("Add", "Mul"):
        return first
    if (second := highest_value(graph, node.y, depth - 1)) is None:
        return None
    return first + second if node.is_a("Add") else first * second


def _feeds_softmax(network: Network, name: str) -> bool:
    reached = network.downstream([name])
    return any(node.op.attends and reached.intersection(node.input_names) for node in network.nodes)


def input_roles(network: Network) -> dict[str, Role]:
    """Returns each input's role. A floating input has one too when it is cast to an index, or is a mask."""
    users = defaultdict(list)
    for node in network.nodes:
        for slot, tensor in node.inputs.items():
            users["" if tensor.known else tensor.name].append((node, slot))
    return {name: _role(network, name, users) for name in network.inputs}


def keep_integers_wide(network: Network, declared: Mapping[str, Input]) -> Network:
    """Runs the floating ops on a 32-bit or 64-bit integer input in float32, up to and including the first layer.

    16 bits round a count or a price, and fp16 turns one above 65,504 into infinity. A mask, or an input whose `range`
    is small, is left alone, as is an op whose precision the config sets.
    """
    wide = {name for name, spec in network.inputs.items() if spec.dtype in ("int32", "int64")}
    wide -= {name for name in wide if (span := declared[name].range) and max(map(abs, span)) <= EXACT_IN_16_BITS}
    if not wide:
        return network
    wide -= {name for name, role in input_roles(network).items() if role.kind == "mask"}
    nodes = []
    for node in network.nodes:
        slots = [slot for slot, tensor in node.inputs.items() if tensor.name in wide and not tensor.known]
        results = node.outputs if any(map(node.op.passes_on, slots)) else ()
        wide.update(result.name for result in results if result.spec.dtype != "bool")
        rounds = any(tensor.spec.floating for tensor in (*map(node.inputs.__getitem__, slots), *results))
        if rounds and node.precision != "fp32" and "precision" not in node.pinned and raisable(node):
            node = replace(node, precision="fp32", remark="its integers may be too large for 16 bits")
        nodes.append(node)
    return replace(network, nodes=nodes)
