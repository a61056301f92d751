import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import double, forms, noise, one_op, precisions

shapes = st.lists(st.sampled_from([1, 3, 8, 33]), min_size=1, max_size=4).map(tuple)


@forms
@precisions
@pytest.mark.parametrize("op", ["gelu", "relu", "sigmoid"])
@given(shape=shapes)
def test_unary_ops_agree_with_pytorch(form, precision, op, shape):
    x = noise((16, *shape), precision, scale=3)
    one_op(op, [x], precision=precision).check(form, getattr(torch.nn.functional, op)(double(x)))


@forms
@precisions
@pytest.mark.parametrize("op", ["add", "mul"])
@given(shape=shapes, data=st.data(), as_weight=st.booleans())
def test_binary_ops_broadcast(form, precision, op, shape, data, as_weight):
    left, right = (tuple(data.draw(st.sampled_from([size, size, 1])) for size in shape) for _ in range(2))
    x, y = noise(left, precision), noise(right[data.draw(st.integers(0, len(shape))) :], precision, seed=1)
    model = one_op(op, [x], {}, {"y": y}, precision) if as_weight else one_op(op, [x, y], precision=precision)
    model.check(form, getattr(torch, op)(double(x), double(y)))


@pytest.mark.gpu
def test_gelu_is_right_in_its_negative_tail():
    x = np.linspace(-4, -2, 512).astype("float16")
    one_op("gelu", [x], precision="fp16").check("plugin", torch.nn.functional.gelu(double(x)), tolerance=4e-4)


@pytest.mark.gpu
@precisions
@pytest.mark.parametrize("op", ["gelu", "relu", "sigmoid"])
def test_activations_of_infinite_and_huge_values(precision, op):
    dtype = noise((), precision).dtype
    sizes = np.array([np.inf, ml_dtypes.finfo(dtype).max, 3e4, 200, np.nan]).astype(dtype)
    x = np.concatenate([sizes, -sizes])
    expected = np.heaviside(x.astype(float), 0) if op == "sigmoid" else x.astype(float).clip(0)
    for (found,) in one_op(op, [x], precision=precision).results("plugin"):
        np.testing.assert_array_equal(found.astype(float), expected)
