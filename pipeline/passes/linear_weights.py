"""The fusion rules that rewrite the weights of linear layers, and so need no kernel of their own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.ir import Match, Node, Pattern, Tensor, concrete, rule, weight
from pipeline.ops.attention import PROJECTIONS, Attention
from pipeline.ops.linear import joined_weights
from pipeline.ops.recognition import as_vector
from pipeline.passes.fusing import Fuser, covering, plain_linear

HEAD_MULTIPLE = 16
"""The attention kernels multiply this many channels at a time."""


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


def _with_padded_heads(tensor: Tensor, axis: int, depth: int) -> Tensor:
    """Returns a weight in which each head along `axis` is followed by zeros, up to a multiple of HEAD_MULTIPLE."""
    shape, extra = concrete(tensor.shape, {}), -depth % HEAD_MULTIPLE
    ends = np.arange(depth, shape[axis] + 1, depth).repeat(extra)
    spec = tensor.spec.shaped(*shape[:axis], shape[axis] + len(ends), *shape[axis + 1 :])
    return weight(tensor.name, spec, lambda: np.insert(tensor.read(), ends, 0, axis))


@rule(Pattern(qkv="linear", attention="attention qkv", projection="linear attention"))
def padded_heads(graph: Fuser, match: Match) -> None:
    """Pads odd heads with zeros, through the weights around an attention, so that it can move whole vectors."""
    qkv, attention, projection = match
    op = attention.op
    assert isinstance(op, Attention)
    depth = op.parts(attention.specs)[0].depth
    if op.joined != "qkv" or depth % 8 == 0 or attention.precision == "fp32" or not plain_linear(qkv):
        return
    weights = {slot: _with_padded_heads(tensor, 0, depth) for slot, tensor in qkv.inputs.items() if slot != "x"}
    matrix = _with_padded_heads(projection.inputs["weight"], 1, depth)
    joined, attended = (
        Tensor(graph.fresh(f"{old.name}@padded"), old.spec.shaped(*old.shape[:-1], width))
        for old, width in [(qkv.result, weights["weight"].shape[0]), (attention.result, matrix.shape[1])]
    )
    op = op.model_copy(update={"scale": op.scale or depth**-0.5})
    new = [
        replace(qkv, inputs={"x": qkv.x, **weights}, outputs=(joined,)),
        replace(attention, op=op, inputs={**attention.inputs, "qkv": joined}, outputs=(attended,)),
        replace(projection, inputs={**projection.inputs, "x": attended, "weight": matrix}),
    ]
    graph.replace(match, new)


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
