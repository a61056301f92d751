"""The fusion rules that rewrite the weights of linear layers, and so need no kernel of their own."""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.ir import Match, Node, Pattern, Tensor, rule, weight
from pipeline.ops.attention import PROJECTIONS, Attention
from pipeline.ops.linear import joined_weights
from pipeline.ops.recognition import as_vector
from pipeline.passes.fusing import Fuser, covering, plain_linear


def _side_by_side(graph: Fuser, layers: Sequence[Node]) -> Node:
    first, weights = layers[0], joined_weights(layers)
    spec = first.result.spec.shaped(*first.x.shape[:-1], weights["weight"].shape[0])
    result = Tensor(graph.fresh(f"{first.result.name}@joined"), spec)
    return replace(covering(*layers), inputs={"x": first.x, **weights}, outputs=(result,))


def _projections(graph: Fuser, attention: Node, slots: str) -> list[Node]:
    """Returns the linear layers that make these operands of an attention, if one layer can do the work of them all."""
    tensors = [attention.inputs[slot] for slot in slots]
    layers = [layer for tensor in tensors if (layer := graph.producer(tensor, "linear"))]
    private = all(graph.only_user(t) and [*attention.inputs.values()].count(t) == 1 for t in tensors)
    plain = all(layer.impl == "plugin" and plain_linear(layer) for layer in layers)
    alike = len({(layer.x, layer.precision) for layer in layers}) == 1
    return layers if len(layers) == len(slots) and private and plain and alike else []


@rule(Pattern(attention="attention"))
def joined_projections(graph: Fuser, match: Match) -> None:
    """Makes one GEMM of those among the projections to q, k and v that have the same input."""
    attention, op = match["attention"], match["attention"].op
    assert isinstance(op, Attention)
    if op.joined != "none":
        return
    depths = {part.slot: part.depth for part in op.parts(attention.specs)}
    for slots in ("qkv", "kv", "qk"):
        if len({depths[slot] for slot in slots}) == 1 and (layers := _projections(graph, attention, slots)):
            layer = _side_by_side(graph, layers)
            operands = {**attention.inputs, slots: layer.result}
            inputs = {slot: operands[slot] for slot in (*PROJECTIONS[slots], *op.weights) if slot in operands}
            joined = replace(attention, op=op.model_copy(update={"joined": slots}), inputs=inputs)
            return graph.replace([*layers, attention], [layer, joined])


@rule(Pattern(linear="linear", mul="mul linear scale", add="add mul residual"))
def layer_scale(graph: Fuser, match: Match) -> None:
    """Folds the scale of a residual branch into its last layer.

    A tiny scale makes the weights subnormal in fp16. What they lose is then far below the rounding of the sum.
    """
    linear, mul, add = match
    scale = as_vector(match.tensors["scale"], linear.result)
    if not (scale and plain_linear(linear)) or match.tensors["residual"].constant:
        return
    matrix, bias = linear.inputs["weight"], linear.inputs.get("bias")
    inputs = {"x": linear.x, "weight": weight(matrix.name, matrix.spec, lambda: matrix.read() * scale.read()[:, None])}
    if bias:
        inputs["bias"] = weight(bias.name, bias.spec, lambda: bias.read() * scale.read())
    graph.replace(match, [replace(covering(linear, mul), inputs=inputs, outputs=mul.outputs), add])
