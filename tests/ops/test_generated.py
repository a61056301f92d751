"""Generated kernels on the GPU, against PyTorch, with dynamic shapes. test_onnx_nodes.py has each op alone."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.models import Function
from tests.frontends.models import config_for, from_text, from_torch
from tests.harness import TOLERANCE, double, dynamic, error_of, launch_plugins, noise, one_op, precisions

pytestmark = pytest.mark.gpu

# Each step takes and returns a tensor of four axes.
STEPS = [
    lambda x: x * x.sigmoid(),
    lambda x: torch.where(x > 0.25, x, x.tanh() * 0.5),
    lambda x: x + torch.arange(x.shape[3]) / 8,
    lambda x: x - x.mean(3, keepdim=True),
    lambda x: x / (x.pow(2).mean(1, keepdim=True) + 0.5).sqrt(),
    lambda x: x * x.amax((2, 3), keepdim=True).sigmoid(),
    lambda x: x + x.sum((1, 3), keepdim=True) / 64,
    lambda x: x.log_softmax(2) / 2,
    lambda x: F.pad(x, (0, 8, 1, 0), value=0.5),
    lambda x: F.pad(x, (1, 2, 0, 0), "replicate")[..., 1:],
    lambda x: x.flip(2) + x,
    lambda x: torch.full(x.shape[2:], 0.5).triu(1) + x,
    lambda x: x[:, :, ::2],
    lambda x: x[:, :1].expand_as(x) * x,
    lambda x: x.repeat(1, 1, 1, 2),
    lambda x: x.transpose(1, 2),
    lambda x: x.transpose(2, 3).relu(),
    lambda x: x.flatten(1, 2)[:, None],
    lambda x: (x.flatten(2) * 0.5).reshape(x.shape) + x[..., :1],
    lambda x: x + x[:, -1][:, None],
    lambda x: F.max_pool2d(x, 3, 2, 1),
    lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    lambda x: F.interpolate(x, scale_factor=2.0),
    lambda x: F.interpolate(x, scale_factor=(1.0, 2.0), mode="bilinear"),
]


def check(folder, function, shapes, precision="fp32", outputs=("y",)):
    """Exports a function of `[n, C, h, w]`, and compares one engine's plugins with it at each of the shapes."""
    example = noise((2, shapes[0][1], 6, 10))
    path = from_torch(folder, Function(function), {"x": example}, outputs=outputs, axes={0: "n", 2: "h", 3: "w"})
    ranges = {name: (1, 2, max(2, *(shape[axis] for shape in shapes))) for name, axis in (("n", 0), ("h", 2), ("w", 3))}
    config = config_for(path, **dynamic(**ranges), backend="cuda", precision=precision, builder={"tune": False})
    for number, shape in enumerate(shapes):
        x = noise(shape, precision).astype(np.float32)
        expected = function(double(x))
        for found in launch_plugins(config, {"x": x}, misaligned=number == 1):
            for ours, theirs in zip(found, expected if outputs[1:] else [expected], strict=True):
                assert error_of(ours, theirs) <= 2 * TOLERANCE[precision], shape


def random_chain(seed, length=5):
    steps = random.Random(seed).sample(STEPS, length)

    def chain(x):
        results = [x := step(x) for step in steps]
        return results[seed % (length - 1)], results[-1]

    return chain


@pytest.mark.parametrize("seed", range(18))
def test_random_chains_of_ops(tmp_path, seed):
    shapes = [(2, 4, 8, 16), (2, 4, 8, 16), (3, 4, 5, 7), (1, 4, 1, 1), (2, 4, 2, 12)]
    check(tmp_path, random_chain(seed), shapes, ("fp32", "fp16", "bf16")[seed % 3], ("early", "late"))


@precisions
@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.group_norm(x, 2, torch.arange(4).to(x) + 1, torch.ones(4).to(x)).relu(),
        lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda x: F.normalize(x, dim=2),
    ],
    ids=["group", "rms", "columns"],
)
def test_norms_over_short_and_long_rows(tmp_path, norm, precision):
    """The longest rows are cut into parts for several blocks."""
    shapes = [(3, 4, 7, 5), (1, 4, 1, 40_000), (1, 4, 1, 40_000), (1, 4, 9001, 6), (2, 4, 16, 64)]
    check(tmp_path, norm, shapes, precision)


def test_sums_of_squares_do_not_overflow_in_16_bits(tmp_path):
    check(tmp_path, lambda x: (y := x * 1000) * torch.rsqrt(y.pow(2).mean(-1, True)), [(2, 1, 3, 64)], "fp16")


@pytest.mark.parametrize("last", [0, 1])
def test_argmax_breaks_ties_and_finds_nan_across_blocks(last):
    x = np.zeros((3, 70_001), np.float32)
    x[0, [5, 69_000]], x[1, [40_000, 40_001]], x[2] = 1, np.nan, -np.inf
    expected = np.array([69_000, 40_001, 70_000] if last else [5, 40_000, 0])
    attrs = {"axis": 1, "keepdims": 0, "select_last_index": last}
    one_op("ArgMax", [x], attrs).check("plugin", expected, tolerance=0)


def test_integers_stay_exact():
    x = noise((5, 333), "int64") // 1024
    ((found,),) = one_op("ReduceSum", [x], {"axes": [1], "keepdims": 0}).results("plugin")
    np.testing.assert_array_equal(found, x.sum(1))


def test_an_index_outside_the_table_picks_zero():
    table, indices = noise((4, 8)), np.array([3, -4, 4, -5, 2**32 + 1, -(2**63)])
    expected = np.concatenate([table[[3, 0]], np.zeros((4, 8))])
    one_op("Gather", [table, indices]).check("plugin", expected, tolerance=0)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_wild_grid_coordinates_stay_in_bounds(padding):
    x, grid = noise((1, 2, 4, 5)), noise((1, 2, 4, 2))
    grid[0, 0, :, 0] = [np.nan, np.inf, -1e30, 3e9]
    ((found,),) = one_op("GridSample", [x, grid], {"padding_mode": padding}).results("plugin")
    expected = F.grid_sample(double(x), double(grid[:, 1:]), padding_mode=padding, align_corners=False)
    assert error_of(found[:, :, 1:], expected) < 1e-5


@pytest.mark.parametrize("n", [1, 3])
def test_a_part_may_be_empty_at_some_sizes(tmp_path, n):
    text = """g (float[batch, 4] x) => (float[] y) {
        rest = Slice(x, one, end)  negated = Neg(rest)  y = Concat<axis=0>(negated, x) }"""
    x, path = noise((n, 4)), from_text(tmp_path, text, {"one": [1], "end": [99]})
    ((found,),) = launch_plugins(config_for(path, backend="cuda"), {"x": x})
    np.testing.assert_array_equal(found, np.concatenate([-x[1:], x]))
