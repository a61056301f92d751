"""Recognises attention, however an exporter spells it, and finds the layout in which the op needs the fewest copies."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.ir import Node, PatternMismatch, Rewriter, Shape, Strides, Tensor, expect, volume
from pipeline.ops.attention import PROJECTIONS, Attention
from pipeline.ops.attention_masks import four_axes, needed_terms, read_terms
from pipeline.ops.attention_scores import Scores, past_guard, trace_scores
from pipeline.ops.cosine import normalizing_nodes
from pipeline.ops.onnx.base import sizes
from pipeline.ops.recognition import checked
from pipeline.ops.views import Replacement, View, common_source, later_form, views


@dataclass(frozen=True)
class _Operand:
    """This is q, k or v as the graph multiplies it, and the ways to read it as `[batch * heads, tokens, depth]`."""

    shape: Shape
    """The shape to which the product stretches it."""
    transposed: bool
    views: Sequence[View]

    @property
    def matrix(self) -> Shape:
        """Its numbers of tokens and of channels."""
        return self.shape[:-3:-1] if self.transposed else self.shape[-2:]


def _operand(graph: Rewriter, tensor: Tensor, shape: Shape, transposed: bool = False, scales: bool = True) -> _Operand:
    found, last = views(graph, tensor, shape, scales), len(shape) - 1
    perm = [*range(last - 1), last, last - 1] if transposed else range(len(shape))
    return _Operand(shape, transposed, [replace(view, strides=view.strides.transposed(*perm)) for view in found])


def _before_normalizing(graph: Rewriter, operand: _Operand) -> tuple[_Operand, float] | None:
    """Returns what PyTorch's `normalize` made the operand from, and the scale that follows it."""
    view, domain = operand.views[0], graph.domain
    if not (nodes := normalizing_nodes(graph, view.source)):
        return None
    x = nodes[-1].x
    by_head = x.shape[-1] == operand.matrix[1]
    whole = domain.same(volume(x.shape), volume(operand.shape))
    if not (by_head and whole and view.strides.reads_like(Strides.of(x.shape), domain)):
        return None
    inner = _Operand((*operand.shape[:-2], *operand.matrix), False, views(graph, x, x.shape))
    return inner, view.scale


