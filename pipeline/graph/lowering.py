"""Settles how each op runs on a back end: its implementation, its types, its fusions and its kernel."""

from dataclasses import replace

from pipeline.errors import Problem
from pipeline.graph.fusions import fuse
from pipeline.graph.network import Network, Node
from pipeline.graph.precision import place_casts

IMPLEMENTATIONS = {"tensorrt": ("native", "plugin"), "tensorrt-rtx": ("native",), "cuda": ("plugin",)}


def _wanted(network: Network, node: Node) -> list[str]:
    """The implementations that would satisfy the config, the best first.

    A model-wide `impl` is a default: it does not bind an op that has only the other form.
    """
    forms = ["native", "plugin"] if node.op.kernel(network.site(node)) else ["native"]
    if node.impl in forms:
        return [node.impl]
    if node.impl != "auto" and "impl" in node.pinned:
        return []
    return forms[::-1] if node.op.beats_native else forms


def conflicts(network: Network, backend: str | None) -> list[tuple[Node, str]]:
    """The ops that the back end cannot build as asked, each with the reason. None stands for any back end."""
    found = []
    for node in network.nodes:
        wanted = _wanted(network, node)
        if not wanted:
            found.append((node, f"{node.op.op} has no {node.impl} form here; use impl: auto"))
        elif backend == "cuda" and "plugin" not in wanted:
            cause = "impl is native" if node.impl == "native" else f"{node.op.op} has no kernel"
            found.append((node, f"{cause}, which needs TensorRT; the cuda back end runs only plugins"))
        elif backend == "tensorrt-rtx" and "native" not in wanted:
            cause = "impl is plugin" if node.impl == "plugin" else f"{node.op.op} is a plugin"
            found.append((node, f"{cause}, but TensorRT-RTX takes no plugins; use impl: native or another back end"))
    return found


def architecture_conflicts(lowered: Network, oldest: int) -> list[Problem]:
    problems = []
    for node in lowered.nodes:
        needed = max(node.kernel.min_architecture if node.kernel else 0, 80 if node.precision == "bf16" else 0)
        if oldest < needed:
            message = f"{node.op.op} in {node.precision} needs sm_{needed} or later, but the target is sm_{oldest}"
            problems.append(Problem(node.where, message, node.name))
    return problems


def lower(network: Network, backend: str, fusion: bool = True) -> Network:
    """The back end has no `conflicts` with the network."""
    offered = IMPLEMENTATIONS[backend]
    nodes = [replace(node, impl=next(i for i in _wanted(network, node) if i in offered)) for node in network.nodes]
    network = place_casts(replace(network, nodes=nodes), offered[0])
    if fusion:
        network = fuse(network)
    nodes = [
        replace(node, kernel=node.op.kernel(network.site(node))) if node.impl == "plugin" and not node.kernel else node
        for node in network.nodes
    ]
    return replace(network, nodes=nodes)
