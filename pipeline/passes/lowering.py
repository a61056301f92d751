"""Settles how each op runs on a back end: its implementation, its types, its fusions and its kernel."""

from collections.abc import Collection
from dataclasses import replace

from pipeline.config.schema import EIGHT_BIT
from pipeline.errors import Problem
from pipeline.graph.fusions import fuse
from pipeline.graph.network import Network, Node
from pipeline.graph.precision import place_casts
from pipeline.specs import FORMATS, Spec

IMPLEMENTATIONS = {"tensorrt": ("native", "plugin"), "tensorrt-rtx": ("native",), "cuda": ("plugin",)}
CUDA_FORMATS = ("LINEAR", "HWC8")
OLDEST_ARCHITECTURE = {"bf16": 80, "fp8": 89}


def _wanted(network: Network, node: Node) -> list[str]:
    """The implementations that would satisfy the config, the best first.

    A model-wide `impl` is a default: it does not bind an op that has only the other form.
    """
    forms = ["native"] * node.op.has_native + ["plugin"] * bool(node.op.kernel(network.site(node)))
    if node.impl in forms:
        return [node.impl]
    if node.impl != "auto" and "impl" in node.pinned:
        return []
    # In 8 bits a plugin needs no calibration, and is the more accurate.
    return forms[::-1] if node.op.beats_native or node.precision in EIGHT_BIT else forms


def _typed(network: Network, node: Node, formats: Collection[str], weights_only: bool = False) -> list[Spec]:
    site = network.site(node)
    operands, results = node.op.types(site, formats)
    return [operands[slot] for slot in site.constants] if weights_only else [*operands.values(), *results]


def conflicts(network: Network, backend: str | None) -> list[tuple[Node, str]]:
    """The ops that the back end cannot build as asked, each with the reason. None stands for any back end."""
    found = []
    for node in network.nodes:
        wanted = _wanted(network, node)
        if not wanted:
            found.append((node, f"{node.op.op} has no {node.impl} form here; use impl: auto"))
        elif any(spec.format != "LINEAR" for spec in _typed(network, node, FORMATS, weights_only=True)):
            found.append((node, f"a weight is LINEAR, and {node.op.op} has no combination that takes it so"))
        elif backend == "cuda" and "plugin" not in wanted:
            cause = "impl is native" if node.impl == "native" else f"{node.op.op} has no kernel"
            found.append((node, f"{cause}, which needs TensorRT; the cuda back end runs only plugins"))
        elif backend == "cuda" and (
            others := {s.format for s in _typed(network, node, CUDA_FORMATS)} - {*CUDA_FORMATS}
        ):
            message = (
                f"the cuda back end supplies only LINEAR and HWC8, but {node.op.op} needs {', '.join(sorted(others))}"
            )
            found.append((node, f"{message}; use backend: tensorrt, or add a combination to its formats"))
        elif backend == "tensorrt-rtx" and "native" not in wanted:
            cause = "impl is plugin" if node.impl == "plugin" else f"{node.op.op} is a plugin"
            found.append((node, f"{cause}, but TensorRT-RTX takes no plugins; use impl: native or another back end"))
    return found


def architecture_conflicts(lowered: Network, oldest: int) -> list[Problem]:
    problems = []
    for node in lowered.nodes:
        needed = max(node.kernel.min_architecture if node.kernel else 0, OLDEST_ARCHITECTURE.get(node.precision, 0))
        if oldest < needed:
            message = f"{node.op.op} in {node.precision} needs sm_{needed} or later, but the target is sm_{oldest}"
            problems.append(Problem(node.where, message, node.name))
    return problems


def lower(network: Network, backend: str, fusion: bool = True, hopper: bool = True) -> Network:
    """The back end has no `conflicts` with the network."""
    offered = IMPLEMENTATIONS[backend]
    nodes = [replace(node, impl=next(i for i in _wanted(network, node) if i in offered)) for node in network.nodes]
    network = place_casts(replace(network, nodes=nodes), offered[0], CUDA_FORMATS if backend == "cuda" else FORMATS)
    if fusion:
        network = fuse(network, hopper)
    nodes = [
        replace(node, kernel=node.op.kernel(network.site(node))) if node.impl == "plugin" and not node.kernel else node
        for node in network.nodes
    ]
    return replace(network, nodes=nodes)
