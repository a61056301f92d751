"""The rules that make one plugin of each half of a transformer block: x + second(...(first(LayerNorm(x))))."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from pipeline.dims import concrete
from pipeline.graph.network import WEIGHT, Node
from pipeline.graph.rewriting import Rewrite, View, fused
from pipeline.ops import panels
from pipeline.ops.base import Arrays, Kernel, Packed, Site
from pipeline.ops.layer_norm import LayerNorm
from pipeline.ops.linear import BlockScaledLinear, Linear
from pipeline.ops.pointwise import Add, Gelu
from pipeline.ops.quantization import BLOCK, operand_type, packed_rows
from pipeline.ops.reverse_roll import ReverseRoll
from pipeline.ops.window_attention import WindowAttention
from pipeline.ops.window_partition import WindowPartition
from pipeline.ops.windows import same_windows

# The widths whose rows fit in a warpgroup's registers.
MLP_ON_CHIP = (96, 128, 192)
ATTENTION_ON_CHIP = (96, 128, 192, 256, 384, 512)

Products = Callable[[np.ndarray, np.ndarray], Iterator[np.ndarray]]
"""Cuts the two layers' weights into the products that the on-chip kernel runs, in order."""


def _is_half_block(view: View, parts: Sequence[Node], first: Node, second: Node) -> bool:
    norm, add = parts[0], parts[-1]
    x, site = norm.inputs["x"], view.network.site(first)
    closes = set(add.inputs.values()) == {x, parts[-2].outputs[0]} and not x.startswith(WEIGHT)
    plain = all(layer.op == Linear() and "residual" not in layer.inputs for layer in (first, second))
    same = view.tensors[x] == view.tensors[parts[-2].outputs[0]] and first.precision == second.precision
    return closes and plain and same and site.dtype != "float32" and view.tensors[x].shape[-1] % 32 == 0


def _kernel(source: str, site: Site, parts: Sequence[Node], layers: Sequence[int], products: Products | None) -> Kernel:
    """What plugin_src/common/half_block.cuh takes. `layers` are the indices of the linear ones among `parts`."""
    norm, prefixes = parts[0].op, [f"{index}." for index in layers]
    assert isinstance(norm, LayerNorm)
    operands: list[str | Packed | None] = ["x", "0.weight", "0.bias"]
    for prefix in prefixes:
        weight, scales = packed_rows(site, f"{prefix}weight")
        operands += [weight, f"{prefix}bias", scales]

    def stream(arrays: Arrays) -> np.ndarray:
        assert products
        return panels.panels(products(*(panels.stored(arrays[f"{prefix}weight"], site) for prefix in prefixes))).view(
            np.int8
        )

    on_chip = [Packed("int8", stream), Packed("float32", lambda arrays: panels.vectors(arrays, site, "0.", prefixes))]
    constants = {
        "T": site.cpp,
        "Q": operand_type(site),
        "kChannels": site.operands["x"].shape[-1],
        "kOnChip": bool(products),
    }
    operands += on_chip if products else [None, None]
    return Kernel(source, constants, {"epsilon": norm.epsilon}, operands, ("cublasLt", "cutlass"))


def _piece(channels: int) -> int:
    return 96 if channels % 96 == 0 else 64


def mlp(view: View, node: Node) -> Rewrite | None:
    if not (old := view.chain(node, LayerNorm, Linear, Gelu, Linear, Add)) or not _is_half_block(
        view, old, old[1], old[3]
    ):
        return None
    site = view.network.site(old[1])
    hidden, channels = concrete(site.operands["weight"].shape, {})
    on_chip = view.hopper and channels in MLP_ON_CHIP and hidden <= 8 * channels
    if hidden % BLOCK or not (on_chip or site.quantized):
        return None
    chunk, piece = (BLOCK, _piece(channels)) if site.quantized else (64, channels)

    def products(fc1: np.ndarray, fc2: np.ndarray) -> Iterator[np.ndarray]:
        for start in range(0, hidden, chunk):
            yield fc1[start : start + chunk]
            yield from np.split(fc2[:, start : start + chunk], channels // piece)

    kernel = _kernel("mlp", site, old, (1, 3), products if on_chip else None)
    parts = [*old[:3], replace(old[3], op=BlockScaledLinear()), old[4]] if view.hopper else old
    return fused(old[1], parts, replace(kernel, constants={**kernel.constants, "kHidden": hidden}))


def attention_block(view: View, node: Node) -> Rewrite | None:
    old = view.chain(node, LayerNorm, WindowPartition, Linear, WindowAttention, Linear, ReverseRoll, Add)
    if not old or not _is_half_block(view, old, old[2], old[4]) or not same_windows(part.op for part in old):
        return None
    site, inner, attention = view.network.site(old[2]), view.network.site(old[3]), old[3].op
    assert isinstance(attention, WindowAttention)
    width, channels = concrete(site.operands["weight"].shape, {})
    if attention.layout != "windows" or width != 3 * channels or (attention.pad and "bias" not in site.operands):
        return None
    head_dim = attention.head_dim(inner)
    on_chip = view.hopper and channels in ATTENTION_ON_CHIP and attention.window_size in (7, 8) and head_dim == 32
    if not (on_chip or attention.pad):  # the smaller fusions do as well
        return None

    def products(qkv: np.ndarray, projection: np.ndarray) -> Iterator[np.ndarray]:
        yield from qkv.reshape(3, -1, 32, channels).swapaxes(0, 1).reshape(-1, 96, channels)
        yield from np.split(projection, channels // _piece(channels))

    kernel = _kernel("attention_block", site, old, (2, 4), products if on_chip else None)
    kernel = replace(
        kernel,
        constants={**kernel.constants, "kWindow": attention.window_size, "kHeadDim": head_dim},
        attrs={**kernel.attrs, **attention.geometry, "scale": attention.score_scale(inner)},
        operands=[*(kernel.operands or ()), attention.packed_bias(inner, "3.")],
    )
    node = replace(old[3], precision=old[2].precision)
    return fused(node, old, kernel)
