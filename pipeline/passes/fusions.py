"""The fusion rules, in the order that they are applied. They match patterns of ops, never names."""

from dataclasses import replace

import numpy as np

from pipeline.base.dtypes import DTYPES
from pipeline.base.targets import Target
from pipeline.ir import Arrays, Kernel, Match, Network, Packed, Pattern, Tensor, concrete, expect, rule
from pipeline.ops.layer_norm import LayerNorm
from pipeline.ops.linear import Linear
from pipeline.ops.patch_merging import PatchMerging
from pipeline.ops.window_attention import WindowAttention
from pipeline.ops.windows import same_windows
from pipeline.passes.calibrated import fuse_quantizers
from pipeline.passes.epilogues import fuse_casts, fuse_epilogues
from pipeline.passes.excitation import squeeze_excite
from pipeline.passes.folded_norms import fold_norms
from pipeline.passes.fusing import Fuser, covering, plain_linear
from pipeline.passes.half_blocks import HALF_BLOCKS
from pipeline.passes.layout import keep_channels_last
from pipeline.passes.linear_weights import joined_projections, layer_scale, padded_heads

FEW_ROWS_DEPTH = 1024
"""This is the largest K that the kernel for few rows takes: kMaxDepth in plugin_src/gemm/sm90_few_rows.cuh."""


@rule(
    Pattern(
        partition="window_partition x",
        qkv="linear partition",
        attention="window_attention qkv",
        projection="linear attention",
        merge="reverse_roll projection",
    )
)
def attention_on_map(graph: Fuser, match: Match) -> None:
    """Moves the partition and its inverse into the attention. The linear layers between treat all tokens alike."""
    partition, qkv, attention, projection, merge = match
    assert isinstance(attention.op, WindowAttention)
    expect(same_windows(part.op for part in match), "its ops do not cut the map into the same windows")
    expect(plain_linear(qkv) and plain_linear(projection), "a linear layer has an activation or a residual")
    expect(attention.op.layout == "windows" and not attention.op.pad, "the map is padded, or is not cut into windows")
    attention = replace(covering(attention, partition, merge), op=attention.op.model_copy(update={"layout": "map"}))
    source, new = partition.x, []
    for part in (qkv, attention):
        spec = source.spec.shaped(*source.shape[:2], part.result.shape[2])
        result = Tensor(graph.fresh(f"{part.result.name}@map"), spec)
        new.append(replace(part, inputs={**part.inputs, "x": source}, outputs=(result,)))
        source = result
    graph.replace(match, [*new, replace(projection, inputs={**projection.inputs, "x": source}, outputs=merge.outputs)])


@rule(Pattern(matmul="matmul"))
def transposed_operands(graph: Fuser, match: Match) -> None:
    """Has a matmul read an operand transposed, in place of a transpose of its last two axes."""
    node, old = match["matmul"], list(match)
    for slot, tensor in node.inputs.items():
        before, rank = graph.producer(tensor), tensor.spec.rank
        if not (before and before.impl == "plugin" and graph.only_user(tensor)) or node.x is node.y:
            continue
        if before.op.permutation(before) == (*range(rank - 2), rank - 1, rank - 2):
            op = node.op.model_copy(update={f"transpose_{slot}": not getattr(node.op, f"transpose_{slot}")})
            node, old = replace(covering(node, before), op=op, inputs={**node.inputs, slot: before.x}), [before, *old]
    if old[1:]:
        graph.replace(old, [node])


@rule(Pattern(linear="linear", gelu="gelu linear"))
def linear_gelu(graph: Fuser, match: Match) -> None:
    linear, gelu = match
    if plain_linear(linear):
        graph.replace(match, [replace(covering(linear, gelu), op=Linear(activation="gelu"), outputs=gelu.outputs)])


@rule(Pattern(linear="linear", add="add linear residual"))
def linear_residual(graph: Fuser, match: Match) -> None:
    linear, add = match
    if plain_linear(linear) and (slot := graph.residual_slot(add, linear.result)):
        inputs = {**linear.inputs, "residual": add.inputs[slot]}
        graph.replace(match, [replace(covering(linear, add), inputs=inputs, outputs=add.outputs)])


