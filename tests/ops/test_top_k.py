import numpy as np
import pytest

import pipeline
from tests.frontends.models import config_for, from_text
from tests.harness import dynamic, forms, needs_rtx, noise, one_op, precisions


def check(form, x, k, axis=-1, largest=True, precision="fp32", **more):
    """A stable sort of the values' ranks gives ONNX's order. NumPy ranks NaN above every number."""
    exact = x if x.dtype.kind in "iu" else x.astype("float64")
    ranks = np.unique(exact, return_inverse=True)[1].reshape(x.shape)
    indices = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
    model = one_op("TopK", [x], {"K": [k], "axis": axis, "largest": int(largest)}, None, precision, 2, **more)
    for misaligned in (False, True) if form == "plugin" else (False,):
        ((found_values, found_indices),) = model.results(form, misaligned)
        np.testing.assert_array_equal(found_indices, indices)
        np.testing.assert_array_equal(found_values.astype(exact.dtype), np.take_along_axis(exact, indices, axis))


@forms
@precisions
@pytest.mark.parametrize(("axis", "k", "largest"), [(0, 2, True), (1, 37, False), (-1, 5, True)])
def test_any_axis(form, precision, axis, k, largest):
    shapes, extra = {"x0": ["n", 37, "w"]}, dynamic(n=(2, 2, 4), w=(5, 8, 400))
    check(form, noise((3, 37, 130), precision), k, axis, largest, precision, shapes=shapes, extra=extra)


@forms
@pytest.mark.parametrize(
    ("shape", "k"),
    [
        ((1, 1), 1),
        ((1001, 3), 2),
        ((3, 512), 1),
        ((2, 2048), 2048),
        ((3, 2049), 300),
        ((2, 9100), 100),
        ((2, 10_241), 10_241),
        ((1, 20_000), 5000),
        ((1, 300_007), 300),
    ],
)
def test_short_and_long_rows_with_many_ties(form, shape, k):
    check(form, noise(shape, "fp16"), k, precision="fp16")


@forms
@pytest.mark.parametrize("dtype", ["int32", "int64", "int8", "uint8"])
def test_integers_of_every_magnitude(form, dtype):
    x = noise((2, 2500), dtype)
    x[0, :4] = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).min, np.iinfo(dtype).max
    check(form, x, 2500)
    check(form, x, 7, largest=False)


@pytest.mark.gpu
@pytest.mark.parametrize("largest", [True, False])
def test_nan_is_the_largest_and_both_zeros_are_equal(largest):
    special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-42, -1e-42, 1], "float32")
    check("plugin", np.random.default_rng(0).choice(special, (2, 3000)), 3000, largest=largest)


@needs_rtx
def test_builds_natively_in_bf16(tmp_path):
    one_op("TopK", [noise((2, 50), "bf16")], {"K": [3]}, precision="bf16", outputs=2).build_with_rtx(tmp_path)


@pytest.mark.gpu
def test_k_follows_from_the_dims(tmp_path):
    text = """g (float[batch, n] x) => (float[] y, int64[] i) {
      length = Shape<start = 1>(x)  k = Min(length, most)  y, i = TopK(x, k)
    }"""
    dims = dynamic(batch=(1, 2, 3), n=(1, 50, 5000))
    config = config_for(from_text(tmp_path, text, {"most": np.array([100])}), backend="cuda", precision="fp32", **dims)
    engine = pipeline.load(pipeline.verify(config, out=tmp_path / "out"))
    for length in (7, 4500):
        x = noise((2, length))
        assert np.array_equal(engine(x=x)["i"], np.argsort(-x, kind="stable")[:, :100])
