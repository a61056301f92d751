"""`explain`: shows how each op will run, and why. It compiles nothing."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.backends.backend import Backend
from pipeline.backends.selection import BACKENDS, refusals, with_possible_impls
from pipeline.base.errors import MachineError
from pipeline.base.logging import note
from pipeline.config.schema import EIGHT_BIT
from pipeline.ir.network import Network, Node
from pipeline.passes.lowering import Capabilities, lower, with_runnable_precisions
from pipeline.report.tables import Table
from pipeline.runtime.gpu import find_gpu
from pipeline.stages.compile import lowered_for, runnable, target_for
from pipeline.stages.contest import contenders
from pipeline.stages.validate import Validated, validate


def _why_precision(node: Node, asked: str) -> str:
    if node.remark and not ("precision" in node.pinned and node.precision not in EIGHT_BIT):
        return node.remark
    if "precision" in node.pinned:
        return "precision set for this op"
    return "" if node.precision == asked else f"it has no {asked} form"


def _why_impl(network: Network, node: Node, impl: str, backend: Backend) -> str:
    if not network.has_kernel(node):
        return f"it has no {node.precision + ' ' if node.op.eight_bit else ''}kernel"
    if not node.op.has_native:
        return "it has only a kernel"
    if len(backend.capabilities.implementations) == 1:
        return f"{backend.name} runs only {'plugins' if impl == 'plugin' else 'native layers'}"
    if limit := backend.cannot_be_native(network, node) if impl == "plugin" else backend.cannot_plug_in(network, node):
        return limit.partition(";")[0]
    if node.impl != "auto":
        return "impl set for this op" if "impl" in node.pinned else f"the model's impl is {node.impl}"
    if impl == "native":
        return "auto leaves it to TensorRT"
    if node.op.beats_native:
        return "auto prefers the kernel"
    return "in 8 bits the kernel needs no calibration" if node.precision in EIGHT_BIT else "auto keeps fused ops whole"


def _ops(
    source: Network, lowered: Network, asked: str, backend: Backend, refused: Mapping[str, str]
) -> Iterator[list[str]]:
    hosts = {name: node for node in lowered.nodes for name in node.covers}
    for node in source.nodes:
        impl, results = "none" if node.name in refused else hosts[node.name].impl, [t.spec for t in node.outputs]
        reasons = [
            f"made from {len(node.sources)} nodes" if len(node.sources) > 1 else "",
            _why_precision(node, asked) if node.floating else "",
            refused.get(node.name) or _why_impl(source, node, impl, backend),
        ]
        precision = node.shown_precision
        yield [node.name, node.op.op, ", ".join(map(str, results)), precision, impl, "; ".join(filter(None, reasons))]


def _backend(validated: Validated) -> Backend:
    """Returns the config's back end, which need not be installed. If `auto` finds none, returns the nearest fit."""
    if named := BACKENDS.get(validated.config.settings.backend):
        return named
    try:
        first, *others = contenders(validated)
    except MachineError:
        gpu = find_gpu()
        return min(BACKENDS.values(), key=lambda b: (bool(b.cannot_build(gpu)), len(refusals(validated.network, b))))
    for other in others:
        note("explain", f"a build also tries {other.name}, and keeps the faster; --set backend={other.name} shows it")
    return first


def _lowered_around(validated: Validated, backend: Backend, refused: Collection[str]) -> Network:
    """Lowers the network as the back end would if it could also run the refused ops, in whatever form they have."""
    network, offered = with_possible_impls(validated.network, backend), backend.capabilities.implementations
    nodes = [
        replace(node, impl=offered[0]) if len(offered) == 1 and node.name not in refused else node
        for node in with_runnable_precisions(network, backend.capabilities).nodes
    ]
    settings = validated.config.settings
    able = Capabilities(tuple(dict.fromkeys([*offered, *Capabilities().implementations])))
    return lower(replace(network, nodes=nodes), able, target_for(settings), settings.builder.fuse)


def explain(config: str | Path, overrides: Mapping[str, Any] | None = None) -> list[Table]:
    """Returns a table of the ops, then those of the fusions, the near matches and the refused ops if there are any."""
    validated = validate(config, overrides, any_backend=True)
    backend = _backend(validated)
    source = runnable(validated, backend)
    refused = {node.name: reason for node, reason in refusals(validated.network, backend)}
    validated = replace(validated, network=source)
    lowered = _lowered_around(validated, backend, refused) if refused else lowered_for(validated, backend)
    kinds = {node.name: node.op.op for node in source.nodes}
    ops = list(_ops(source, lowered, validated.config.settings.precision, backend, refused))
    place = {name: index for index, name in enumerate(kinds)}
    fused = [
        [node.name, node.kind, " + ".join(kinds[name] for name in sorted(node.covers, key=place.__getitem__))]
        for node in lowered.nodes
        if len(node.covers) > 1
    ]
    missed = lowered.near_matches
    tables = [
        Table(f"Ops on {backend.name}", ["op", "type", "shape", "precision", "impl", "why"], ops, 6),
        Table("Fused", ["op", "kernel", "of"], fused, 3),
        Table("Near matches", ["at", "pattern", "why not"], [[m.at, m.pattern, m.reason] for m in missed], 3),
        Table(f"Ops that {backend.name} cannot build", ["op", "why not"], list(map(list, refused.items())), 2),
    ]
    return [table for table in tables if table.rows]
