"""The fusion rules, in the order that they are applied. They match patterns of ops, never names."""

from dataclasses import replace

import numpy as np

from pipeline.dims import concrete
from pipeline.dtypes import DTYPES
from pipeline.graph.half_blocks import attention_block, mlp
from pipeline.graph.network import WEIGHT, Network, Node
from pipeline.graph.rewriting import Rewrite, View, apply, covering, fused
from pipeline.ops.base import Arrays, Kernel, Packed
from pipeline.ops.layer_norm import LayerNorm
from pipeline.ops.linear import Linear
from pipeline.ops.patch_embed import PatchEmbed
from pipeline.ops.patch_merging import PatchMerging
from pipeline.ops.pointwise import Add, Gelu
from pipeline.ops.reverse_roll import ReverseRoll
from pipeline.ops.window_attention import WindowAttention
from pipeline.ops.window_partition import WindowPartition
from pipeline.ops.windows import same_windows

FEW_ROWS_DEPTH = 1024
"""kMaxDepth in plugin_src/common/few_rows.cuh."""


def _plain(node: Node) -> bool:
    return node.op == Linear() and "residual" not in node.inputs


def attention_on_map(view: View, node: Node) -> Rewrite | None:
    """A linear layer treats all tokens alike, so the partition and its inverse can move into the attention."""
    if not (old := view.chain(node, WindowPartition, Linear, WindowAttention, Linear, ReverseRoll)):
        return None
    partition, qkv, attention, projection, merge = old
    if not (same_windows(part.op for part in old) and _plain(qkv) and _plain(projection)):
        return None
    if not isinstance(attention.op, WindowAttention) or attention.op.layout != "windows" or attention.op.pad:
        return None
    source = partition.inputs["x"]
    attention = replace(covering(attention, partition, merge), op=attention.op.model_copy(update={"layout": "map"}))
    new = []
    for part in (qkv, attention):
        result = f"{part.outputs[0]}@map"
        view.tensors[result] = view.tensors[source].shaped(
            *view.tensors[source].shape[:2], view.tensors[part.outputs[0]].shape[2]
        )
        new.append(replace(part, inputs={**part.inputs, "x": source}, outputs=(result,)))
        source = result
    return old, [*new, replace(projection, inputs={**projection.inputs, "x": source}, outputs=merge.outputs)]


def linear_gelu(view: View, node: Node) -> Rewrite | None:
    if not (old := view.chain(node, Linear, Gelu)) or not _plain(node):
        return None
    return old, [replace(covering(*old), op=Linear(activation="gelu"), outputs=old[1].outputs)]


def linear_residual(view: View, node: Node) -> Rewrite | None:
    if not (old := view.chain(node, Linear, Add)) or not _plain(node):
        return None
    (residual,) = set(old[1].inputs.values()) - set(node.outputs)
    if residual.startswith(WEIGHT) or view.tensors[residual] != view.tensors[node.outputs[0]]:
        return None
    return old, [replace(covering(*old), inputs={**node.inputs, "residual": residual}, outputs=old[1].outputs)]


def merging_norm(view: View, node: Node) -> Rewrite | None:
    if not (old := view.chain(node, PatchMerging, LayerNorm)):
        return None
    merge, norm = old
    assert isinstance(merge.op, PatchMerging) and isinstance(norm.op, LayerNorm)
    kernel = norm.op.kernel(view.network.site(norm), merged_width=merge.op.input_resolution[1])
    return fused(norm, old, replace(kernel, operands=["x", "1.weight", "1.bias"]))


def patch_embed_norm(view: View, node: Node) -> Rewrite | None:
    if not (old := view.chain(node, PatchEmbed, LayerNorm)):
        return None
    site, norm = view.network.site(node), old[1].op
    embed, channels, patch, _ = site.operands["weight"].shape
    assert isinstance(norm, LayerNorm) and isinstance(embed, int) and isinstance(channels, int)
    if site.dtype == "float32" or patch != 4 or channels > 4 or embed % 32 or embed > 256:
        return None

    def vectors(arrays: Arrays) -> np.ndarray:
        return np.stack([arrays.get(slot, np.zeros(embed)) for slot in ("0.bias", "1.weight", "1.bias")])

    kernel = Kernel(
        "patch_embed_norm",
        {"T": site.cpp, "In": DTYPES[site.operands["x"].dtype].cpp, "kChannels": channels, "kEmbed": embed},
        {"epsilon": norm.epsilon},
        ["x", "0.weight", Packed("float32", vectors)],
    )
    return fused(node, old, kernel)


def norm_linear(view: View, node: Node) -> Rewrite | None:
    """Before an 8-bit linear layer, a LayerNorm writes 8 bits itself. On Hopper, few rows take one launch for both."""
    if not (old := view.chain(node, PatchMerging, LayerNorm, Linear) or view.chain(node, LayerNorm, Linear)):
        return None
    *_, norm, linear = old
    site, index = view.network.site(linear), len(old) - 1
    (depth,) = concrete(site.operands["weight"].shape[1:], {})
    one_launch = view.hopper and site.dtype != "float32" and depth <= FEW_ROWS_DEPTH and depth % 32 == 0
    if not (site.quantized or one_launch) or depth % 16 or linear.inputs["x"] != norm.outputs[0]:
        return None
    assert isinstance(norm.op, LayerNorm) and isinstance(linear.op, Linear)
    width = node.op.input_resolution[1] if isinstance(node.op, PatchMerging) else None
    first, second = norm.op.kernel(view.network.site(norm), width), linear.op.kernel(site, f"{index}.")
    operands = [*(second.operands or ()), f"{index - 1}.weight", f"{index - 1}.bias"]
    constants = {**second.constants, **first.constants}
    return fused(linear, old, replace(second, constants=constants, attrs=first.attrs, operands=operands))


RULES = (
    attention_block,
    mlp,
    attention_on_map,
    linear_gelu,
    linear_residual,
    norm_linear,
    merging_norm,
    patch_embed_norm,
)


def fuse(network: Network, hopper: bool) -> Network:
    for rule in RULES:
        network = apply(network, rule, hopper)
    return network
