"""Gives each tensor the type and format that its op asks for, and places the conversions between them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from pipeline.config.domain import Misfit
from pipeline.config.schema import EIGHT_BIT, FLOAT_PRECISIONS
from pipeline.dims import evaluate
from pipeline.dtypes import DTYPES, widened
from pipeline.graph.network import WEIGHT, Network, Node
from pipeline.ops.pointwise import Cast
from pipeline.ops.transpose import Reformat
from pipeline.specs import FORMATS, Spec

_COPY = re.compile(f":({'|'.join(DTYPES)})(:({'|'.join(FORMATS)}))?$")


def original(tensor: str) -> str:
    """The config's name for a tensor that may be a converted copy of it."""
    return _COPY.sub("", tensor)


def float32_reference(network: Network) -> Network:
    inputs, outputs = (
        {name: spec.typed(widened(spec.dtype)) for name, spec in side.items()}
        for side in (network.inputs, network.outputs)
    )
    nodes = [replace(node, precision="fp32", impl="native") for node in network.nodes]
    return replace(network, inputs=inputs, outputs=outputs, nodes=nodes, tf32=False)


def raisable(network: Network, node: Node) -> bool:
    """Whether the op has a float32 form. One that takes or gives int8 tensors has not."""
    try:
        return node.op.precision_for(network.site(node).operands, "fp32", pinned=True) == "fp32"
    except Misfit:
        return False


def with_precisions(network: Network, precisions: Mapping[str, str]) -> Network:
    return replace(network, nodes=[replace(n, precision=precisions.get(n.name, n.precision)) for n in network.nodes])


def eight_bit_share(network: Network) -> float:
    """Of the arithmetic in the ops that have an 8-bit form, at the opt shapes."""
    dims = next(network.domain.cases(["opt"])).dims
    flops = [(evaluate(node.op.flops(network.site(node)), dims), node) for node in network.nodes if node.op.eight_bit]
    return sum(count for count, node in flops if node.precision in EIGHT_BIT) / (sum(count for count, _ in flops) or 1)


def _copy_name(name: str, spec: Spec) -> str:
    return f"{original(name)}:{spec.dtype}" + ("" if spec.format == "LINEAR" else f":{spec.format}")


def place_casts(network: Network, impl: str, formats: Collection[str]) -> Network:
    """Every node's `impl` is settled by now. `impl` is that of the conversions, and `formats` are the back end's."""
    tensors = {**network.tensors, **network.inputs}
    nodes: list[Node] = []
    made: dict[str, str] = {}
    copies: dict[str, str] = {}

    def convert(source: str, wanted: Spec, near: Node, name: str | None = None) -> str:
        """Casts happen in LINEAR."""
        have, label = tensors[source], _copy_name(source, wanted)
        if have == wanted:
            return source
        if label not in copies:
            linear = replace(have, format="LINEAR")
            before = (
                have if wanted == linear else linear if wanted.format == "LINEAR" else replace(wanted, format="LINEAR")
            )
            source = convert(source, before, near)
            op = Cast() if before.format == wanted.format else Reformat()
            copies[label] = result = name or label
            tensors[result] = wanted
            precision = FLOAT_PRECISIONS.get(wanted.dtype, "fp32")
            nodes.append(Node(label, op, {"x": source}, (result,), precision, impl, near.where, serves=near.name))
        return copies[label]

    def operand(node: Node, slot: str, wanted: Spec) -> str:
        name = node.inputs[slot]
        if name.startswith(WEIGHT):
            name = f"{name.rpartition(':')[0]}:{wanted.dtype}"
            tensors[name] = wanted
            return name
        source = made.get(name, name)
        if node.op.converts_input and node.impl == "plugin" and slot == "x":
            wanted = wanted.typed(tensors[source].dtype)
        return convert(source, wanted, node)

    for node in network.nodes:
        operands, results = node.op.types(network.site(node), formats if node.impl == "plugin" else ["LINEAR"])
        inputs = {slot: operand(node, slot, operands[slot]) for slot in node.inputs}
        for name, spec in zip(node.outputs, results, strict=True):
            made[name] = name if network.outputs.get(name, spec) == spec else _copy_name(name, spec)
            tensors[made[name]] = spec
        nodes.append(replace(node, inputs=inputs, outputs=tuple(made[name] for name in node.outputs)))
        for name in node.outputs:
            if made[name] != name:
                convert(made[name], network.outputs[name], node, name)
    return replace(network, nodes=nodes, tensors=tensors)
