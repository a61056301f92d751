"""Finds the first op at which a network parts from the reference."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from pipeline.checks.cpu import CpuModel
from pipeline.checks.metrics import Limits, compare
from pipeline.graph.network import Network, Node
from pipeline.graph.precision import float32_reference, original

Runner = Callable[..., Mapping[str, np.ndarray]]
MAX_TAPPED_BYTES = 1 << 30


def _groups(source: Network, lowered: Network, dims: Mapping[str, int]) -> Iterator[dict[str, Node]]:
    """The tensors that both networks have, in order, in groups that fit in memory."""
    group: dict[str, Node] = {}
    size = 0
    for node in lowered.nodes:
        for name in node.outputs:
            if original(name) in source.tensors and lowered.tensors[name].format == "LINEAR":
                group[name] = node
                size += source.tensors[original(name)].nbytes(dims)
        if size > MAX_TAPPED_BYTES:
            yield group
            group, size = {}, 0
    if group:
        yield group


def _describe(node: Node, source: Network) -> str:
    """A conversion is blamed on the op that it serves."""
    if node.covers:
        others = f", fused with {', '.join(node.covers[1:])}" if node.covers[1:] else ""
        return f"{node.name} ({node.op.op}, {node.precision}, {node.impl}{others})"
    served = next(other for other in source.nodes if other.name == node.serves)
    return f"{served.name} ({served.op.op}, {served.precision}), at the {node.op.op} {node.name}"


def first_divergence(
    source: Network,
    lowered: Network,
    start: Callable[[Network], Runner],
    dims: Mapping[str, int],
    tensors: Mapping[str, np.ndarray],
    limits: Limits,
) -> str | None:
    """`start` builds a network as the failing one was built. `tensors` are what the reference was given."""
    inputs = {name: tensors[name] for name in source.inputs}
    for group in _groups(source, lowered, dims):
        wanted = {original(name): source.tensors[original(name)] for name in group}
        expected = CpuModel(float32_reference(source.yielding(wanted)))(**tensors)
        found = start(lowered.yielding({name: lowered.tensors[name] for name in group}))(**inputs)
        for name, node in group.items():
            if failure := compare(found[name], expected[original(name)], limits).failure(limits):
                return f"The first op that diverges is {_describe(node, source)}: {failure}"
    return None
