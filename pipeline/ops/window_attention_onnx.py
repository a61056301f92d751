"""Recognises window attention: softmax(scale * q . k + bias + mask) . v, however an exporter spells it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pipeline.base.dims import Shape, Size, concrete, names, volume
from pipeline.ir import Depends, Domain, Node, Spec, Strides, Tensor, followed, weight
from pipeline.ir.rewriter import PatternMismatch, Rewriter, expect
from pipeline.ops.attention_scores import past_guard
from pipeline.ops.cosine import normalizing_nodes
from pipeline.ops.linear import Linear, joined_weights
from pipeline.ops.recognition import checked, expect_alike, substitute
from pipeline.ops.window_attention import MASKED, WindowAttention
from pipeline.ops.window_partition import WindowPartition

MOVES = ("Reshape", "Transpose", "Slice", "Split", "Gather")
MAX_BIAS = 1000
MAX_WARP_CHANNELS = 448
"""This bounds a window's warps times a head's channels, as kTensorCores in plugin_src/attention/sm80.cuh does."""


@dataclass
class _Traced:
    """A tensor that is `scale` times `source`, moved about, plus terms that do not depend on data."""

    source: Tensor
    path: list[Tensor] = field(default_factory=list)
    scale: float = 1.0
    terms: list[tuple[Tensor, float, Shape]] = field(default_factory=list)
    """Each with its factor, and the shape that it is stretched to."""
    by_head: Tensor | None = None
    """A constant that multiplies `source` too."""
    normalizing: list[Node] = field(default_factory=list)
    """The nodes on the way that give each head unit length."""


def _trace(graph: Rewriter, tensor: Tensor, moves: Sequence[str], adds: bool) -> _Traced:
    found = _Traced(tensor)
    while node := graph.producer(found.source, "Mul", "Div", "Add", *moves):
        x = node.x
        if not node.is_a(*moves):
            x = max(node.inputs.values(), key=lambda operand: operand.depends)
            other = node.other(x)
            if x.shape != found.source.shape or other.depends == Depends.DATA:
                break
            if node.is_a("Add") and adds and not found.by_head:
                found.terms.append((other, found.scale, x.shape))
            elif other.number and (node.is_a("Mul") or (node.is_a("Div") and x is node.x)):
                found.scale *= other.number if node.is_a("Mul") else 1 / other.number
            elif node.is_a("Mul") and adds and other.constant and not found.by_head:
                found.by_head = other
            else:
                break
        found.path.insert(0, found.source)
        found.source = x
    return found


def _trace_heads(graph: Rewriter, tensor: Tensor) -> _Traced:
    """Traces q or k, past a normalisation of its heads if it has one."""
    after = _trace(graph, tensor, MOVES, adds=False)
    if not (nodes := normalizing_nodes(graph, after.source)):
        return after
    before = _trace(graph, nodes[-1].x, MOVES, adds=False)
    if before.scale != 1:
        return after
    return _Traced(before.source, [*before.path, after.source, *after.path], after.scale, normalizing=nodes)


def _is_cosine(scores: _Traced, q: _Traced, k: _Traced, shape: Shape, depth: Size) -> bool:
    """Tells whether this is cosine attention that the tensor-core kernel in plugin_src/attention/sm80.cuh takes."""
    _, heads, tokens, _ = shape
    assert isinstance(tokens, int)
    if not (q.normalizing and k.normalizing and isinstance(depth, int) and depth % 16 == 0):
        return False
    by_head = not scores.by_head or scores.by_head.shape in ((heads, 1, 1), (1, heads, 1, 1))
    whole_heads = all(part.normalizing[-1].x.shape[-1] == depth for part in (q, k))
    return by_head and whole_heads and math.ceil(tokens / 16) * depth <= MAX_WARP_CHANNELS


def _added(scores: _Traced, shape: Shape, dims: Mapping[str, int]) -> np.ndarray:
    """Returns the sum of the terms as `[period, heads, tokens, tokens]`. It repeats along the windows."""
    total = np.zeros((1, *concrete(shape[1:], dims)), np.float32)
    for term, factor, stretched in scores.terms:
        values, whole = term.read(dims) * np.float32(factor), concrete(stretched, dims)
        expect(whole[-3:] == total.shape[1:], "a term is added to the scores in another shape")
        while values.ndim > 3 and len(values) == 1:
            values = values[0]
        values = np.broadcast_to(values, whole[-max(values.ndim, 3) :]).reshape(-1, *total.shape[1:])
        period = math.lcm(len(total), len(values))
        total = np.tile(total, (period // len(total), 1, 1, 1)) + np.tile(values, (period // len(values), 1, 1, 1))
    return total


def _shift_mask(op: WindowAttention, dims: Mapping[str, int]) -> np.ndarray:
    """Returns Swin's mask, as `[windows, 1, tokens, tokens]`."""
    size, (height, width) = op.window_size, concrete(op.padded, dims)
    if not op.shift_size:
        return np.zeros((1, 1, 1, 1), np.float32)
    regions = 2 * (np.arange(height)[:, None] < height - op.shift_size) + (np.arange(width) < width - op.shift_size)
    regions = regions.reshape(-1, size, width // size, size).swapaxes(1, 2).reshape(-1, 1, size * size)
    return np.where(regions[..., None] == regions[:, :, None], 0, MASKED).astype(np.float32)


def _table(op: WindowAttention, scores: _Traced, shape: Shape, domain: Domain) -> np.ndarray:
    """Returns the relative position bias table that, with the op's own mask, makes up the terms."""
    rows, side = op.table_rows(), 2 * op.window_size - 1
    varying = any(not term.constant for term, _, _ in scores.terms)
    table = None
    for dims in domain.small_points(set(domain.profiles[0]) if varying else names(*op.padded)):
        added, mask = _added(scores, shape, dims), _shift_mask(op, dims)
        expect((np.abs(added) < MAX_BIAS).all(), f"its mask is not Swin's, which adds {MASKED:g}")
        if table is None:
            table = np.zeros((side * side, op.heads), np.float32)
            table[rows] = (added[0] - mask[0]).transpose(1, 2, 0)
        bias = table[rows].transpose(2, 0, 1)
        for index in range(math.lcm(len(added), len(mask))):
            masked = mask[index % len(mask)]
            # A file in 16 bits may hold the sum of the bias and the mask, rounded.
            close = np.abs(added[index % len(added)] - masked - bias) <= 1e-6 - 0.005 * masked
            if not close.all():
                kind = f"Swin's mask for a shift of {op.shift_size}" if op.shift_size else "no mask"
                raise PatternMismatch(f"what is added to the scores is not a relative position bias with {kind}")
    assert table is not None
    return table


def _one_linear(graph: Rewriter, layers: Sequence[Node]) -> Tensor:
    """Joins three linear layers that read one tensor."""
    x, weights = layers[0].x, joined_weights(layers)
    result = Tensor(graph.fresh(layers[0].name), x.spec.shaped(*x.shape[:-1], weights["weight"].shape[0]))
    substitute(graph, layers, Linear(), {"x": x, **weights}, result)
    return result


def _partition_before(graph: Rewriter, layer: Node | None) -> WindowPartition | None:
    node = layer and graph.producer(graph.back(layer.x, "Reshape")[0])
    return node.op if node and isinstance(node.op, WindowPartition) else None


def recognize(graph: Rewriter, softmax: Node) -> None:
    shape, domain = softmax.x.shape, graph.domain
    scores = _trace(graph, softmax.x, ["Reshape"], adds=True)
    product = graph.producer(scores.source, "MatMul")
    if not product or len(shape) != 4 or not isinstance(shape[1], int) or not isinstance(shape[2], int):
        return
    windows, heads, tokens = shape[0], shape[1], shape[2]
    q, k = (_trace_heads(graph, operand) for operand in product.inputs.values())
    partition, size = _partition_before(graph, graph.producer(q.source, "linear")), math.isqrt(tokens)
    if size * size != tokens or shape[3] != tokens or size > 32 or not (partition or scores.terms):
        return
    cosine = bool(partition) and _is_cosine(scores, q, k, shape, product.x.shape[-1])
    if not cosine and (q.normalizing or k.normalizing or scores.by_head or graph.producer(q.source, "Div")):
        return  # the attention op takes these
    expect(softmax.attr("axis", -1) in (-1, 3), "the softmax is not over the keys")
    weights, guard = past_guard(graph, softmax.result)
    mixing = next((node for node in graph.users(weights, "MatMul") if node.x is weights), None)
    if not mixing:
        raise PatternMismatch("the softmax's result does not go straight into a product with the values")
    v, depth = _trace(graph, mixing.y, MOVES, adds=False), product.x.shape[-1]
    split, scale = (windows, heads, tokens, depth), scores.scale * q.scale * k.scale
    expect(isinstance(depth, int) and v.scale == 1 and 0 < scale < math.inf, "its scales are not those of attention")
    shapes = [(product.x, split), (product.y, (windows, heads, depth, tokens)), (mixing.y, split)]
    expect(all(domain.same_shape(tensor.shape, wanted) for tensor, wanted in shapes), "q, k and v differ in shape")

    together = q.source is k.source is v.source
    for index, (part, perm) in enumerate(((q, (0, 3, 1, 4)), (k, (0, 3, 4, 1)), (v, (0, 3, 1, 4)))):
        stored = (windows, tokens, 3 if together else 1, heads, depth)
        wanted = Strides.of(stored).sliced(2, index if together else 0, 1, 1, domain).transposed(*perm)
        fits = domain.same(volume(part.source.shape), volume(stored))
        message = f"{'qkv'[index]} is not cut from the tokens' channels, head by head"
        expect(fits and followed(graph, part.source, part.path).reads_like(wanted, domain), message)
    after, merged = graph.onward(mixing.result, "Reshape", "Transpose"), Strides.of(split).transposed(0, 2, 1, 3)
    ends = (n for n in range(len(after) + 1) if followed(graph, mixing.result, after[:n]).reads_like(merged, domain))
    if (end := next(ends, None)) is None:
        raise PatternMismatch("the heads are not put side by side again, or their result is used elsewhere first")
    result = [mixing.result, *after][end]
    old = [softmax, product, mixing, *guard, *graph.producers([*scores.path, *q.path, *k.path, *v.path, *after[:end]])]
    old += [*q.normalizing, *k.normalizing]
    layers = [] if together else [layer for part in (q, k, v) if (layer := graph.producer(part.source, "linear"))]
    if not together:
        inputs = {graph.back(layer.x, "Reshape")[0] for layer in layers}
        widths = {layer.result.shape[-1] for layer in layers}
        alike = len({*layers}) == 3 and len(inputs) == 1 and widths == {heads * depth}
        expect(alike, "q, k and v come neither from one tensor nor from three linear layers on one input")
    graph.expect_private([*old, *layers], result)
    expect_alike([*old, *layers])

    geometry = {"input_resolution": size}
    if partition:
        expect(partition.window_size == size, "its windows are not those of the partition before it")
        expect(partition.shift_size in range(size), f"the shift {partition.shift_size} is not within a window")
        geometry = {key: getattr(partition, key) for key in ("input_resolution", "shift_size", "pad")}
    scales = tuple((scale * scores.by_head.read().ravel()).tolist()) if scores.by_head else scale
    op = checked(WindowAttention, window_size=size, heads=heads, scale=scales, cosine=cosine, **geometry)
    table = _table(op, scores, shape, domain)
    if not (partition or table.any()):  # plain attention, over a number of tokens that happens to be a square
        return
    operands = {
        "x": q.source if together else _one_linear(graph, layers),
        op.weights[0]: weight(softmax.name, Spec("float32", table.shape), lambda: table) if scores.terms else None,
    }
    substitute(graph, old, op, operands, result, (windows, tokens, 3 * heads * depth))
