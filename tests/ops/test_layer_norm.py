import pytest
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import double, forms, noise, one_op, precisions


@forms
@precisions
@pytest.mark.parametrize("channels", [13, 96, 1000, 8192, 40_008])
@given(rows=st.integers(1, 70), biased=st.booleans())
def test_agrees_with_pytorch(form, precision, channels, rows, biased):
    x, weight = noise((rows, channels), precision), noise((channels,), precision)
    bias = noise((channels,), precision, seed=1) if biased else None
    expected = F.layer_norm(double(x), (channels,), double(weight), double(bias), 1e-3)
    one_op("layer_norm", [x], {"epsilon": 1e-3}, {"weight": weight, "bias": bias}, precision).check(form, expected)


@forms
def test_fp16_takes_large_values_and_zero_rows(form):
    x, weight = noise((9, 96), "fp16", scale=300) + 300, noise((96,), "fp16")
    x[3] = 0
    expected = F.layer_norm(double(x), (96,), double(weight), eps=1e-12)
    one_op("layer_norm", [x], {"epsilon": 1e-12}, {"weight": weight}, "fp16").check(form, expected)