@rule(Pattern(merge="patch_merging", norm="layer_norm merge"))
def merging_norm(graph: Fuser, match: Match) -> None:
    merge, norm = match
    assert isinstance(merge.op, PatchMerging) and isinstance(norm.op, LayerNorm)
    kernel = norm.op.warp_kernel(graph.context(norm), merged_width=merge.op.input_resolution[1])
    graph.fuse(
        norm, [merge, norm], replace(kernel, operands={**kernel.operands, "weight": "1.weight", "bias": "1.bias"})
    )


@rule(Pattern(norm="layer_norm", add="add norm residual"))
def norm_residual(graph: Fuser, match: Match) -> None:
    """Has the LayerNorm at the end of a residual branch, as in SwinV2, add the residual too."""
    norm, add = match
    assert isinstance(norm.op, LayerNorm)
    if slot := graph.residual_slot(add, norm.result):
        kernel = norm.op.warp_kernel(graph.context(norm))
        operands = {"x": "x", "weight": "0.weight", "bias": "0.bias", "residual": f"1.{slot}"}
        constants = {**kernel.constants, "kAddsResidual": True}
        graph.fuse(norm, [norm, add], replace(kernel, constants=constants, operands=operands))


@rule(Pattern(embed="patch_embed", norm="layer_norm embed"))
def patch_embed_norm(graph: Fuser, match: Match) -> None:
    context, norm = graph.context(match["embed"]), match["norm"].op
    embed, channels, patch, _ = context.operands["weight"].shape
    assert isinstance(norm, LayerNorm) and isinstance(embed, int) and isinstance(channels, int)
    if context.dtype == "float32" or patch != 4 or channels > 4 or embed % 32 or embed > 256:
        return

    def vectors(arrays: Arrays) -> np.ndarray:
        return np.stack([arrays.get(slot, np.zeros(embed)) for slot in ("0.bias", "1.weight", "1.bias")])

    kernel = Kernel(
        "patch_embed_norm",
        {"T": context.cpp, "In": DTYPES[context.operands["x"].dtype].cpp, "kChannels": channels, "kEmbed": embed},
        {"epsilon": norm.epsilon},
        {"x": "x", "weight": "0.weight", "vectors": Packed("float32", vectors)},
    )
    graph.fuse(match["embed"], list(match), kernel)


@rule(
    Pattern(merge="patch_merging", norm="layer_norm merge", linear="linear norm"),
    Pattern(norm="layer_norm", linear="linear norm"),
)
def norm_linear(graph: Fuser, match: Match) -> None:
    """Has a LayerNorm write 8 bits for an 8-bit linear layer. With wgmma, few rows also take one launch for both."""
    old = list(match)
    node, norm, linear = old[0], match["norm"], match["linear"]
    context, index = graph.context(linear), len(old) - 1
    (depth,) = concrete(context.operands["weight"].shape[1:], {})
    one_launch = graph.target.wgmma and context.dtype != "float32" and depth <= FEW_ROWS_DEPTH and depth % 32 == 0
    if not (context.quantized or one_launch) or depth % 16:
        return
    assert isinstance(norm.op, LayerNorm) and isinstance(linear.op, Linear)
    width = node.op.input_resolution[1] if isinstance(node.op, PatchMerging) else None
    first, second = norm.op.warp_kernel(graph.context(norm), width), linear.op.kernel(context, f"{index}.")
    operands = {**second.operands, "norm_weight": f"{index - 1}.weight", "norm_bias": f"{index - 1}.bias"}
    constants = {**second.constants, **first.constants}
    graph.fuse(linear, old, replace(second, constants=constants, attrs=first.attrs, operands=operands))


RULES = (
    transposed_operands,
    joined_projections,
    padded_heads,
    layer_scale,
    squeeze_excite,
    *HALF_BLOCKS,
    attention_on_map,
    linear_gelu,
    linear_residual,
)
NORM_RULES = (
    norm_linear,
    merging_norm,
    patch_embed_norm,
    norm_residual,
)
"""These take the norms that `fold_norms` has left."""


def fuse(network: Network, target: Target) -> Network:
    graph = Fuser(keep_channels_last(network, target), target)
    for fusion in RULES:
        graph.apply(fusion)
    fold_norms(graph)
    for fusion in NORM_RULES:
        graph.apply(fusion)
    fuse_casts(graph)
    fuse_epilogues(graph)
    fuse_quantizers(graph)
    return graph.finish()
