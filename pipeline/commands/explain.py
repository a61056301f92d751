"""`explain`: how each op will run, and why. It compiles nothing."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline.config.schema import EIGHT_BIT
from pipeline.graph.lowering import IMPLEMENTATIONS, lower
from pipeline.graph.near_fusions import near_fusions
from pipeline.graph.network import Network, Node
from pipeline.report.tables import Table
from pipeline.stages.compile import choose_backend, lowered_for, target_for
from pipeline.stages.validate import validate


def _why_precision(node: Node, asked: str) -> str:
    if node.remark and not ("precision" in node.pinned and node.precision not in EIGHT_BIT):
        return node.remark
    if "precision" in node.pinned:
        return "precision set for this op"
    return "" if node.precision == asked else f"it has no {asked} form"


def _why_impl(network: Network, node: Node, impl: str, backend: str) -> str:
    if not node.op.kernel(network.site(node)):
        return f"it has no {node.precision + ' ' if node.op.eight_bit else ''}kernel"
    if not node.op.has_native:
        return "it has only a kernel"
    if len(IMPLEMENTATIONS[backend]) == 1:
        return f"{backend} runs only {'plugins' if impl == 'plugin' else 'native layers'}"
    if node.impl != "auto":
        return "impl set for this op" if "impl" in node.pinned else f"the model's impl is {node.impl}"
    if impl == "native":
        return "auto leaves it to TensorRT"
    return "auto prefers the kernel" if node.op.beats_native else "in 8 bits the kernel needs no calibration"


def _ops(source: Network, lowered: Network, asked: str, backend: str) -> Iterator[list[str]]:
    hosts = {name: node for node in lowered.nodes for name in node.covers}
    for node in source.nodes:
        impl, results = hosts[node.name].impl, [source.tensors[name] for name in node.outputs]
        floating = any(spec.floating for spec in (*results, *source.site(node).operands.values()))
        reasons = [
            f"made from {len(node.sources)} nodes" * (len(node.sources) > 1),
            _why_precision(node, asked) * floating,
            _why_impl(source, node, impl, backend),
        ]
        precision = node.precision if floating or node.op.eight_bit else results[0].dtype
        yield [node.name, node.op.op, ", ".join(map(str, results)), precision, impl, "; ".join(filter(None, reasons))]


def explain(config: str | Path, overrides: Mapping[str, Any] | None = None) -> list[Table]:
    """The ops, then the fusions and the near matches if there are any."""
    validated = validate(config, overrides)
    source, settings = validated.network, validated.config.settings
    # One that is named need not be installed here.
    backend = choose_backend(validated) if settings.backend == "auto" else settings.backend
    lowered, kinds = lowered_for(validated, backend), {node.name: node.op.op for node in source.nodes}
    ops = list(_ops(source, lowered, settings.precision, backend))
    place = {name: index for index, name in enumerate(kinds)}
    fused = [
        [node.name, node.kind, " + ".join(kinds[name] for name in sorted(node.covers, key=place.__getitem__))]
        for node in lowered.nodes
        if len(node.covers) > 1
    ]
    missed = [*(source.origin.near_misses if source.origin else ())]
    if settings.builder.fuse and "plugin" in IMPLEMENTATIONS[backend]:
        missed += near_fusions(lower(source, backend, fusion=False), target_for(settings).hopper)
    tables = [
        Table(f"Ops on {backend}", ["op", "type", "shape", "precision", "impl", "why"], ops, 6),
        Table("Fused", ["op", "kernel", "of"], fused, 3),
        Table("Near matches", ["at", "pattern", "why not"], [[m.at, m.pattern, m.reason] for m in missed], 3),
    ]
    return [table for table in tables if table.rows]
