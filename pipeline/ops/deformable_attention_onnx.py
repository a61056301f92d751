"""Recognises multi-scale deformable attention: a GridSample for each level, and a weighted sum of the samples."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from pipeline.ir import (
    Domain,
    Match,
    Node,
    PatternMismatch,
    Rewriter,
    Shape,
    Strides,
    Tensor,
    Unsupported,
    expect,
    literal,
    supported,
    volume,
)
from pipeline.ops.deformable_attention import MAX_LEVELS, DeformableAttention
from pipeline.ops.onnx.base import listed_axes
from pipeline.ops.recognition import checked
from pipeline.ops.views import Replacement, common_source, views


def _samplers(graph: Rewriter, samples: Tensor) -> list[Node]:
    """Returns the GridSamples whose results, `[N, D, queries, points]`, are joined along the points to make these."""
    joined = graph.back(samples, "Reshape")[0]
    concat = graph.producer(joined, "Concat")
    parts = concat.inputs.values() if concat else [joined]
    found = [node for part in parts if (node := graph.producer(graph.back(part, "Reshape")[0], "GridSample"))]
    if len(found) < len(parts) or not all(
        graph.domain.same_shape(n.result.shape[:-1], samples.shape[:-1]) for n in found
    ):
        return []
    rows = volume(joined.shape[: concat.attr("axis")]) if concat else None
    return found if rows is None or graph.domain.same(rows, volume(samples.shape[:-1])) else []


def _cut_from(graph: Rewriter, parts: Sequence[Tensor], stored: Shape, axis: int, perm: Sequence[int]) -> Tensor | None:
    """Returns the tensor, of shape `stored`, whose consecutive slices along an axis are the parts once transposed."""
    lengths = [volume(part.shape) // volume((*stored[:axis], *stored[axis + 1 :])) for part in parts]
    wanted = [
        Strides.of(stored).sliced(axis, first, length, 1, graph.domain).transposed(*perm)
        for first, length in zip(accumulate(lengths, initial=0), lengths, strict=False)
    ]
    found = common_source(graph, [views(graph, part, part.shape) for part in parts], stored, wanted)
    return found[0].source if found else None


def _locations(new: Replacement, grid: Tensor) -> Tensor:
    """Returns the locations from 0 to 1 for a grid from -1 to 1, which exports compute as `2 * locations - 1`."""
    subtract = new.graph.producer(grid, "Sub")
    double = subtract and subtract.y.number == 1 and new.graph.producer(subtract.x, "Mul")
    for factor in double.inputs.values() if double else ():
        if double and factor.number == 2:
            return double.other(factor)
    return new.Mul(new.Add(grid, literal(1, "float32")), literal(0.5, "float32"))


def recognize(graph: Rewriter, match: Match) -> None:
    total, samples, weights, domain = match["total"], match.tensors["samples"], match.tensors["weights"], graph.domain
    if samples.spec.rank != 4 or not (samplers := _samplers(graph, samples)):
        return
    maps, depth, queries, count = samples.shape
    by_point = domain.same_shape(weights.shape, (maps, 1, queries, count)) and listed_axes(total, 1, 4) == [3]
    if not (by_point and isinstance(depth, int) and isinstance(count, int)):
        return
    for node in samplers:
        usual = node.attr("mode", "linear") == "linear" and node.attr("padding_mode", "zeros") == "zeros"
        expect(usual and not node.attr("align_corners"), "a GridSample has other attributes than the defaults")

    levels, points = [node.x.shape[2:] for node in samplers], [node.result.shape[3] for node in samplers]
    sources = [view.source.shape for view in views(graph, samplers[0].x, samplers[0].x.shape)]
    for heads in dict.fromkeys(
        [*(shape[-1] // depth for shape in sources), *(size for shape in sources for size in shape)]
    ):
        if not (isinstance(heads, int) and heads and domain.same(maps % heads, 0)):
            continue
        batch = maps // heads
        value_shape, shape = (batch, sum(map(volume, levels)), heads, depth), (batch, queries, heads, count)
        value = _cut_from(graph, [node.x for node in samplers], value_shape, 1, (0, 2, 3, 1))
        grid = value and _cut_from(graph, [node.y for node in samplers], (*shape, 2), 3, (0, 2, 1, 3, 4))
        if value and grid:
            break
    else:
        raise PatternMismatch("its maps or its grids are not cut from one tensor, level by level")

    new, even = Replacement(graph, total), len({*points}) == 1
    weights = _cut_from(graph, [weights], shape, 3, (0, 2, 1, 3)) or new.permute(
        weights, (batch, heads, queries, count), (0, 2, 1, 3)
    )
    by_level = (*shape[:3], len(levels), points[0]) if even else shape
    operands = {
        "value": new.reshape(value, value_shape),
        "locations": new.reshape(_locations(new, grid), (*by_level, 2)),
        "weights": new.reshape(weights, by_level),
    }
    op = checked(DeformableAttention, levels=levels, points=None if even else points)
    new.commit(op, operands, total.result, (batch, heads, depth, queries), (0, 3, 1, 2))


def mmdeploy_node(like: Node, operands: Sequence[Tensor | None], domain: Domain) -> Node:
    """Reads MMDeploy's op, whose inputs are the value, the levels' shapes and starts, the locations and the weights."""
    given = [tensor for tensor in operands if tensor]
    supported(len(given) == len(operands) == 5, f"{like.onnx_type} takes 5 inputs, but the node has {len(given)}")
    value, shapes, starts, locations, weights = given
    if shapes.values is None or shapes.spec.floating or shapes.shape[1:] != (2,):
        raise Unsupported("the levels' shapes must be integers [levels, 2] that follow from the dims, not from data")
    levels = shapes.values.tolist()
    supported(0 < len(levels) <= MAX_LEVELS, f"it has {len(levels)} levels, but 1 to {MAX_LEVELS} are supported")
    if starts.values is not None:
        in_order = list(accumulate(map(volume, levels[:-1]), initial=0))
        supported(domain.same_shape(starts.values.ravel().tolist(), in_order), "its levels do not follow one another")
    op = DeformableAttention(levels=levels)
    return replace(like, op=op, inputs=dict(zip(op.inputs, (value, locations, weights), strict=True)))
