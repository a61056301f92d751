"""The fused MLP at the edges of its range. tests/passes/test_fusions.py checks it on ordinary values."""

import numpy as np
import pytest

from tests.harness import TOLERANCE, Model, error_of, noise
from tests.passes.test_fusions import transformer_mlp

pytestmark = pytest.mark.gpu


def with_a_huge_hidden_channel(precision, sign):
    """Returns an MLP whose first hidden channel is 96,000 times `sign`, and what it gives if that channel is 0."""
    model, _ = transformer_mlp(precision, 49, 96)
    model.weights["norm.weight"][0], model.weights["norm.bias"][0] = 0, 4
    model.weights["fc1.weight"][:, 0] = model.weights["fc1.weight"][0] = model.weights["fc1.bias"][0] = 0
    ((expected,),) = Model(model.ops, model.inputs, model.weights, "fp32").results("native")
    model.weights["fc1.weight"][0, 0] = sign * 24_000
    return model, expected


@pytest.mark.parametrize("precision", ["fp16", "int8", "fp8"])
def test_a_hidden_value_below_the_range_of_fp16_gives_zero(precision):
    model, expected = with_a_huge_hidden_channel(precision, -1)
    model.check("plugin", expected)


@pytest.mark.parametrize("precision", ["fp16", "int8", "fp8"])
def test_a_hidden_value_above_the_range_of_fp16_is_never_clipped(precision):
    model, expected = with_a_huge_hidden_channel(precision, 1)
    expected = expected + 96_000 * model.weights["fc2.weight"][:, 0].astype(float)
    for (found,) in model.results("plugin"):
        assert not np.isfinite(found).any() or error_of(found, expected) < TOLERANCE[precision]


def test_a_wide_fp8_mlp_of_positive_values():
    channels, hidden = 16_384, 128
    model, _ = transformer_mlp("fp8", 1, 32)
    ones = np.ones(channels, "float16")
    model.inputs = {"x": noise((20, channels), "fp16", scale=0.01)}
    model.weights = {
        "norm.weight": 0 * ones,
        "norm.bias": ones,
        "fc1.weight": np.full((hidden, channels), 2**-11, "float16"),
        "fc2.weight": np.full((channels, hidden), 2**-7, "float16"),
    }
    model.check("plugin", model.inputs["x"].astype(float) + 8, tolerance=5e-3)