@dataclass(frozen=True)
class _Layout:
    """A layout is one way for the op to read q, k and v."""

    shape: Shape
    """The shape of the result as `[batch, heads, queries, depth]`."""
    group: int
    batch_first: bool
    joined: str

    @property
    def perm(self) -> tuple[int, ...]:
        """The order in which the axes of `shape` are stored."""
        return (0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3)

    def stored(self, slot: str, operands: Mapping[str, _Operand]) -> tuple[Shape, list[Strides]]:
        """Returns the shape of the tensor in a slot, and the strides with which each of its parts is read from it."""
        (batch, heads, *_), (tokens, depth) = self.shape, operands[slot[0]].matrix
        groups = [1 if name == "q" else self.group for name in slot]
        channels = sum(heads // group for group in groups) * depth
        shape = (batch, tokens, channels) if self.batch_first else (tokens, batch, channels)
        samples, rows, _ = Strides.of(shape).transposed(*((0, 1, 2) if self.batch_first else (1, 0, 2))).axes
        offsets = itertools.accumulate((heads // group * depth for group in groups[:-1]), initial=0)
        parts = zip(groups, offsets, strict=True)
        return shape, [Strides([samples, [(heads // g, depth), (g, 0)], rows, [(depth, 1)]], at) for g, at in parts]


def _layouts(graph: Rewriter, operands: Mapping[str, _Operand], result: Tensor) -> Iterator[_Layout]:
    """Yields the layouts worth trying. An export may have merged the batch and the heads into one axis."""
    (*outer, queries, depth), q = result.shape, operands["q"]
    widths = [view.source.shape[-1] // (parts * q.matrix[1]) for view in q.views[:1] for parts in (1, 2, 3)]
    repeats = [length for axis in operands["k"].views[0].strides.axes for length, stride in axis if stride == 0]
    for heads in dict.fromkeys([*outer[1:][-1:], *widths, *outer[-1:], 1]):
        if isinstance(heads, int) and heads and graph.domain.same(volume(outer) % heads, 0):
            groups = dict.fromkeys(n for n in [*repeats, 1] if isinstance(n, int) and heads % n == 0)
            for choice in itertools.product(groups, (True, False), PROJECTIONS):
                yield _Layout((volume(outer) // heads, heads, queries, depth), *choice)


def _in_place(graph: Rewriter, layout: _Layout, slot: str, operands: Mapping[str, _Operand]) -> list[View] | None:
    if not all(graph.domain.same_shape(operands[name].matrix, operands[slot[0]].matrix) for name in slot):
        return None
    return common_source(graph, [operands[name].views for name in slot], *layout.stored(slot, operands))


def _by_head(
    graph: Rewriter, layout: _Layout, slot: str, operands: Mapping[str, _Operand]
) -> tuple[View, Shape] | None:
    """Finds q, k or v stored as `[batch, heads, tokens, depth]`, which one transpose turns into the op's operand."""
    group = 1 if slot == "q" else layout.group
    shape = (layout.shape[0], layout.shape[1] // group, *operands[slot[0]].matrix)
    samples, heads, *matrix = Strides.of(shape).axes
    wanted = Strides([samples, [*heads, (group, 0)], *matrix])
    found = len(slot) == 1 and common_source(graph, [operands[slot].views], shape, [wanted])
    return (found[0], shape) if found else None


def _copies(graph: Rewriter, layout: _Layout, operands: Mapping[str, _Operand], result: Tensor) -> float:
    """Returns how many copies the op needs in this layout, which is infinite if that cannot be."""
    count = 0.0
    for slot in PROJECTIONS[layout.joined]:
        if found := _in_place(graph, layout, slot, operands):
            count += found[0].copies
        elif by_head := _by_head(graph, layout, slot, operands):
            count += by_head[0].copies + 1
        elif len(slot) == 1 and (slot == "q" or layout.group == 1):
            count += operands[slot].views[-1].copies + 1
        else:
            return math.inf
    return count if later_form(graph, result, Strides.of(layout.shape).transposed(*layout.perm)) else count + 1


def _projections(
    new: Replacement, layout: _Layout, operands: Mapping[str, _Operand]
) -> tuple[dict[str, Tensor], float]:
    """Returns the tensors for the op's slots, and the factor by which the graph scales the product of q and k."""
    tensors, scale = {}, 1.0
    for slot in PROJECTIONS[layout.joined]:
        if found := _in_place(new.graph, layout, slot, operands):
            tensor, scale = found[0].source, scale * math.prod(view.scale for view in found)
        elif by_head := _by_head(new.graph, layout, slot, operands):
            view, shape = by_head
            tensor, scale = new.permute(view.source, shape, layout.perm), scale * view.scale
        else:
            operand = operands[slot]
            tensor, perm = operand.views[-1].source, layout.perm
            if not new.graph.domain.same(volume(tensor.shape), volume(operand.shape)):
                tensor = new.Expand(tensor, sizes(operand.shape))
            if operand.transposed:
                perm = tuple((0, 1, 3, 2)[axis] for axis in perm)
            tensor = new.permute(tensor, (*layout.shape[:2], *operand.shape[-2:]), perm)
        tensors[slot] = new.reshape(tensor, layout.stored(slot, operands)[0])
    return tensors, scale


def _scale(graph: Rewriter, scores: Scores, shape: Shape, number: float) -> float | tuple[float, ...]:
    """Returns the op's scale: one number if all heads have the same."""
    scales = np.array([number * scores.scale])
    for factor in scores.factors:
        by_head = four_axes(graph, factor, shape) in ((1, shape[1], 1, 1), (1, 1, 1, 1))
        expect(by_head, "its scores are multiplied by more than one number for each head")
        scales = scales * factor.tensor.read().ravel()
    return float(scales[0]) if len({*scales}) == 1 else tuple(scales.tolist())


def recognize(graph: Rewriter, softmax: Node) -> None:
    scores, domain = trace_scores(graph, softmax.x), graph.domain
    weights, guard = past_guard(graph, softmax.result)
    reshaped = graph.onward(weights, "Reshape")
    weights = [weights, *reshaped][-1]
    mixing = next((node for node in graph.users(weights, "MatMul") if node.x is weights), None)
    if not (scores and mixing) or min(tensor.spec.rank for tensor in (*scores.product.tensors, *mixing.tensors)) < 2:
        return
    product, result = scores.product, mixing.result
    *outer, queries, keys = product.result.shape
    last = softmax.attr("axis", -1) in (-1, softmax.x.spec.rank - 1)
    expect(last and domain.same(softmax.x.shape[-1], keys), "the softmax is not over the keys")
    alike = domain.same_shape(weights.shape[-2:], (queries, keys)) and domain.same(
        volume(result.shape[:-2]), volume(outer)
    )
    expect(alike, "the weights are regrouped or stretched before their product with the values")
    graph.expect_private([product, *scores.nodes, softmax, *guard, *graph.producers(reshaped), mixing], result)

    operands = {
        "q": _operand(graph, product.x, (*outer, *product.x.shape[-2:])),
        "k": _operand(graph, product.y, (*outer, *product.y.shape[-2:]), transposed=True),
        "v": _operand(graph, mixing.y, (*result.shape[:-2], *mixing.y.shape[-2:]), scales=False),
    }
    makers = graph.producers(operand.views[0].source for operand in operands.values())
    expect(not any(node.op.quantizes(node) for node in makers), "the file quantises its products")
    if not all(isinstance(operand.matrix[1], int) for operand in operands.values()):
        raise PatternMismatch("the channels of its heads are dynamic")
    scale, (q, k) = 1.0, (_before_normalizing(graph, operands[name]) for name in "qk")
    if q and k:
        operands, scale = operands | {"q": q[0], "k": k[0]}, q[1] * k[1]

    groups = needed_terms(graph, scores.terms)

    def cost(layout: _Layout) -> tuple[int, float]:
        """Counts first the terms that would have to be written out as large as the scores."""
        parts = itertools.chain(scores.factors, *groups)
        stretched = sum(not four_axes(graph, part, (*layout.shape[:3], keys)) for part in parts)
        return stretched, _copies(graph, layout, operands, result)

    layout = min(_layouts(graph, operands, result), key=cost)
    new, shape = Replacement(graph, softmax), (*layout.shape[:3], keys)
    projections, factor = _projections(new, layout, operands)
    terms, attrs = read_terms(new, groups, shape)
    op = checked(
        Attention,
        heads=shape[1],
        kv_heads=shape[1] // layout.group if layout.group > 1 else None,
        joined=layout.joined,
        scale=_scale(graph, scores, shape, scale * factor),
        cosine=bool(q and k),
        batch_first=layout.batch_first,
        masked_rows="zero" if guard else "nan",
        **attrs,
    )
    new.commit(op, projections | terms, result, layout.shape, layout.perm)
