"""The rule that makes one plugin of a squeeze-and-excite block in channels last."""

from pipeline.ir import Kernel, Match, Node, Operand, Packed, Pattern, Tensor, concrete, rule, volume
from pipeline.ir.formulas.source import generate_epilogue
from pipeline.passes.epilogues import activation_after
from pipeline.passes.fusing import Fuser, plain_linear, with_exact_numbers


def _reader(graph: Fuser, parts: list[Node], kind: str) -> Node | None:
    """Adds to `parts` the op of this kind that alone reads the last result, with any reshapes before it."""
    path = graph.onward(parts[-1].result, "reshape")
    if (node := graph.only_user([parts[-1].result, *path][-1], kind)) and node.impl == "plugin" and not node.parts:
        parts += [*graph.producers(path), node]
        return node
    return None


def _scales_each_channel(graph: Fuser, mul: Node, x: Tensor) -> bool:
    per_image = (x.shape[0], *[1] * (x.spec.rank - 2), x.shape[-1])
    return x in mul.inputs.values() and graph.alike(mul.other(x).spec, x.spec.shaped(*per_image))


@rule(Pattern(mean="mean x"))
def squeeze_excite(graph: Fuser, match: Match) -> None:
    """Fuses a mean over the pixels, two linear layers with their activations, and the product with the map."""
    mean, x = match["mean"], match.tensors["x"]
    rows, channels = mean.op.rows(mean), x.shape[-1]
    if not (rows and list(rows.axes) == list(range(1, x.spec.rank - 1)) and isinstance(channels, int)) or channels % 8:
        return
    parts, layers, code = [mean], [], []
    for name in ("Hidden", "Gate"):
        if not ((layer := _reader(graph, parts, "linear")) and plain_linear(layer)):
            return
        by_image = graph.domain.same(volume(layer.x.shape[:-1]), x.shape[0])
        if not by_image or layer.precision != mean.precision:
            return
        layers.append(layer)
        activation = activation_after(graph, layer)
        code.append(
            generate_epilogue(list(map(with_exact_numbers, activation)), {layer.result: "value"}, graph.domain, name)
        )
        parts += activation
    if not ((mul := _reader(graph, parts, "mul")) and _scales_each_channel(graph, mul, x)):
        return
    context, (first, second) = graph.context(mean), (f"{parts.index(layer)}." for layer in layers)
    (hidden,) = concrete(layers[0].result.shape[-1:], {})
    operands: dict[str, Operand] = {
        "x": "x",
        "first_weight": f"{first}weight",
        "first_bias": f"{first}bias",
        "second_weight": Packed(context.dtype, lambda arrays: arrays[f"{second}weight"].T),
        "second_bias": f"{second}bias",
    }
    constants = {"T": context.cpp, "kChannels": channels, "kHidden": hidden}
    kernel = Kernel("squeeze_excite", constants, operands=operands, code="\n".join(code))
    graph.fuse(mul, [part if part.op.gemm else with_exact_numbers(part) for part in parts], kernel, parts)
