"""The built-in ops. A new op is one file here, listed in OPS."""

from pipeline.ops.base import Op
from pipeline.ops.layer_norm import LayerNorm
from pipeline.ops.linear import Linear
from pipeline.ops.mean import Mean
from pipeline.ops.patch_embed import PatchEmbed
from pipeline.ops.patch_merging import PatchMerging
from pipeline.ops.pointwise import Add, Gelu
from pipeline.ops.reverse_roll import ReverseRoll
from pipeline.ops.window_attention import WindowAttention
from pipeline.ops.window_partition import WindowPartition

OPS: dict[str, type[Op]] = {
    op.op: op
    for op in (
        Add,
        Gelu,
        LayerNorm,
        Linear,
        Mean,
        PatchEmbed,
        PatchMerging,
        ReverseRoll,
        WindowAttention,
        WindowPartition,
    )
}
