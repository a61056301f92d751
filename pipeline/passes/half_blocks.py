"""The rules that make one plugin of each half of a transformer block: residual + second(...(first(LayerNorm(x)))).

A block whose norm comes later has none here, and if that norm is inside the branch it has no residual either.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from pipeline.ir import Arrays, Kernel, Match, Operand, Packed, Pattern, PatternMismatch, concrete, expect, rule
from pipeline.ir.op import OpContext
from pipeline.ir.rewriter import Rule
from pipeline.ops import panels
from pipeline.ops.layer_norm import LayerNorm
from pipeline.ops.linear import BlockScaledLinear
from pipeline.ops.quantization import BLOCK, operand_type, packed_rows
from pipeline.ops.window_attention import WindowAttention
from pipeline.ops.windows import same_windows
from pipeline.passes.fusing import Fuser, plain_linear

# The widths whose rows fit in a warpgroup's registers.
MLP_ONE_LAUNCH = (96, 128, 192)
ATTENTION_ONE_LAUNCH = (96, 128, 192, 256, 384, 512)

Gemms = Callable[[np.ndarray, np.ndarray], Iterator[np.ndarray]]
"""Cuts the two layers' weights into the GEMMs that the one-launch kernel runs, in order."""


def _expect_kernel(condition: object, match: Match) -> None:
    x = next(iter(match)).x.spec
    expect(condition, f"it has no kernel for these ops on {x.dtype} {x}, on the target GPU")


def _check_half_block(graph: Fuser, match: Match) -> None:
    start, *_, end = match
    x, first, second, add = start.x, match["first"], match["second"], match.nodes.get("add")
    alike = graph.alike(x.spec, end.result.spec) and first.precision == second.precision
    adds = not add or graph.residual_slot(add, list(match)[-2].result)
    fits = not x.constant and x.spec.dtype != "float32" and x.shape[-1] % 32 == 0
    _expect_kernel(alike and adds and fits and plain_linear(first) and plain_linear(second), match)


def _adds_an_inner_result(match: Match) -> bool:
    """Tells whether the residual is made inside the match, as when the norm is the end of the block before."""
    return any(node.result is match.tensors.get("residual") for node in match)


def _prefix(match: Match, name: str) -> str:
    """Returns what starts the names of this part's slots in the fused op."""
    return f"{list(match.nodes).index(name)}."


def _kernel(graph: Fuser, source: str, context: OpContext, match: Match, gemms: Gemms | None) -> Kernel:
    """Returns the kernel as plugin_src/transformer/half_block.cuh takes it."""
    parts, prefixes = list(match), [_prefix(match, layer) for layer in ("first", "second")]
    norm = parts[0].op if isinstance(parts[0].op, LayerNorm) else None
    slot = graph.residual_slot(parts[-1], parts[-2].result) if "add" in match.nodes else None
    adds_input = bool(slot and parts[-1].inputs[slot] is parts[0].x)
    operands: dict[str, Operand] = {
        "x": "x",
        "residual": _prefix(match, "add") + slot if slot and not adds_input else None,
        **{f"norm_{name}": f"0.{name}" if norm else None for name in ("weight", "bias")},
    }
    for layer, prefix in zip(("first", "second"), prefixes, strict=True):
        weight, scales = packed_rows(context, f"{prefix}weight")
        operands |= {f"{layer}_weight": weight, f"{layer}_bias": f"{prefix}bias", f"{layer}_scales": scales}

    def stream(arrays: Arrays) -> np.ndarray:
        assert gemms
        weights = (panels.stored(arrays[f"{prefix}weight"], context) for prefix in prefixes)
        return panels.panels(gemms(*weights)).view(np.int8)

    packed = {
        "panels": Packed("int8", stream),
        "vectors": Packed("float32", lambda arrays: panels.vectors(arrays, context, "0." if norm else None, prefixes)),
    }
    constants = {
        "T": context.cpp,
        "Q": operand_type(context),
        "kChannels": context.operands["x"].shape[-1],
        "kFused": bool(gemms),
        "kNormalizes": bool(norm),
        "kResidual": bool(slot),
        "kAddsInput": adds_input,
        "kMoments": False,
    }
    operands |= packed if gemms else dict.fromkeys(packed)
    return Kernel(source, constants, {"epsilon": norm.epsilon if norm else 0.0}, operands, ("cublasLt", "cutlass"))


