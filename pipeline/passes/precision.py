"""Gives each tensor the type and format that its op asks for, and places the conversions between them."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from pipeline.base.dtypes import widened
from pipeline.config.schema import EIGHT_BIT, FLOAT_PRECISIONS
from pipeline.ir import Namer, Network, Node, ShapeError, Spec, Tensor, evaluate
from pipeline.ops.pointwise import Cast
from pipeline.ops.transpose import Reformat


def float32_reference(network: Network) -> Network:
    inputs, outputs = (
        {name: spec.typed(widened(spec.dtype)) for name, spec in side.items()}
        for side in (network.inputs, network.outputs)
    )
    nodes = [replace(node, precision="fp32", impl="native") for node in network.nodes]
    return replace(network, inputs=inputs, outputs=outputs, nodes=nodes, tf32=False)


def raisable(node: Node) -> bool:
    """Tells whether the op has a float32 form. One that takes or gives int8 tensors has not."""
    try:
        return node.op.precision_for(node, "fp32", pinned=True) == "fp32"
    except ShapeError:
        return False


def with_precisions(network: Network, precisions: Mapping[str, str]) -> Network:
    return replace(network, nodes=[replace(n, precision=precisions.get(n.name, n.precision)) for n in network.nodes])


def eight_bit_share(network: Network) -> float:
    """Returns the share of the arithmetic that runs in 8 bits, among the ops that could, at the opt shapes."""
    dims = next(network.domain.cases(["opt"])).dims
    flops = [
        (evaluate(node.op.flops(network.context(node)), dims), node) for node in network.nodes if node.op.eight_bit
    ]
    return sum(count for count, node in flops if node.precision in EIGHT_BIT) / (sum(count for count, _ in flops) or 1)


def place_casts(network: Network, impl: str, formats: Collection[str]) -> Network:
    """Places the conversions, in the implementation `impl`, for a back end that supplies these `formats`."""
    nodes: list[Node] = []
    fresh, node_name = Namer(network.tensors), Namer(node.name for node in network.nodes)
    made: dict[Tensor, Tensor] = {}
    """This maps each old tensor to the new one, in the type and format that its op produces."""
    copies: dict[tuple[Tensor, Spec], Tensor] = {}

    def label(tensor: Tensor, spec: Spec) -> str:
        return f"{tensor.original.name}:{spec.dtype}" + ("" if spec.format == "LINEAR" else f":{spec.format}")

    def convert(source: Tensor, wanted: Spec, near: Node, name: str = "") -> Tensor:
        """Returns a copy of `source` in another type or format. Casts happen in LINEAR."""
        if source.spec == wanted:
            return source
        if (key := (source.original, wanted)) not in copies and source.known:
            copies[key] = source.converted(source.name, wanted)
        elif key not in copies:
            linear = replace(source.spec, format="LINEAR")
            if wanted != linear:
                step = linear if wanted.format == "LINEAR" else replace(wanted, format="LINEAR")
                source = convert(source, step, near)
            op = Cast() if source.spec.format == wanted.format else Reformat()
            copies[key] = copy = source.converted(name or fresh(label(source, wanted)), wanted)
            cast = Node(node_name(label(source, wanted)), op, {"x": source}, (copy,), near.at, serves=near.name)
            nodes.append(replace(cast, precision=FLOAT_PRECISIONS.get(wanted.dtype, "fp32"), impl=impl))
        return copies[key]

    def operand(node: Node, slot: str, wanted: Spec) -> Tensor:
        tensor = node.inputs[slot]
        if tensor not in made and not tensor.known:  # an input of the network
            made[tensor] = tensor.converted(tensor.name, network.inputs[tensor.name])
        source = made.get(tensor, tensor)
        if node.op.converts_input and node.impl == "plugin" and slot == "x":
            wanted = wanted.typed(source.spec.dtype)
        return convert(source, wanted, node)

    for node in network.nodes:
        operands, results = node.op.types(network.context(node), formats if node.impl == "plugin" else ["LINEAR"])
        inputs = {slot: operand(node, slot, operands[slot]) for slot in node.inputs}
        for tensor, spec in zip(node.outputs, results, strict=True):
            as_declared = network.outputs.get(tensor.name, spec) == spec
            made[tensor] = tensor.converted(tensor.name if as_declared else fresh(label(tensor, spec)), spec)
        nodes.append(replace(node, inputs=inputs, outputs=tuple(made[tensor] for tensor in node.outputs)))
        for tensor in node.outputs:
            if made[tensor].name != tensor.name:
                convert(made[tensor], network.outputs[tensor.name], node, tensor.name)
    return replace(network, nodes=nodes)
