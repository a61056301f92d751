import pytest
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from tests.harness import double, forms, noise, one_op, precisions


@forms
@precisions
@pytest.mark.parametrize("epilogue", ["none", "gelu", "residual"])
@given(
    rows=st.sampled_from([1, 49, 130, 777]),
    depth=st.sampled_from([8, 13, 96, 200, 1024]),
    features=st.sampled_from([7, 8, 96, 288, 1000]),
    biased=st.booleans(),
)
@example(rows=20_000, depth=96, features=384, biased=True)  # many tiles for each block
@example(rows=130, depth=200, features=4000, biased=True)  # several panels of columns
def test_agrees_with_pytorch(form, precision, epilogue, rows, depth, features, biased):
    x, weight = noise((2, rows, depth), precision), noise((features, depth), precision, scale=depth**-0.5)
    bias = noise((features,), precision) if biased else None
    residual = [noise((2, rows, features), precision, seed=1)] if epilogue == "residual" else []
    expected = F.linear(double(x), double(weight), double(bias))
    expected = (F.gelu(expected) if epilogue == "gelu" else expected) + sum(map(double, residual))
    attrs = {"activation": "gelu"} if epilogue == "gelu" else {}
    one_op("linear", [x, *residual], attrs, {"weight": weight, "bias": bias}, precision).check(form, expected)
