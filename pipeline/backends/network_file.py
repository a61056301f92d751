"""Writes `network.onnx`, which every back end starts from. A plugin is one node, for the adapter."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from pipeline.base.dims import Dim, names, solve
from pipeline.bundle.bundle import NETWORK_FILE
from pipeline.bundle.plan import Plan, PluginSpec, Step, Weight
from pipeline.compiler.attrs import lay_out
from pipeline.compiler.units import Unit, unit_of
from pipeline.config.schema import MAX_RANK, Range
from pipeline.ir import Network, Node, Packed, Spec
from pipeline.ir.export import Exporter
from pipeline.runtime import adapter
from pipeline.runtime.description import CARRIER_DTYPE, Description, Limit

Profiles = Sequence[Mapping[str, Range]]
MAX_CARRIER = 1 << 24
"""TensorRT fills a carrier on every run, so none grows past this many elements just to check `multiple_of`."""


def describe_layer(
    plugin: PluginSpec, profiles: Profiles = (), extra_dims: Collection[str] = ()
) -> tuple[Description, list[str]]:
    """Returns a plugin's layer description, and the dims that its carrier input must hold.

    Those are the dims that the layer needs, `extra_dims` included, but cannot read from its operands' shapes.
    """
    shapes = [spec.shape for spec in plugin.inputs if spec]
    sizes = [size for spec in [*plugin.inputs, *plugin.outputs] if spec for size in spec.shape]
    hidden = sorted(names(*sizes, *(size for _, size in plugin.patches)).union(extra_dims) - solve(shapes).keys())
    carried = [tuple(map(Dim.named, hidden))] if hidden else []
    dims = solve([*shapes, *carried])
    checked = sorted(checked_dims(profiles, dims))
    limits = [
        [
            Limit(name, Dim.named(name), profile[name].min, profile[name].max, profile[name].multiple_of)
            for name in checked
        ]
        for profile in profiles
    ]
    return Description(plugin, dims, bool(hidden), limits if checked else []), hidden


def checked_dims(profiles: Profiles, dims: Collection[str]) -> set[str]:
    """Returns the dims among `dims` that decide whether a shape breaks a `multiple_of`.

    A plugin is not told which profile is in use. So where the profiles' multiples differ, the dims that tell the
    profiles apart count too.
    """
    spans = {name: [profile[name] for profile in profiles] for name in dims}
    multiples = {name: {span.multiple_of for span in column} for name, column in spans.items()}
    checked = {name for name, found in multiples.items() if found - {1}}
    if any(len(found) > 1 for found in multiples.values()):
        checked |= {name for name, column in spans.items() if len({(span.min, span.max) for span in column}) > 1}
    return checked


class Layers:
    """Describes a network's plugins in order.

    Each layer checks the dims that it sees. The first layer whose carrier has room also takes the other `checked_dims`,
    so that one layer sees them all together, even those that only native layers use.
    """

    def __init__(self, network: Network) -> None:
        self.profiles = network.domain.profiles
        self.unchecked = checked_dims(self.profiles, solve([spec.shape for spec in network.inputs.values()]))

    def describe(self, plugin: PluginSpec) -> tuple[Description, list[str]]:
        description, hidden = describe_layer(plugin, self.profiles, self.unchecked)
        largest = max(math.prod(profile[name].max for name in hidden) for profile in self.profiles)
        if len(hidden) > MAX_RANK or largest > MAX_CARRIER:
            return describe_layer(plugin, self.profiles)
        self.unchecked = set()
        return description, hidden


def _operands(exporter: Exporter, node: Node) -> Iterator[tuple[str, Spec] | None]:
    assert node.kernel
    for name, operand in node.kernel.operands.items():
        if isinstance(operand, Packed):
            arrays = {slot: tensor.stored() for slot, tensor in node.inputs.items() if tensor.constant}
            stored = exporter.store(f"{node.name}/{name}", operand.make(arrays), operand.dtype)
            yield stored, exporter.stored[stored][0]
        elif tensor := node.inputs.get(operand or ""):
            yield exporter.name_of(tensor), tensor.spec
        else:
            yield None


def write_network(network: Network, libraries: Mapping[Unit, Path], folder: Path) -> Plan:
    """Writes the network and its weights, and returns the launches of its plugins."""
    exporter, steps, layers = Exporter(network, folder), list[Step](), Layers(network)

    def plugin_node(node: Node) -> Sequence[ir.Value]:
        assert node.kernel
        operands, layout, unit = list(_operands(exporter, node)), lay_out(node.kernel), unit_of(node.kernel)
        specs = [operand[1] if operand else None for operand in operands]
        results = [tensor.spec for tensor in node.outputs]
        plugin = PluginSpec(
            node.name,
            libraries[unit].name,
            unit.needs,
            layout.content,
            layout.patches,
            specs,
            results,
            node.kernel.alias_indices,
        )
        inputs = [operand[0] for operand in operands if operand]
        steps.append(
            Step(plugin, [*inputs, *node.result_names], bool(node.kernel.aliases and node.op.reshapes) or None)
        )

        g, values = exporter.g, [exporter.values[name] for name in inputs]
        description, hidden = layers.describe(plugin)
        if hidden:
            zero = ir.tensor(np.zeros(1, CARRIER_DTYPE))
            values.append(g.ConstantOfShape(g.sizes(map(Dim.named, hidden)), value=zero))
        exporter.graph.opset_imports[adapter.NAMESPACE] = 1
        attrs = {
            "plugin_namespace": adapter.NAMESPACE,
            "plugin_version": description.version,
            adapter.FIELD: description.dump(),
        }
        return g.node(adapter.NAME, values, attrs, len(results), adapter.NAMESPACE)

    exporter.write(folder / NETWORK_FILE, plugin_node)
    return Plan(steps, [Weight(name, spec, offset) for name, (spec, offset) in exporter.stored.items()])