def _piece(channels: int) -> int:
    return 96 if channels % 96 == 0 else 64


def _mlp(graph: Fuser, match: Match) -> None:
    old = list(match)
    context = graph.context(match["first"])
    hidden, channels = concrete(context.operands["weight"].shape, {})
    one_launch = graph.target.wgmma and channels in MLP_ONE_LAUNCH and hidden <= 8 * channels
    _expect_kernel(hidden % BLOCK == 0 and (one_launch or context.quantized), match)
    chunk, piece = (BLOCK, _piece(channels)) if context.quantized else (64, channels)

    def gemms(fc1: np.ndarray, fc2: np.ndarray) -> Iterator[np.ndarray]:
        for start in range(0, hidden, chunk):
            yield fc1[start : start + chunk]
            yield from np.split(fc2[:, start : start + chunk], channels // piece)

    kernel = _kernel(graph, "mlp", context, match, gemms if one_launch else None)
    second = replace(match["second"], op=BlockScaledLinear()) if graph.target.wgmma else match["second"]
    parts = list({**match.nodes, "second": second}.values())
    graph.fuse(match["first"], parts, replace(kernel, constants={**kernel.constants, "kHidden": hidden}), old)


def _attention_block(graph: Fuser, match: Match) -> None:
    old = list(match)
    expect(same_windows(part.op for part in old), "its ops do not cut the map into the same windows")
    context, inner, attention = graph.context(match["first"]), graph.context(match["attention"]), match["attention"].op
    assert isinstance(attention, WindowAttention)
    width, channels = concrete(context.operands["weight"].shape, {})
    pads_with_bias = "bias" in context.operands or not attention.pad
    _expect_kernel(attention.layout == "windows" and width == 3 * channels and pads_with_bias, match)
    head_dim = attention.head_dim(inner)
    fits = channels in ATTENTION_ONE_LAUNCH and attention.window_size in (7, 8) and head_dim == 32
    one_launch = graph.target.wgmma and fits
    _expect_kernel(one_launch or attention.pad, match)  # otherwise the smaller fusions do as well

    def gemms(qkv: np.ndarray, projection: np.ndarray) -> Iterator[np.ndarray]:
        yield from qkv.reshape(3, -1, 32, channels).swapaxes(0, 1).reshape(-1, 96, channels)
        yield from np.split(projection, channels // _piece(channels))

    kernel = _kernel(graph, "attention_block", context, match, gemms if one_launch else None)
    kernel = replace(
        kernel,
        constants={
            **kernel.constants,
            "kWindow": attention.window_size,
            "kHeadDim": head_dim,
            "kCosine": attention.cosine,
        },
        attrs={**kernel.attrs, **attention.geometry, "scale": attention.score_scale(inner)},
        operands={**kernel.operands, "position_bias": attention.packed_bias(inner, _prefix(match, "attention"))},
    )
    graph.fuse(replace(match["attention"], precision=context.precision), old, kernel)


def _half_block(rewrite: Callable[[Fuser, Match], None], *patterns: Pattern) -> Rule:
    """Returns a rule that checks what all half blocks need, and then calls `rewrite`.

    A pattern with no norm applies only where a norm follows it. Its misses are not reported.
    """

    def checked(graph: Fuser, match: Match) -> None:
        has_norm = "norm" in match.nodes
        if _adds_an_inner_result(match) or not (has_norm or graph.only_user(list(match)[-1].result, "layer_norm")):
            return
        with contextlib.nullcontext() if has_norm else contextlib.suppress(PatternMismatch):
            _check_half_block(graph, match)
            rewrite(graph, match)

    return rule(*patterns)(checked)


_MLP = {"gelu": "gelu first", "second": "linear gelu"}
_ATTENTION = {
    "first": "linear partition",
    "attention": "window_attention first",
    "second": "linear attention",
    "merge": "reverse_roll second",
}
HALF_BLOCKS = (
    _half_block(
        _attention_block,
        Pattern(norm="layer_norm x", partition="window_partition norm", **_ATTENTION, add="add merge residual"),
    ),
    _half_block(_mlp, Pattern(norm="layer_norm x", first="linear norm", **_MLP, add="add second residual")),
    _half_block(_attention_block, Pattern(partition="window_partition x", **_ATTENTION)),
    _half_block(_mlp, Pattern(first="linear x", **_MLP, add="add second residual"), Pattern(first="linear x", **_MLP)),
)
