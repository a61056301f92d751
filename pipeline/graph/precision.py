"""Gives each tensor the type that its op's precision asks for, and places the casts between them."""

from dataclasses import replace

from pipeline.config.schema import PRECISION_DTYPES
from pipeline.dtypes import widened
from pipeline.graph.network import WEIGHT, Network, Node
from pipeline.ops.pointwise import Cast

_PRECISIONS = {dtype: precision for precision, dtype in reversed(PRECISION_DTYPES.items())}


def original(tensor: str) -> str:
    """The config's name for a tensor that may be a converted copy of it."""
    return tensor.partition(":")[0]


def float32_reference(network: Network) -> Network:
    inputs, outputs = (
        {name: s.typed(widened(s.dtype)) for name, s in side.items()} for side in (network.inputs, network.outputs)
    )
    nodes = [replace(node, precision="fp32") for node in network.nodes]
    return replace(network, inputs=inputs, outputs=outputs, nodes=nodes, tf32=False)


def place_casts(network: Network, cast_impl: str) -> Network:
    """Every node's `impl` is settled by now. `cast_impl` is that of the casts."""
    tensors = {**network.tensors, **network.inputs}
    nodes: list[Node] = []
    made: dict[str, str] = {}

    def cast(source: str, name: str, dtype: str, near: Node) -> str:
        tensors[name] = tensors[source].typed(dtype)
        label = f"{original(source)}:{dtype}"
        nodes.append(Node(label, Cast(), {"x": source}, (name,), _PRECISIONS[dtype], cast_impl, near.where))
        return name

    def operand(node: Node, slot: str, dtype: str) -> str:
        name = node.inputs[slot]
        source = made.get(name, name)
        spec = tensors[source]
        converts = node.op.converts_input and node.impl == "plugin" and slot == "x"
        if name.startswith(WEIGHT) or not spec.floating or spec.dtype == dtype or converts:
            return source
        copy = f"{name}:{dtype}"
        return copy if copy in tensors else cast(source, copy, dtype, node)

    for node in network.nodes:
        dtype = PRECISION_DTYPES[node.precision]
        inputs = {slot: operand(node, slot, dtype) for slot in node.inputs}
        for name in node.outputs:
            spec = tensors[name].typed(dtype) if tensors[name].floating else tensors[name]
            made[name] = name if network.outputs.get(name, spec) == spec else f"{name}:{dtype}"
            tensors[made[name]] = spec
        nodes.append(replace(node, inputs=inputs, outputs=tuple(made[name] for name in node.outputs)))
        for name in node.outputs:
            if made[name] != name:
                cast(made[name], name, network.outputs[name].dtype, node)
    return replace(network, nodes=nodes, tensors=tensors)
