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
            if original(name) in source.tensors and original(name) not in source.inputs:
                group[name] = node
                size += source.tensors[original(name)].nbytes(dims)
            elif original(name) in source.inputs:
                group[name] = node
        if size > MAX_TAPPED_BYTES:
            yield group
            group, size = {}, 0
    if group:
        yield group


def first_divergence(
    source: Network,
    lowered: Network,
    start: Callable[[Network], Runner],
    dims: Mapping[str, int],
    inputs: Mapping[str, np.ndarray],
    limits: Limits,
) -> str | None:
    """`start` builds a network the way the failing one was built, and returns it ready to run."""
    for group in _groups(source, lowered, dims):
        wanted = {original(name): source.tensors[original(name)] for name in group if original(name) not in inputs}
        expected = {name: array.astype(source.tensors[name].dtype) for name, array in inputs.items()}
        if wanted:
            expected |= CpuModel(float32_reference(source.yielding(wanted)))(**inputs)
        found = start(lowered.yielding({name: lowered.tensors[name] for name in group}))(**inputs)
        for name, node in group.items():
            if failure := compare(found[name], expected[original(name)], limits).failure(limits):
                others = f", fused with {', '.join(node.covers[1:])}" if node.covers[1:] else ""
                built = f"{node.op.op}, {node.precision}, {node.impl}{others}"
                return f"The first op that diverges is {node.name} ({built}): {failure}"
    return None
