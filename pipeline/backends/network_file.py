"""Writes `network.onnx`, which every back end starts from. A plugin is one node, for the adapter."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from pipeline.compiler.attrs import lay_out
from pipeline.compiler.units import Unit, unit_of
from pipeline.dims import Dim, names, solve
from pipeline.graph.export import Exporter
from pipeline.graph.network import WEIGHT, Network, Node
from pipeline.ops.base import Packed
from pipeline.runtime import adapter
from pipeline.runtime.bundle import NETWORK_FILE
from pipeline.runtime.description import CARRIER_DTYPE, Description
from pipeline.runtime.plugins import PluginSpec
from pipeline.specs import Spec


@dataclass
class Written:
    steps: list[tuple[PluginSpec, list[str]]] = field(default_factory=list)
    """Each plugin with the names of its inputs, then of its outputs."""
    weights: dict[str, int] = field(default_factory=dict)
    """Offsets in the weights file."""


def describe_layer(plugin: PluginSpec) -> tuple[Description, list[str]]:
    """Also gives the dims that the layer needs but cannot read from its operands."""
    shapes = [spec.shape for spec in plugin.inputs if spec]
    sizes = [size for spec in [*plugin.inputs, *plugin.outputs] if spec for size in spec.shape]
    hidden = sorted(names(*sizes, *(size for _, size in plugin.patches)) - solve(shapes).keys())
    carried = [tuple(map(Dim.named, hidden))] if hidden else []
    return Description(plugin, solve([*shapes, *carried]), bool(hidden)), hidden


def _operands(exporter: Exporter, node: Node) -> Iterator[tuple[str, Spec] | None]:
    assert node.kernel
    site = exporter.network.site(node)
    for index, operand in enumerate(node.kernel.operands or node.slots):
        if isinstance(operand, Packed):
            arrays = {
                slot: exporter.network.read_weight(name)
                for slot, name in node.inputs.items()
                if name.startswith(WEIGHT)
            }
            name = exporter.store(f"{WEIGHT}{node.name}#{index}", operand.make(arrays), operand.dtype)
            yield name, exporter.stored[name][0]
        elif operand and operand in node.inputs:
            yield node.inputs[operand], site.operands[operand]
        else:
            yield None


def write_network(network: Network, libraries: Mapping[Unit, Path], folder: Path) -> Written:
    exporter, written = Exporter(network, folder), Written()

    def plugin_node(node: Node) -> Sequence[ir.Value]:
        assert node.kernel
        operands, layout, unit = list(_operands(exporter, node)), lay_out(node.kernel), unit_of(node.kernel)
        specs = [operand[1] if operand else None for operand in operands]
        results = [network.tensors[name] for name in node.outputs]
        plugin = PluginSpec(
            node.name,
            libraries[unit].name,
            unit.needs,
            layout.content,
            layout.patches,
            specs,
            results,
            list(node.kernel.aliases.items()),
        )
        inputs = [operand[0] for operand in operands if operand]
        written.steps.append((plugin, [*inputs, *node.outputs]))

        g, values = exporter.g, [exporter.value(name) for name in inputs]
        description, hidden = describe_layer(plugin)
        if hidden:
            zero = ir.tensor(np.zeros(1, CARRIER_DTYPE))
            values.append(g.ConstantOfShape(g.sizes(map(Dim.named, hidden)), value=zero))
        exporter.graph.opset_imports[adapter.NAMESPACE] = 1
        attrs = {
            "plugin_namespace": adapter.NAMESPACE,
            "plugin_version": adapter.VERSION,
            adapter.FIELD: description.dump(),
        }
        return g.node(adapter.NAME, values, attrs, len(results), adapter.NAMESPACE)

    exporter.write(folder / NETWORK_FILE, plugin_node)
    written.weights = {name: offset for name, (_, offset) in exporter.stored.items()}
    return written
