"""The fused ops that ONNX Runtime's optimisers write, in standard ONNX. Attention is spelled as PyTorch exports it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.frontends.onnx.expanding import Expander, Expansion, Operands
from pipeline.ir import ShapeError, Size, Tensor, literal, require, supported
from pipeline.ir.op import ranked
from pipeline.ops.onnx.base import sizes

_RMS_OPSET = _ROTARY_OPSET = 23
_LOWEST = float(np.finfo(np.float32).min)


def _gelu(g: Expansion, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return g.Gelu(g.sum(x, bias))


def _fast_gelu(g: Expansion, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return g.Gelu(g.sum(x, bias), approximate="tanh")


def _quick_gelu(g: Expansion, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return g.Mul(x, g.Sigmoid(x if alpha == 1 else g.Mul(x, alpha)))


def _activated(g: Expansion, x: Tensor, activation: str, parameters: Sequence[float]) -> Tensor:
    if activation == "Clip":
        return g.Clip(x, *parameters)
    named: dict[str, Any] = dict(zip(("alpha", "beta"), parameters, strict=False))
    return g.node(activation, x, **named) if activation else x


def _fused_conv(
    g: Expansion,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Tensor:
    return _activated(g, g.sum(g.Conv(x, weight, bias, **attrs), residual), activation, activation_params)


def _fused_gemm(
    g: Expansion, a: Tensor, b: Tensor, bias: Tensor | None = None, *, activation: str = "", **attrs: Any
) -> Tensor:
    own = {key.removeprefix("activation_"): attrs.pop(key) for key in list(attrs) if key.startswith("activation_")}
    product = g.Gemm(a, b, bias, **attrs)
    return g.node(activation, product, **own) if activation else product


def _fused_matmul(g: Expansion, a: Tensor, b: Tensor, *, alpha: float = 1.0, **flags: int) -> Tensor:
    def arranged(x: Tensor, side: str) -> Tensor:
        axes = list(range(x.spec.rank))
        if flags.pop(f"transBatch{side}", 0):  # the rows come before the batch
            axes = [*axes[1:-1], axes[0], axes[-1]]
        if flags.pop(f"trans{side}", 0):
            axes[-2:] = reversed(axes[-2:])
        return x if axes == sorted(axes) else g.Transpose(x, perm=axes)

    product = g.MatMul(arranged(a, "A"), arranged(b, "B"), **flags)
    return product if alpha == 1 else g.Mul(product, alpha)


def _layer_norm(g: Expansion, x: Tensor, scale: Tensor, bias: Tensor | None = None, **attrs: Any) -> Tensor:
    return g.LayerNormalization(x, scale, bias, **attrs)


def _rms_norm(g: Expansion, x: Tensor, scale: Tensor, **attrs: Any) -> Tensor:
    return g.node("RMSNormalization", x, scale, opset=_RMS_OPSET, **attrs)


def _skip_layer_norm(
    g: Expansion,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Operands:
    total = g.sum(x, bias, skip)
    return [g.LayerNormalization(total, gamma, beta, epsilon=epsilon), None, None, total]


def _skip_rms_norm(
    g: Expansion, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> Operands:
    total = g.sum(x, bias, skip)
    return [_rms_norm(g, total, gamma, epsilon=epsilon), None, None, total]


def _embed_layer_norm(
    g: Expansion,
    ids: Tensor,
    segment_ids: Tensor | None = None,
    words: Tensor | None = None,
    positions: Tensor | None = None,
    segments: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Operands:
    """Returns the normalised embeddings, the number of tokens that the mask keeps in each row, and the plain sum."""
    batch, length = ranked(ids.spec, "[B, S]")
    placed = g.Gather(positions, position_ids or g.arange(length))
    total = g.sum(g.Gather(words, ids), placed, segment_ids and g.Gather(segments, segment_ids))
    lengths = g.ReduceSum(mask, literal([1]), keepdims=0) if mask else g.Expand(literal(0, "int32"), sizes([batch]))
    return [g.LayerNormalization(total, gamma, beta, epsilon=epsilon), lengths, total]


def _kept_keys(g: Expansion, mask: Tensor, batch: Size, keys: Size) -> Tensor:
    """Returns 1 for each key that may be attended to, and else 0, in a shape that broadcasts to the scores."""
    if mask.spec.rank == 1:
        supported(g.builder.domain.same(mask.shape[0], batch), "a mask with start positions cannot be imported")
        return g.floats(g.Less(g.CastLike(g.arange(keys), mask), g.reshape(mask, batch, 1, 1, 1)))
    supported(mask.spec.rank in (2, 3), f"a mask of the shape {mask.spec} cannot be imported")
    return g.floats(g.Unsqueeze(mask, literal([1, 2] if mask.spec.rank == 2 else [1])))


def _attend(
    g: Expansion,
    qkv: Sequence[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    **others: Any,
) -> Tensor:
    """Takes queries, keys and values as [B, S, heads * C]. The keys and the values may be [B, heads, S, C] too."""
    unknown = [name for name, value in others.items() if value]
    supported(not unknown, f"attention with {', '.join(unknown)} cannot be imported")

    def by_head(x: Tensor) -> Tensor:
        batch, length, width = ranked(x.spec, "[B, S, heads * C]")
        channels = g.builder.domain.quotient(width, num_heads, f"{num_heads} heads do not divide {x.spec}")
        return g.Transpose(g.reshape(x, batch, length, num_heads, channels), perm=[0, 2, 1, 3])

    q, k, v = by_head(qkv[0]), *(x if x.spec.rank == 4 else by_head(x) for x in qkv[1:])
    (batch, _, queries, channels), keys = q.shape, k.shape[2]
    if not isinstance(channels, int):
        raise ShapeError(f"the size of a head must be fixed, but is {channels}")
    terms = [bias] if bias else []
    if mask:
        if (key := (mask, keys, mask_filter_value)) not in g.shared:
            g.shared[key] = g.Mul(g.Sub(1.0, _kept_keys(g, mask, batch, keys)), mask_filter_value)
        terms.append(g.shared[key])
    if unidirectional:
        later = g.Greater(g.arange(keys), g.reshape(g.arange(queries), queries, 1))
        terms.append(g.Where(later, _LOWEST, 0.0))
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), scale or channels**-0.5)
    weights = g.Softmax(g.Add(scores, g.sum(*terms)) if terms else scores, axis=-1)
    return g.reshape(g.Transpose(g.MatMul(weights, v), perm=[0, 2, 1, 3]), batch, queries, num_heads * v.shape[3])


def _cut(g: Expansion, x: Tensor, widths: Sequence[Size]) -> list[Tensor]:
    """Cuts the last axis into parts."""
    require(sum(widths) == x.shape[-1], f"the queries, keys and values {list(widths)} do not fill {x.spec}")
    ends = [sum(widths[: index + 1]) for index in range(len(widths))]
    return [
        g.Slice(x, sizes([end - width]), sizes([end]), sizes([-1])) for width, end in zip(widths, ends, strict=True)
    ]


def attention(
    g: Expansion,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    **attrs: Any,
) -> Tensor:
    supported(not past, "attention with past keys and values cannot be imported")
    widths: Sequence[Size] = qkv_hidden_sizes or [ranked(weight.spec, "[C, 3 * C]", "the weight")[1] // 3] * 3
    biases = _cut(g, bias, widths) if bias else [None] * 3
    qkv = [g.sum(g.MatMul(x, part), added) for part, added in zip(_cut(g, weight, widths), biases, strict=True)]
    return _attend(g, qkv, mask, attention_bias, **attrs)


def _multi_head_attention(
    g: Expansion,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    **attrs: Any,
) -> Tensor:
    qkv = [query, key, value]
    if bias:  # keys and values that are already split into heads have theirs added already
        widths = [x.shape[-1] * (x.shape[1] if x.spec.rank == 4 else 1) for x in qkv]
        qkv = [x if x.spec.rank == 4 else g.Add(x, part) for x, part in zip(qkv, _cut(g, bias, widths), strict=True)]
    return _attend(g, qkv, mask, attention_bias, **attrs)


def _rotary_embedding(
    g: Expansion, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, scale: float = 1.0, **attrs: Any
) -> Tensor:
    supported(scale == 1 and positions.spec.rank == 2, "RotaryEmbedding needs a scale of 1, and each token's position")
    if x.spec.rank == 3 and not attrs.get("num_heads"):
        attrs["num_heads"] = x.shape[2] // (2 * cos.shape[-1])
    return g.node("RotaryEmbedding", x, cos, sin, positions, opset=_ROTARY_OPSET, **attrs)


FUSED: dict[str, Expander] = {
    "Attention": attention,
    "BiasGelu": _gelu,
    "EmbedLayerNormalization": _embed_layer_norm,
    "FastGelu": _fast_gelu,
    "FusedConv": _fused_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "Gelu": _gelu,
    "MultiHeadAttention": _multi_head_attention,
    "QuickGelu": _quick_gelu,
    "RotaryEmbedding": _rotary_embedding,
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
}
"""The ops of the domain com.microsoft."""
UNOFFICIAL: dict[str, Expander] = {"LayerNormalization": _layer_norm, "SimplifiedLayerNormalization": _rms_norm}
"""ONNX Runtime writes these into the standard domain, in opsets that do not have them."""
