"""Every kernel compiles for other GPUs than Hopper, and each of its launches fits their limits."""

import numpy as np
import pytest

from pipeline.compiler.units import PLUGIN_SRC
from tests.frontends.models import config_for, from_text
from tests.harness import ROOT, noise, one_op
from tests.launches.recording import CARDS, DISTINCT, check_limits, lowered
from tests.ops.test_attention import attention, projections, random_mask
from tests.ops.test_channels_last import PLAIN, case
from tests.ops.test_deformable_attention import operands
from tests.swin import small_swin

ARCHITECTURES = {
    "hopper_convolution": (90,),
    "swin": tuple(card.architecture for card in CARDS.values()),
    "swin_unfused_window_12": (75, 80, 89, 120),  # Hopper's GEMMs are slow to compile, and the other Swins have them
}
SELECTIONS = """
g (float[batch, 3000, 4] boxes, float[batch, 2, 3000] scores, int64[batch, 2, 9] places, float[batch, 2, 9] updates)
=> (float[a, b, c] best, int64[a, b, c] ranks, float[a, b, c] sums, float[a, b, c] scattered, int64[n, 3] kept,
    int64[3, m] nonzero) {
  best, ranks = TopK(scores, k)
  sums = CumSum(scores, axis)
  scattered = ScatterElements<axis = 2>(scores, places, updates)
  kept = NonMaxSuppression(boxes, scores, k, overlap)
  nonzero = NonZero(scores)
}"""
UPSAMPLING = """
g (float[batch, 32, 9, 9] x) => (float[a, b, c, d] y, float[a, b, c, e] peaks) {
  y = ConvTranspose<strides = [2, 2]>(x, filter)
  peaks = ReduceMax(x, last)
}"""


def swin(**sizes):
    return lambda folder: small_swin(folder, **sizes)[0]


def shipped(name):
    return lambda folder: ROOT / f"configs/{name}.yaml"


def convolution(inputs, outputs, groups, kernel):
    return case("fp16", 2, (inputs, outputs, groups), (14, 14), kernel, PLAIN, biased=True, epilogue=True)[0].write


def masked_attention(depth):
    q, k, v = projections("fp16", 2, 197, 197, *[2 * depth] * 3)
    return attention("fp16", {"heads": 2}, q=q, k=k, v=v, mask=random_mask(2, 1, 1, 197)).write


def deformable_attention(folder):
    levels = [(20, 13), (10, 7)]
    arrays = operands("fp16", 2, 100, 8, 32, levels, 2, 4)
    return one_op("deformable_attention", arrays, {"levels": levels}, precision="fp16").write(folder)


def narrow_deformable_conv(folder):
    """Its table of samples is the largest that a convolution keeps in shared memory."""
    arrays = [noise((1, 8, 16, 16), "fp16"), noise((1, 98, 10, 10), "fp16")]
    return one_op("deformable_conv", arrays, weights={"filter": noise((8, 8, 7, 7))}, precision="fp16").write(folder)


def selections(folder):
    constants = {"k": np.array([100]), "axis": np.array(2), "overlap": np.float32(0.5)}
    return config_for(from_text(folder, SELECTIONS, constants), precision="fp16")


def upsampling(folder):
    constants = {"filter": (32, 16, 3, 3), "last": np.array([3])}
    return config_for(from_text(folder, UPSAMPLING, constants), precision="fp16")


NETWORKS = {
    "swin": (swin(embed=96, depths=(2,), heads=(3,)), {}),
    "swin_int8": (swin(embed=96, depths=(2,), heads=(3,)), {"precision": "int8"}),
    "swin_unfused_window_12": (swin(size=96, window=12, depths=(2, 1)), {"builder.fuse": False}),
    "attention_64": (masked_attention(64), {}),
    "attention_128": (masked_attention(128), {}),
    "convolution": (convolution(64, 256, 1, (3, 3)), {}),
    "hopper_convolution": (convolution(64, 256, 1, (3, 3)), {}),
    "stem": (convolution(3, 64, 1, (7, 7)), {}),
    "depthwise": (convolution(96, 96, 96, (7, 7)), {}),
    **{make.__name__: (make, {}) for make in (deformable_attention, narrow_deformable_conv, selections, upsampling)},
    **{name: (shipped(f"ops/{name}"), {}) for name in ("everyday", "matmul", "split")},
    **{name: (shipped(f"custom/{name}"), {}) for name in ("pixel_norm", "top_class")},
}


def test_every_kernel_is_checked_here_or_in_its_own_test(tmp_path_factory):
    networks = [
        lowered(write(tmp_path_factory.mktemp(name)), ARCHITECTURES.get(name, DISTINCT), keys)
        for name, (write, keys) in NETWORKS.items()
    ]
    checked = {node.kernel.source for network in networks for node in network.nodes}
    own_tests = [path for path in ROOT.glob("tests/ops/test_*.py") if "check_limits(" in path.read_text()]
    checked |= {path.stem.removeprefix("test_") for path in own_tests}
    assert checked >= {folder.name for folder in (PLUGIN_SRC / "ops").iterdir()}


@pytest.mark.parametrize("name", NETWORKS)
def test_each_launch_fits(tmp_path, name):
    write, keys = NETWORKS[name]
    check_limits(write(tmp_path), ARCHITECTURES.get(name, DISTINCT), keys)


GREEDY = """
#include "common/device.cuh"

__global__ void greedy(T* y) {
  __shared__ float fixed[1024];
  extern __shared__ float sized[];
  fixed[threadIdx.x] = sized[threadIdx.x] = float(y[threadIdx.x]);
  __syncthreads();
  y[threadIdx.x] = T(fixed[31 - threadIdx.x] + sized[0]);
}

void launch(const Call& call) { enqueue(greedy, {1, 32, 96 << 10}, call.stream, call.y.as<T>()); }
"""


def test_a_launch_that_needs_too_much_is_found(tmp_path):
    """Only its static and dynamic shared memory together exceed the 99 KiB of sm_86."""
    (tmp_path / "greedy.cu").write_text(GREEDY)
    declared = {"source": "greedy.cu", "inputs": {"x": {}}, "outputs": {"y": {"alias": "x"}}}
    config = one_op("greedy", [noise((32,))]).write(tmp_path, custom_ops={"greedy": declared})
    with pytest.raises(AssertionError, match=r"^A10: y \(default\) has 102400 bytes of shared memory$"):
        check_limits(config, (80, 86))
