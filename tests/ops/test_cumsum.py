import numpy as np
import pytest

import pipeline
from tests.harness import dynamic, forms, noise, one_op, precisions


def expected(x, axis, exclusive=0, reverse=0):
    x = np.moveaxis(np.flip(x, axis) if reverse else x, axis, 0)
    sums = np.cumsum(np.concatenate([np.zeros_like(x[:1]), x]), 0, x.dtype)
    sums = np.moveaxis(sums[:-1] if exclusive else sums[1:], 0, axis)
    return np.flip(sums, axis) if reverse else sums


@forms
@precisions
@pytest.mark.parametrize(("axis", "exclusive", "reverse"), [(0, 0, 0), (1, 1, 0), (-1, 0, 1), (1, 1, 1)])
def test_any_axis_and_direction(form, precision, axis, exclusive, reverse):
    x, attrs = noise((3, 75, 41), precision), {"axis": axis, "exclusive": exclusive, "reverse": reverse}
    extra = dynamic(n=(1, 2, 4), h=(1, 8, 99))
    model = one_op("CumSum", [x], attrs, precision=precision, shapes={"x0": ["n", "h", 41]}, extra=extra)
    model.check(form, expected(x.astype("float64"), **attrs))


@forms
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1,), 0),
        ((700, 3), 1),
        ((3, 2048), 1),
        ((2, 2049), 1),
        ((100_003,), 0),
        ((2, 4200, 33), 1),
        ((3000, 3), 0),
        ((2, 1_050_001), 1),
    ],
)
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_are_exact_on_short_and_long_lines(form, dtype, shape, axis):
    x = noise(shape, dtype) >> 18
    attrs = {"axis": axis, "exclusive": int(dtype == "int32"), "reverse": int(dtype == "int32")}
    ((found,),) = one_op("CumSum", [x], attrs).results(form)
    np.testing.assert_array_equal(found, expected(x, **attrs))


@forms
def test_fp16_is_added_in_float32(form):
    x = np.ones((1, 5000), "float16")
    one_op("CumSum", [x], {"axis": 1}, precision="fp16").check(form, np.arange(1, 5001)[None], tolerance=5e-4)


@forms
def test_an_infinity_does_not_reach_the_exclusive_sum_before_it(form):
    x = np.array([1, 2, np.inf, 4], "float32")
    ((found,),) = one_op("CumSum", [x], {"axis": 0, "exclusive": 1}).results(form)
    assert found.tolist() == [0, 1, 3, np.inf]


def test_an_axis_outside_the_input_is_refused(tmp_path):
    with pytest.raises(pipeline.ConfigError, match="axis 2 is outside"):
        pipeline.validate(one_op("CumSum", [noise((2, 3))], {"axis": 2}).write(tmp_path))
