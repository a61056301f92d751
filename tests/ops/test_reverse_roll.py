import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.harness import dynamic, forms, needs_rtx, noise, one_op

DTYPES = ["fp32", "fp16", "bf16", "int8", "int32"]
geometry = given(
    batch=st.sampled_from([1, 2, 33]),
    window=st.integers(1, 7),
    down=st.integers(1, 4),
    across=st.integers(1, 4),
    channels=st.sampled_from([1, 3, 8, 13, 20, 96]),
    shift=st.integers(-40, 40),
)


def merged(windows, size, height, width, shift):
    grid = windows.reshape(-1, height // size, width // size, size, size, windows.shape[-1])
    image = grid.transpose(0, 1, 3, 2, 4, 5).reshape(-1, height, width, windows.shape[-1])
    return np.roll(image, (shift, shift), (1, 2)).reshape(len(image), height * width, -1)


def precision_of(dtype):
    return "fp16" if "int" in dtype else dtype


@forms
@pytest.mark.parametrize("dtype", DTYPES)
@geometry
@example(batch=33, window=7, down=2, across=3, channels=13, shift=-3)
def test_both_directions_are_exact(form, dtype, batch, window, down, across, channels, shift):
    windows = noise((batch * down * across, window * window, channels), dtype)
    tokens = merged(windows, window, down * window, across * window, shift)
    attrs = {"window_size": window, "input_resolution": [down * window, across * window], "shift_size": shift}
    one_op("reverse_roll", [windows], attrs, precision=precision_of(dtype)).check(form, tokens, tolerance=0)
    one_op("window_partition", [tokens], attrs, precision=precision_of(dtype)).check(form, windows, tolerance=0)


def dynamic_map(dtype, batch, height, width):
    """The windows alone do not reveal the map's size; a second input does."""
    windows = noise((batch * height * width // 16, 16, 6), dtype)
    model = one_op(
        "reverse_roll",
        [windows],
        {"window_size": 4, "input_resolution": ["h", "w"], "shift_size": -2},
        precision=precision_of(dtype),
        shapes={"x0": ["batch * (h / 4) * (w / 4)", 16, 6], "like": ["batch", "h", "w"]},
        extra=dynamic(batch=(1, 2, 40), h=(4, 8, 32, 4), w=(4, 16, 32, 4)),
    )
    model.inputs["like"] = noise((batch, height, width))
    return model, merged(windows, 4, height, width, -2)


@forms
@pytest.mark.parametrize("size", [(1, 4, 4), (33, 8, 20), (2, 32, 12)])
def test_height_and_width_reach_it_at_run_time(form, size):
    model, expected = dynamic_map("fp16", *size)
    model.extra["outputs"] = [{"name": "y", "dtype": "float16"}]
    model.check(form, expected, tolerance=0)


@needs_rtx
@pytest.mark.parametrize("dtype", DTYPES)
def test_builds_with_tensorrt_rtx(tmp_path, dtype):
    dynamic_map(dtype, 2, 8, 8)[0].build_with_rtx(tmp_path)
    attrs = {"window_size": 4, "input_resolution": 8, "shift_size": 2}
    one_op("reverse_roll", [noise((8, 16, 6), dtype)], attrs, precision=precision_of(dtype)).build_with_rtx(tmp_path)
