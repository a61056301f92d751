"""The rules that make one plugin of each half of a transformer block: x + second(...(first(LayerNorm(x))))."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from pipeline.ir import Arrays, Kernel, Match, Node, Operand, Packed, Pattern, concrete, expect, rule
from pipeline.ir.op import OpContext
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
    x = match["norm"].x.spec
    expect(condition, f"it has no kernel for these ops on {x.dtype} {x}, on the target GPU")


def _check_half_block(match: Match) -> None:
    x, first, second = match["norm"].x, match["first"], match["second"]
    alike = x.spec == match["add"].other(x).spec and first.precision == second.precision
    fits = not x.constant and x.spec.dtype != "float32" and x.shape[-1] % 32 == 0
    _expect_kernel(alike and fits and plain_linear(first) and plain_linear(second), match)


def _kernel(
    source: str, context: OpContext, parts: Sequence[Node], layers: Sequence[int], gemms: Gemms | None
) -> Kernel:
    """Returns the kernel as plugin_src/transformer/half_block.cuh takes it. `layers` index the linear `parts`."""
    norm, prefixes = parts[0].op, [f"{index}." for index in layers]
    assert isinstance(norm, LayerNorm)
    operands: dict[str, Operand] = {"x": "x", "norm_weight": "0.weight", "norm_bias": "0.bias"}
    for layer, prefix in zip(("first", "second"), prefixes, strict=True):
        weight, scales = packed_rows(context, f"{prefix}weight")
        operands |= {f"{layer}_weight": weight, f"{layer}_bias": f"{prefix}bias", f"{layer}_scales": scales}

    def stream(arrays: Arrays) -> np.ndarray:
        assert gemms
        weights = (panels.stored(arrays[f"{prefix}weight"], context) for prefix in prefixes)
        return panels.panels(gemms(*weights)).view(np.int8)

    packed = {
        "panels": Packed("int8", stream),
        "vectors": Packed("float32", lambda arrays: panels.vectors(arrays, context, "0.", prefixes)),
    }
    constants = {
        "T": context.cpp,
        "Q": operand_type(context),
        "kChannels": context.operands["x"].shape[-1],
        "kFused": bool(gemms),
    }
    operands |= packed if gemms else dict.fromkeys(packed)
    return Kernel(source, constants, {"epsilon": norm.epsilon}, operands, ("cublasLt", "cutlass"))


def _piece(channels: int) -> int:
    return 96 if channels % 96 == 0 else 64


@rule(Pattern(norm="layer_norm x", first="linear norm", gelu="gelu first", second="linear gelu", add="add second x"))
def mlp(graph: Fuser, match: Match) -> None:
    _check_half_block(match)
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

    kernel = _kernel("mlp", context, old, (1, 3), gemms if one_launch else None)
    parts = [*old[:3], replace(old[3], op=BlockScaledLinear()), old[4]] if graph.target.wgmma else old
    graph.fuse(match["first"], parts, replace(kernel, constants={**kernel.constants, "kHidden": hidden}), old)


@rule(
    Pattern(
        norm="layer_norm x",
        partition="window_partition norm",
        first="linear partition",
        attention="window_attention first",
        second="linear attention",
        merge="reverse_roll second",
        add="add merge x",
    )
)
def attention_block(graph: Fuser, match: Match) -> None:
    _check_half_block(match)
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

    kernel = _kernel("attention_block", context, old, (2, 4), gemms if one_launch else None)
    kernel = replace(
        kernel,
        constants={**kernel.constants, "kWindow": attention.window_size, "kHeadDim": head_dim},
        attrs={**kernel.attrs, **attention.geometry, "scale": attention.score_scale(inner)},
        operands={**kernel.operands, "position_bias": attention.packed_bias(inner, "3.")},
    )
    graph.fuse(replace(match["attention"], precision=context.precision), old, kernel)
