import numpy as np
import pytest
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torchvision.ops import deform_conv2d

from tests.harness import double, dynamic, forms, needs_rtx, noise, one_op, precisions

# Channels, outputs, groups and deformable groups.
CHANNELS = [(3, 5, 1, 1), (6, 4, 2, 3), (5, 5, 5, 1), (48, 20, 2, 3), (128, 300, 1, 2), (72, 270, 1, 1)]
pairs = lambda low, high: st.tuples(st.integers(low, high), st.integers(low, high))  # noqa: E731
convolutions = given(
    batch=st.sampled_from([1, 2, 3]),
    channels=st.sampled_from(CHANNELS),
    sides=pairs(7, 14),
    kernel=pairs(1, 3),
    steps=st.tuples(pairs(1, 3), pairs(0, 2), pairs(1, 3)),
    extras=st.tuples(st.booleans(), st.booleans()),
)
PLAIN = ((1, 1), (1, 1), (1, 1))


def case(op, precision, batch, channels, sides, kernel, steps, extras=(True, True), spoil=lambda offset: offset):
    inputs, outputs, groups, sets = channels
    x, weight = (
        noise((batch, inputs, *sides), precision),
        noise((outputs, inputs // groups, *kernel), precision, scale=0.1),
    )
    bias = noise((outputs,), precision, scale=0.1) if extras[0] else None
    attrs = {"strides": steps[0], "paddings": steps[1], "dilations": steps[2], "groups": groups}
    expected = F.conv2d(double(x), double(weight), double(bias), *steps, groups)
    if op == "conv2d":
        return one_op(op, [x], attrs, {"filter": weight, "bias": bias}, precision), expected
    points = sets * kernel[0] * kernel[1]
    offset = spoil(noise((batch, 2 * points, *expected.shape[2:]), precision, scale=2))
    mask = noise((batch, points, *expected.shape[2:]), precision) if extras[1] else None
    tame = double(offset).nan_to_num(1e4).clamp(-1e4, 1e4)
    expected = deform_conv2d(double(x), tame, double(weight), double(bias), *steps, double(mask))
    attrs |= {"deformable_groups": sets, "im2col_step": 1 + batch}
    return one_op(op, [x, offset, mask][: 2 + extras[1]], attrs, {"filter": weight, "bias": bias}, precision), expected


@forms
@precisions
@pytest.mark.parametrize("op", ["deformable_conv", "conv2d"])
@convolutions
@example(
    batch=33, channels=CHANNELS[3], sides=(9, 12), kernel=(3, 2), steps=((2, 1), (0, 2), (1, 2)), extras=(True, True)
)
@example(batch=2, channels=CHANNELS[4], sides=(12, 10), kernel=(3, 3), steps=PLAIN, extras=(True, False))
@example(
    batch=3, channels=CHANNELS[1], sides=(9, 8), kernel=(2, 3), steps=((2, 3), (1, 0), (2, 1)), extras=(False, True)
)
def test_agrees_with_pytorch(form, precision, op, batch, channels, sides, kernel, steps, extras):
    model, expected = case(op, precision, batch, channels, sides, kernel, steps, extras)
    model.check(form, expected)


@forms
@pytest.mark.parametrize(("outputs", "kernel"), [(64, (3, 3)), (100, (7, 7)), (16, (9, 9))])
def test_other_widths_and_large_kernels(form, outputs, kernel):
    model, expected = case("deformable_conv", "fp16", 2, (16, outputs, 1, 1), (20, 17), kernel, PLAIN)
    model.check(form, expected)


@forms
@pytest.mark.parametrize("op", ["deformable_conv", "conv2d"])
@pytest.mark.parametrize(
    ("batch", "channels", "sides"),
    [(1, (512, 300, 1, 1), (8, 10)), (5, (320, 100, 1, 1), (4, 3)), (3, (76, 270, 1, 1), (6, 6))],
)
def test_small_maps_with_many_channels(form, op, batch, channels, sides):
    model, expected = case(op, "fp16", batch, channels, sides, (3, 3), PLAIN)
    model.check(form, expected)


@forms
@precisions
def test_coordinates_stay_exact_on_a_wide_map(form, precision):
    model, expected = case("deformable_conv", precision, 1, (8, 8, 1, 1), (3, 2100), (3, 3), PLAIN)
    model.check(form, expected)


@forms
@precisions
@pytest.mark.parametrize("channels", [CHANNELS[1], CHANNELS[3]])
def test_wild_offsets_sample_nothing(form, precision, channels):
    def spoil(offset):
        wild = np.resize([np.nan, np.inf, -np.inf, 6e4, -6e4, 3e9, -1e38], offset.flat[::5].shape)
        with np.errstate(over="ignore"):
            offset.flat[::5] = wild.astype(offset.dtype)
        return offset

    model, expected = case("deformable_conv", precision, 2, channels, (8, 9), (3, 3), PLAIN, spoil=spoil)
    model.check(form, expected)


def dynamic_map(op, precision, batch, sides):
    model, expected = case(op, precision, batch, CHANNELS[3], sides, (3, 3), ((2, 1), (1, 1), (1, 1)))
    model.shapes = {
        "x0": ["n", 48, "h", "w"],
        "x1": ["n", 54, "(h + 1) // 2", "w"],
        "x2": ["n", 27, "(h + 1) // 2", "w"],
    }
    model.extra = dynamic(n=(1, 2, 33), h=(1, 8, 20), w=(1, 8, 20))
    return model, expected


@forms
@pytest.mark.parametrize(("batch", "sides"), [(1, (1, 1)), (33, (5, 2)), (2, (20, 13))])
def test_dynamic_batch_height_and_width(form, batch, sides):
    model, expected = dynamic_map("deformable_conv", "fp16", batch, sides)
    model.check(form, expected)


@needs_rtx
@precisions
@pytest.mark.parametrize("op", ["deformable_conv", "conv2d"])
def test_builds_with_tensorrt_rtx(tmp_path, op, precision):
    dynamic_map(op, precision, 2, (8, 8))[0].build_with_rtx(tmp_path)
    case(op, precision, 2, CHANNELS[1], (8, 9), (3, 2), PLAIN, (False, False))[0].build_with_rtx(tmp_path)


@pytest.mark.gpu
def test_the_portable_twin_of_the_hopper_kernel():
    model, expected = case("deformable_conv", "fp16", 3, CHANNELS[4], (12, 10), (3, 3), PLAIN)
    model.extra = {"builder": {"portable": True}}
    model.check("plugin", expected)
