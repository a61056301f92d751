"""The rule for window attention: softmax(scale * q . k + bias + mask) . v, however an exporter spells it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pipeline.config.domain import Domain
from pipeline.dims import Shape, concrete, names, volume
from pipeline.importing.arithmetic import small_points, value_of
from pipeline.importing.steps import Depends, Graph, Step, Tensor, Unlike, derived, expect, expect_private
from pipeline.importing.strides import MOVES, Strides, back, followed, makers, onward
from pipeline.ops.linear import Linear
from pipeline.ops.window_attention import MASKED, WindowAttention
from pipeline.ops.window_partition import WindowPartition

MAX_BIAS = 1000


@dataclass
class _Traced:
    """A tensor that is `scale` times `source`, moved about, plus terms that do not depend on data."""

    source: Tensor
    path: list[Tensor] = field(default_factory=list)
    scale: float = 1.0
    terms: list[tuple[Tensor, float, Shape]] = field(default_factory=list)
    """Each with its factor, and the shape that it is stretched to."""


def _trace(tensor: Tensor, moves: Sequence[str], adds: bool) -> _Traced:
    found = _Traced(tensor)
    while step := found.source.made_by("Mul", "Div", "Add", *moves):
        x = step.x
        if step.kind not in moves:
            x = max(step.inputs, key=lambda operand: operand.depends)
            other = step.other(x)
            if x.shape != found.source.shape or other.depends == Depends.DATA:
                break
            if step.kind == "Add" and adds:
                found.terms.append((other, found.scale, x.shape))
            elif other.number and (step.kind == "Mul" or (step.kind == "Div" and x is step.x)):
                found.scale *= other.number if step.kind == "Mul" else 1 / other.number
            else:
                break
        found.path.insert(0, found.source)
        found.source = x
    return found


def _past_guard(weights: Tensor) -> tuple[Tensor, list[Step]]:
    """Exporters zero a row whose scores are all minus infinity. With a finite bias there is none."""
    users = {step.kind: step for step in weights.users}
    if users.keys() == {"IsNaN", "Where"}:
        test, zero, kept = users["Where"].inputs
        if test is users["IsNaN"].result and zero.number == 0 and kept is weights:
            return users["Where"].result, list(users.values())
    return weights, []


def _added(scores: _Traced, shape: Shape, dims: Mapping[str, int]) -> np.ndarray:
    """The sum of the terms as `[period, heads, tokens, tokens]`. It repeats along the windows."""
    total = np.zeros((1, *concrete(shape[1:], dims)), np.float32)
    for term, factor, stretched in scores.terms:
        values, whole = value_of(term, dims) * np.float32(factor), concrete(stretched, dims)
        expect(whole[-3:] == total.shape[1:], "a term is added to the scores in another shape")
        while values.ndim > 3 and len(values) == 1:
            values = values[0]
        values = np.broadcast_to(values, whole[-max(values.ndim, 3) :]).reshape(-1, *total.shape[1:])
        period = math.lcm(len(total), len(values))
        total = np.tile(total, (period // len(total), 1, 1, 1)) + np.tile(values, (period // len(values), 1, 1, 1))
    return total


def _shift_mask(op: WindowAttention, dims: Mapping[str, int]) -> np.ndarray:
    """`[windows, 1, tokens, tokens]`."""
    size, (height, width) = op.window_size, concrete(op.padded, dims)
    if not op.shift_size:
        return np.zeros((1, 1, 1, 1), np.float32)
    regions = 2 * (np.arange(height)[:, None] < height - op.shift_size) + (np.arange(width) < width - op.shift_size)
    regions = regions.reshape(-1, size, width // size, size).swapaxes(1, 2).reshape(-1, 1, size * size)
    return np.where(regions[..., None] == regions[:, :, None], 0, MASKED).astype(np.float32)


def _table(op: WindowAttention, scores: _Traced, shape: Shape, fit: Domain) -> np.ndarray:
    """The relative position bias table that, with the op's own mask, makes up the terms."""
    y, x = np.divmod(np.arange(op.window_size**2), op.window_size)
    side = 2 * op.window_size - 1
    rows = (y[:, None] - y + side // 2) * side + x[:, None] - x + side // 2
    varying = any(not term.constant for term, _, _ in scores.terms)
    table = None
    for dims in small_points(fit, set(fit.profiles[0]) if varying else names(*op.padded)):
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
                raise Unlike(f"what is added to the scores is not a relative position bias with {kind}")
    assert table is not None
    return table


def _one_linear(graph: Graph, layers: Sequence[Step]) -> Tensor:
    """Joins three linear layers that read one tensor."""
    parts = [dict(zip(layer.slots, layer.inputs, strict=True)) for layer in layers]
    features, depth = concrete(parts[0]["weight"].shape, {})

    def joined(slot: str) -> np.ndarray:
        return np.concatenate([value_of(p[slot]) if slot in p else np.zeros(features, np.float32) for p in parts])

    x = back(layers[0].x, "Reshape")[0]
    weight = derived((3 * features, depth), lambda: joined("weight"))
    bias = derived((3 * features,), lambda: joined("bias")) if any("bias" in part for part in parts) else None
    result = Tensor(x.spec.shaped(*layers[0].x.shape[:-1], 3 * features), Depends.DATA)
    graph.replace(layers, Linear(), {"x": layers[0].x, "weight": weight, "bias": bias}, result)
    return result


def _partition_before(layer: Step | None) -> WindowPartition | None:
    step = layer and back(layer.x, "Reshape")[0].step
    return step.op if step and isinstance(step.op, WindowPartition) else None


def window_attention(graph: Graph, softmax: Step) -> None:
    shape, fit = softmax.x.shape, graph.domain
    scores = _trace(softmax.x, ["Reshape"], adds=True)
    product = scores.source.made_by("MatMul")
    if not product or len(shape) != 4 or not isinstance(shape[1], int) or not isinstance(shape[2], int):
        return
    windows, heads, tokens = shape[0], shape[1], shape[2]
    q, k = (_trace(operand, MOVES, adds=False) for operand in product.inputs)
    partition, size = _partition_before(q.source.made_by("linear")), math.isqrt(tokens)
    if size * size != tokens or shape[3] != tokens or size > 32 or not (partition or scores.terms):
        return
    expect(softmax.attrs.get("axis", -1) in (-1, 3), "the softmax is not over the keys")
    weights, guard = _past_guard(softmax.result)
    mixing = next((step for step in weights.users if step.kind == "MatMul" and step.x is weights), None)
    if not mixing:
        raise Unlike("the softmax's result does not go straight into a product with the values")
    v, depth = _trace(mixing.inputs[1], MOVES, adds=False), product.x.shape[-1]
    split, scale = (windows, heads, tokens, depth), scores.scale * q.scale * k.scale
    expect(isinstance(depth, int) and v.scale == 1 and 0 < scale < math.inf, "its scales are not those of attention")
    shapes = [(product.x, split), (product.inputs[1], (windows, heads, depth, tokens)), (mixing.inputs[1], split)]
    expect(all(graph.same(tensor.shape, wanted) for tensor, wanted in shapes), "q, k and v differ in shape")

    together = q.source is k.source is v.source
    for index, (part, perm) in enumerate(((q, (0, 3, 1, 4)), (k, (0, 3, 4, 1)), (v, (0, 3, 1, 4)))):
        stored = (windows, tokens, 3 if together else 1, heads, depth)
        wanted = Strides.of(stored).sliced(2, index * together, 1, 1, fit).transposed(*perm)
        fits = fit.same(volume(part.source.shape), volume(stored))
        message = f"{'qkv'[index]} is not cut from the tokens' channels, head by head"
        expect(fits and followed(part.source, part.path, fit).reads_like(wanted, fit), message)
    after, merged = onward(mixing.result, "Reshape", "Transpose"), Strides.of(split).transposed(0, 2, 1, 3)
    ends = (n for n in range(len(after) + 1) if followed(mixing.result, after[:n], fit).reads_like(merged, fit))
    if (end := next(ends, None)) is None:
        raise Unlike("the heads are not put side by side again, or their result is used elsewhere first")
    result = [mixing.result, *after][end]
    old = [softmax, product, mixing, *guard, *makers([*scores.path, *q.path, *k.path, *v.path, *after[:end]])]
    layers = [] if together else [layer for part in (q, k, v) if (layer := part.source.made_by("linear"))]
    if not together:
        inputs = {back(layer.x, "Reshape")[0] for layer in layers}
        alike = (
            len({*layers}) == 3 and len(inputs) == 1 and {layer.result.shape[-1] for layer in layers} == {heads * depth}
        )
        expect(alike, "q, k and v come neither from one tensor nor from three linear layers on one input")
    expect_private([*old, *layers], result)

    geometry = {"input_resolution": size}
    if partition:
        expect(partition.window_size == size, "its windows are not those of the partition before it")
        expect(partition.shift_size in range(size), f"the shift {partition.shift_size} is not within a window")
        geometry = {key: getattr(partition, key) for key in ("input_resolution", "shift_size", "pad")}
    op = WindowAttention.model_validate({"window_size": size, "heads": heads, "scale": scale, **geometry})
    table = _table(op, scores, shape, fit)
    if not (partition or table.any()):  # plain attention, over a number of tokens that happens to be a square
        return
    operands = {
        "x": q.source if together else _one_linear(graph, layers),
        op.weights[0]: derived(table.shape, lambda: table) if scores.terms else None,
    }
    graph.replace(old, op, operands, result, view=(windows, tokens, 3 * heads * depth))
