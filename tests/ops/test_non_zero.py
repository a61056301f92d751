import numpy as np
import pytest

from tests.harness import dynamic, forms, needs_rtx, noise, one_op


def check(form, x, **more):
    expected = np.array(np.nonzero(x))
    for misaligned in (False, True) if form == "plugin" else (False,):
        ((coordinates, (count,)),) = one_op("NonZero", [x], **more).results(form, misaligned)
        assert coordinates.shape == (x.ndim, x.size) and not coordinates[:, count:].any()
        np.testing.assert_array_equal(coordinates[:, :count], expected)


@forms
@pytest.mark.parametrize("shape", [(1,), (2048,), (3, 683), (2, 3, 1, 5, 7), (100_003,)])
@pytest.mark.parametrize("cut", [-10, 0.5, 10], ids=["all", "some", "none"])
def test_a_mask(form, shape, cut):
    check(form, noise(shape) > cut)


@forms
def test_dynamic_shapes(form):
    check(form, noise((3, 4, 50)) > 0, shapes={"x0": ["n", 4, "w"]}, extra=dynamic(n=(1, 2, 4), w=(1, 8, 99)))


@forms
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16", "int64"])
def test_numbers(form, dtype):
    x = noise((5, 99), dtype)
    x[noise(x.shape, seed=1) > 0] = 0
    check(form, x)


@forms
def test_tiny_values_and_nan_are_not_zero_in_fp16(form):
    check(form, np.array([1e-20, 0, np.nan, -0.0, -1e-20], "float32"), precision="fp16")


@needs_rtx
def test_builds_natively(tmp_path):
    model = one_op("NonZero", [noise((3, 4)) > 0], shapes={"x0": ["n", 4]}, extra=dynamic(n=(1, 2, 4)))
    model.build_with_rtx(tmp_path)
