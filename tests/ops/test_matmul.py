import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.harness import dynamic, forms, many, needs_rtx, noise, one_op, precisions

BATCHES = [((), ()), ((3,), ()), ((), (2,)), ((33,), (33,)), ((2, 1), (1, 3)), ((2, 3), (3,))]
sizes = st.sampled_from([1, 5, 16, 33, 144, 272])
products = given(
    batches=st.sampled_from(BATCHES),
    size=st.tuples(sizes, sizes, sizes),
    transposes=st.tuples(st.booleans(), st.booleans()),
    alpha=st.sampled_from([1.0, 0.125, -1.5]),
    as_weight=st.booleans(),
)


def case(dtype, precision, batches, size, transposes, alpha, as_weight, **attrs):
    """The model, and its exact product."""
    m, n, k = size
    x, y = noise((*batches[0], m, k), dtype), noise((*batches[1], k, n), dtype, seed=1)
    product = alpha * (x.astype(np.float64) @ y.astype(np.float64))
    x, y = (np.ascontiguousarray(array.mT) if flag else array for array, flag in zip((x, y), transposes, strict=True))
    attrs |= {"transpose_X": transposes[0], "transpose_y": transposes[1], "alpha": alpha}
    return one_op("matmul", [x] if as_weight else [x, y], attrs, {"y": y} if as_weight else {}, precision), product


@forms
@precisions
@products
@example(batches=BATCHES[4], size=(33, 5, 144), transposes=(True, True), alpha=0.125, as_weight=False)
def test_floating(form, precision, batches, size, transposes, alpha, as_weight):
    model, expected = case(precision, precision, batches, size, transposes, alpha, as_weight)
    model.check(form, expected)


@forms
@products
@example(batches=BATCHES[0], size=(many(3000, 300), 1056, 272), transposes=(False, True), alpha=1.0, as_weight=False)
@example(batches=BATCHES[3], size=(144, 272, 33), transposes=(True, False), alpha=-1.5, as_weight=False)
@example(batches=BATCHES[4], size=(33, 5, 144), transposes=(False, False), alpha=1.0, as_weight=True)
@example(batches=BATCHES[1], size=(5, 33, 5), transposes=(True, False), alpha=1.0, as_weight=True)
def test_int8_is_within_one_step_of_integer_arithmetic(form, batches, size, transposes, alpha, as_weight):
    scales = {"scale_x": 0.02, "scale_y": 0.5, "scale_out": 0.8 * size[2] ** 0.5}
    model, product = case("int8", "int8", batches, size, transposes, alpha, as_weight, **scales)
    expected = np.clip(np.rint(product * 0.01 / scales["scale_out"]), -128, 127)
    for misaligned in (False, True):
        for (found,) in model.results(form, misaligned):
            assert found.dtype == np.int8 and np.abs(found - expected).max() <= 1


@forms
def test_int8_inputs_give_a_floating_result(form):
    model, product = case(
        "int8", "int8", BATCHES[1], (33, 48, 500), (False, False), 2.0, False, scale_x=0.1, scale_y=0.3
    )
    model.check(form, product * 0.03, tolerance=1e-3)


@forms
def test_fixed_scales_quantise_floating_inputs(form):
    model, _ = case("fp16", "int8", BATCHES[0], (33, 48, 100), (False, False), 1.0, False, scale_x=2**-6, scale_y=2**-5)
    x, y = (
        np.clip(np.rint(a.astype(float) / s), -128, 127) * s
        for a, s in zip(model.inputs.values(), (2**-6, 2**-5), strict=True)
    )
    model.check(form, x @ y, tolerance=1e-3)


@forms
@pytest.mark.parametrize("precision", ["int8", "fp8"])
@products
def test_scales_found_from_the_data(form, precision, batches, size, transposes, alpha, as_weight):
    model, expected = case(
        "fp16", precision, batches, (size[0] + 15, size[1] + 15, size[2]), transposes, alpha, as_weight
    )
    model.check(form, expected)


@forms
@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 2e-3), ("fp8", 0.02)])
@pytest.mark.parametrize("depth", [4100, 32_768, 150_528])
def test_a_deep_8_bit_product_of_positive_values(form, precision, tolerance, depth):
    random = np.random.default_rng(depth)
    x, y = (random.uniform(0.4, 0.5, shape).astype("float16") for shape in ((2, 3, depth), (2, depth, 16)))
    shapes = {"x0": [2, 3, "k"], "x1": [2, "k", 16]}
    model = one_op("matmul", [x, y], precision=precision, shapes=shapes, extra=dynamic(k=(16, 64, 150_528)))
    model.check(form, x.astype(float) @ y.astype(float), tolerance=tolerance)


@forms
@pytest.mark.parametrize("depth", [130_816, 131_072, 300_001])
@pytest.mark.parametrize("as_weight", [False, True])
def test_int8_sums_may_pass_the_range_of_int32(form, depth, as_weight):
    x, y = np.full((3, depth), -128, np.int8), np.full((depth, 16), -128, np.int8)
    x[1], x[2, depth // 3 :], y[depth // 2 :, 1::2] = 127, 5, 100
    attrs = {"scale_x": 0.5, "scale_y": 0.25, "scale_out": 20.0 * depth}
    model = one_op("matmul", [x] if as_weight else [x, y], attrs, {"y": y} if as_weight else {}, "int8")
    expected = x.astype(float) @ y.astype(float) * 0.125 / attrs["scale_out"]
    for (found,) in model.results(form):
        assert np.abs(found - expected).max() < 0.6


def dynamic_product(dtype, precision, **attrs):
    model, expected = case(dtype, precision, ((33, 2), (33, 1)), (5, 7, 24), (False, True), 0.5, False, **attrs)
    model.shapes, model.extra = (
        {"x0": ["b", 2, "m", 24], "x1": ["b", 1, "n", 24]},
        dynamic(b=(1, 2, 40), m=(1, 8, 9), n=(1, 8, 9)),
    )
    return model, expected


@forms
def test_dynamic_shapes(form):
    model, expected = dynamic_product("fp16", "fp16")
    model.check(form, expected)


@needs_rtx
@pytest.mark.parametrize(
    ("dtype", "precision", "attrs"),
    [
        *((precision, precision, {}) for precision in ("fp32", "fp16", "bf16")),
        ("fp16", "int8", {}),
        ("int8", "int8", {"scale_x": 0.1, "scale_y": 0.2, "scale_out": 3}),
    ],
)
def test_builds_with_tensorrt_rtx(tmp_path, dtype, precision, attrs):
    dynamic_product(dtype, precision, **attrs)[0].build_with_rtx(tmp_path)
    case(dtype, precision, BATCHES[1], (5, 33, 16), (True, False), 2.0, True, **attrs)[0].build_with_rtx(tmp_path)
