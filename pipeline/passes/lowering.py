"""Settles how each op runs on a back end: its implementation, its types, its fusions and its kernel."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from pipeline.base.errors import Problem
from pipeline.base.specs import FORMATS, Spec
from pipeline.base.targets import DEFAULT_TARGET, FIRST_WITH, Target
from pipeline.config.schema import EIGHT_BIT
from pipeline.ir import Network, Node
from pipeline.passes.calibrated import with_quantized_maps, worth_calibrating
from pipeline.passes.fusing import Fuser
from pipeline.passes.fusions import attention_on_map, fuse
from pipeline.passes.half_blocks import HALF_BLOCKS
from pipeline.passes.precision import place_casts
from pipeline.passes.regions import generate_kernels

BLOCK_RULES = (*HALF_BLOCKS, attention_on_map)
"""`impl: auto` makes plugins of all the ops that one of these rules would fuse."""


@dataclass(frozen=True)
class Capabilities:
    """What lowering must know of a back end. The defaults are those of one that can build anything."""

    implementations: tuple[str, ...] = ("native", "plugin")
    """Casts take the first of them."""
    impl_advice: str = ""
    """This ends the message for an op that has none of the implementations."""
    formats: tuple[str, ...] = tuple(FORMATS)
    format_advice: str = ""
    """This is the message for an op that needs other formats, with a field for the `op` and one for its `formats`."""


def _eight_bit_plugins(network: Network, backend: Capabilities) -> list[Node]:
    """Returns the ops that are asked to have 8 bits, and that must be plugins."""
    always = "native" not in backend.implementations
    return [node for node in network.nodes if node.precision in EIGHT_BIT and (always or node.impl == "plugin")]


def with_runnable_precisions(network: Network, backend: Capabilities, target: Target | None = None) -> Network:
    """Makes an op fp16 if it must be a plugin and has no 8-bit kernel, unless its own key asks for 8 bits.

    A convolution has such a kernel only with calibrated ranges. Give the `target` if they can be had. Each convolution
    that will use them then gets a stand-in threshold, so that `needs` lists it.
    """
    plugins = set(_eight_bit_plugins(network, backend))
    calibrated = worth_calibrating(network, plugins, target) if target else set()

    def settled(node: Node) -> Node:
        if node in calibrated:
            return replace(node, thresholds=node.thresholds or {"x": 1.0})
        if node not in plugins or node.thresholds or (node.asked[0] and node.asked[0].precision):
            return node
        half = replace(node, precision="fp16", remark=f"it has no {node.precision} kernel here")
        return half if not network.has_kernel(node) and network.has_kernel(half) else node

    return replace(network, nodes=list(map(settled, network.nodes)))


def _wanted(network: Network, node: Node) -> list[str]:
    """Returns the implementations that would satisfy the config, the best first.

    A model-wide `impl` is a default: it does not bind an op that has only the other form.
    """
    offered = {"native": node.op.has_native, "plugin": network.has_kernel(node)}
    forms = [form for form, exists in offered.items() if exists]
    if node.impl in forms:
        return [node.impl]
    if node.impl != "auto" and "impl" in node.pinned:
        return []
    # In 8 bits a plugin needs no calibration, and is the more accurate.
    return forms[::-1] if node.op.beats_native or node.precision in EIGHT_BIT else forms


def _typed(network: Network, node: Node, formats: Collection[str], weights_only: bool = False) -> list[Spec]:
    context = network.context(node)
    operands, results = node.op.types(context, formats)
    return [operands[slot] for slot in context.constants] if weights_only else [*operands.values(), *results]


def conflicts(network: Network, backend: Capabilities) -> list[tuple[Node, str]]:
    """Returns the ops that the back end cannot build as asked, each with the reason."""
    found = []
    for node in with_runnable_precisions(network, backend).nodes:
        wanted = _wanted(network, node)
        if not wanted:
            found.append((node, f"{node.op.op} has no {node.impl} form here; use impl: auto"))
        elif any(spec.format != "LINEAR" for spec in _typed(network, node, FORMATS, weights_only=True)):
            found.append((node, f"a weight is LINEAR, and {node.op.op} has no combination that takes it so"))
        elif not set(wanted).intersection(backend.implementations):
            only = f"{node.op.op} has no kernel" if wanted == ["native"] else f"{node.op.op} is a plugin"
            found.append((node, f"{f'impl is {node.impl}' if node.impl in wanted else only}, {backend.impl_advice}"))
        elif others := {spec.format for spec in _typed(network, node, backend.formats)}.difference(backend.formats):
            found.append((node, backend.format_advice.format(op=node.op.op, formats=", ".join(sorted(others)))))
    return found


def architecture_conflicts(lowered: Network, target: Target) -> list[Problem]:
    problems, oldest = [], min(target.architectures)
    for node in lowered.nodes:
        needed = max(node.kernel.min_architecture if node.kernel else 0, FIRST_WITH.get(node.precision, 0))
        if oldest < needed:
            message = f"{node.op.op} in {node.precision} needs sm_{needed} or later, but the target is sm_{oldest}"
            problems.append(Problem(node.where, message, node.name))
    return problems


def needs(network: Network) -> dict[str, tuple[Node, str]]:
    """Returns the operands that must be calibrated, by the key that the calibration file has for each."""
    return {
        f"{node.name}/{slot}/{node.precision}": (node, slot)
        for node in network.nodes
        if (node.impl == "native" or node.thresholds) and (context := network.context(node)).quantized
        for slot in node.op.calibrated(context)
    }


def _with_impls(network: Network, backend: Capabilities, plugins: Collection[str] = ()) -> Network:
    """Gives each op its best implementation, except for those named in `plugins`, and places the casts."""
    offered = backend.implementations
    nodes = [
        replace(
            node, impl="plugin" if node.name in plugins else next(i for i in _wanted(network, node) if i in offered)
        )
        for node in network.nodes
    ]
    return place_casts(replace(network, nodes=nodes), offered[0], backend.formats)


def _fused_ops(network: Network, backend: Capabilities, target: Target) -> set[str]:
    """Returns the ops that `auto` would leave native, but that belong to a fused block or fuse with another plugin.

    Only plugins fuse, so one native op would break up the whole kernel.
    """
    if len(backend.implementations) == 1:
        return set()
    if not (open_ops := {node.name for node in network.nodes if _wanted(network, node) == ["native", "plugin"]}):
        return set()
    unfused = _with_impls(network, backend, open_ops)
    graph = Fuser(unfused, target)
    for rule in BLOCK_RULES:
        graph.apply(rule)
    blocks = graph.finish()
    in_blocks = {name for node in set(blocks.nodes).difference(unfused.nodes) for name in node.covers}
    undecided = open_ops - in_blocks
    kernels = [node.covers for node in fuse(blocks, target).nodes if not undecided.issuperset(node.covers)]
    return open_ops.intersection(name for covers in kernels for name in covers)


def lower(network: Network, backend: Capabilities, target: Target = DEFAULT_TARGET, fusion: bool = True) -> Network:
    """Returns the network as the back end runs it. The two must have no `conflicts`."""
    network = with_runnable_precisions(network, backend)
    network = with_quantized_maps(network, {node for node in _eight_bit_plugins(network, backend) if node.thresholds})
    network = _with_impls(network, backend, _fused_ops(network, backend, target) if fusion else ())
    if fusion:
        network = fuse(network, target)
    network = generate_kernels(network, fusion)

    def with_kernel(node: Node) -> Node:
        lacks_one = node.impl == "plugin" and not node.kernel
        return replace(node, kernel=node.op.kernel(network.context(node))) if lacks_one else node

    return replace(network, nodes=list(map(with_kernel, network.nodes)))
