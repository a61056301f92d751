"""The built-in ops. A new op is one file here, listed in OPS."""

from pipeline.ops.base import Op
from pipeline.ops.concat import Concat
from pipeline.ops.conv import Conv2d, DeformableConv
from pipeline.ops.layer_norm import LayerNorm
from pipeline.ops.linear import Linear
from pipeline.ops.matmul import Matmul
from pipeline.ops.mean import Mean
from pipeline.ops.patch_embed import PatchEmbed
from pipeline.ops.patch_merging import PatchMerging
from pipeline.ops.pointwise import Add, Gelu, Mul, Relu, Sigmoid
from pipeline.ops.reshape import Reshape
from pipeline.ops.reverse_roll import ReverseRoll
from pipeline.ops.softmax import Softmax
from pipeline.ops.split import Split
from pipeline.ops.transpose import Transpose
from pipeline.ops.window_attention import WindowAttention
from pipeline.ops.window_partition import WindowPartition

OPS: dict[str, type[Op]] = {
    op.op: op
    for op in (
        Add,
        Concat,
        Conv2d,
        DeformableConv,
        Gelu,
        LayerNorm,
        Linear,
        Matmul,
        Mean,
        Mul,
        PatchEmbed,
        PatchMerging,
        Relu,
        Reshape,
        ReverseRoll,
        Sigmoid,
        Softmax,
        Split,
        Transpose,
        WindowAttention,
        WindowPartition,
    )
}
