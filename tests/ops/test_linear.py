import numpy as np
import pytest
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from tests.harness import double, error_of, forms, many, noise, one_op, precisions


@forms
@precisions
@pytest.mark.parametrize("epilogue", ["none", "gelu", "residual"])
@given(
    rows=st.sampled_from([1, 49, 130, 777]),
    depth=st.sampled_from([8, 13, 96, 200, 1024]),
    features=st.sampled_from([7, 8, 96, 288, 1000]),
    biased=st.booleans(),
)
@example(rows=many(20_000, 3000), depth=96, features=384, biased=True)  # many tiles for each block
@example(rows=130, depth=200, features=many(4000, 1000), biased=True)  # several panels of columns
@example(rows=35, depth=1528, features=40, biased=True)  # four blocks share a tile's depth
def test_agrees_with_pytorch(form, precision, epilogue, rows, depth, features, biased):
    x, weight = noise((2, rows, depth), precision), noise((features, depth), precision, scale=depth**-0.5)
    bias = noise((features,), precision) if biased else None
    residual = [noise((2, rows, features), precision, seed=1)] if epilogue == "residual" else []
    expected = F.linear(double(x), double(weight), double(bias))
    expected = (F.gelu(expected) if epilogue == "gelu" else expected) + sum(map(double, residual))
    attrs = {"activation": "gelu"} if epilogue == "gelu" else {}
    one_op("linear", [x, *residual], attrs, {"weight": weight, "bias": bias}, precision).check(form, expected)


@forms
@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("epilogue", ["gelu", "residual"])
@given(
    rows=st.sampled_from([9, 130, 777]), depth=st.sampled_from([13, 96, 1024]), features=st.sampled_from([7, 96, 1000])
)
@example(rows=many(9000, 300), depth=200, features=384)
@example(rows=50, depth=800, features=72)  # few enough rows for one launch
@example(rows=70, depth=3000, features=40)  # four blocks share a tile's depth
def test_in_8_bits(form, precision, epilogue, rows, depth, features):
    x, weight = noise((rows, depth), "fp16"), noise((features, depth), "fp16", scale=depth**-0.5)
    bias, residual = noise((features,), "fp16"), [noise((rows, features), "fp16", 1)] * (epilogue == "residual")
    expected = F.linear(double(x), double(weight), double(bias))
    expected = F.gelu(expected) if epilogue == "gelu" else expected + double(residual[0])
    attrs = {"activation": "gelu"} if epilogue == "gelu" else {}
    one_op("linear", [x, *residual], attrs, {"weight": weight, "bias": bias}, precision).check(form, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_each_token_has_its_own_scale_and_nan_stays_nan(precision):
    x, weight = noise((6, 96), "fp16") * np.float16([[1e-3], [1], [1e3], [0], [1], [1]]), noise((96, 96), "fp16")
    x[4, 7] = np.nan
    for (found,) in one_op("linear", [x], {"activation": "gelu"}, {"weight": weight}, precision).results("plugin"):
        expected = F.gelu(double(x) @ double(weight).T)
        assert all(error_of(found[row], expected[row]) < 0.08 for row in (0, 1, 2, 3, 5))
        assert np.isnan(found[4]).all()


@forms
@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 2e-3), ("fp8", 0.02)])
@pytest.mark.parametrize("portable", [False, True])
def test_a_deep_8_bit_layer_of_positive_values(form, precision, tolerance, portable):
    random = np.random.default_rng(0)
    x, weight = (random.uniform(0.4, 0.5, (rows, 150_528)).astype("float16") for rows in (5, 24))
    bias, residual = noise((24,), "fp16", scale=3000), noise((5, 24), "fp16", scale=3000)
    model = one_op("linear", [x, residual], {}, {"weight": weight, "bias": bias}, precision)
    model.extra = {"builder": {"portable": portable}}
    model.check(form, F.linear(double(x), double(weight), double(bias)) + double(residual), tolerance=tolerance)


@pytest.mark.gpu
@precisions
def test_the_fused_gelu_of_infinite_and_huge_sums(precision):
    x = np.zeros((6, 16), noise((), precision).dtype)
    x[:, 0] = [np.inf, -np.inf, 3e4, -3e4, np.nan, 0]
    model = one_op("linear", [x], {"activation": "gelu"}, {"weight": np.ones((8, 16), x.dtype)}, precision)
    for (found,) in model.results("plugin"):
        np.testing.assert_array_equal(found.astype(float), np.tile(x[:, :1].astype(float).clip(0), 8))
