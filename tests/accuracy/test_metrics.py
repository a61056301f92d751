import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.accuracy.limits import limits_of
from pipeline.accuracy.metrics import compare
from pipeline.config.schema import Verify
from tests.harness import noise

FP32, FP16, INT8 = (limits_of(frozenset([name]), "float32", Verify()) for name in ("fp32", "fp16", "int8"))
REFERENCE = noise((400, 10))


def failure(found, reference=REFERENCE, limits=FP16):
    return compare(found, reference, limits).failure


def changed(index, value):
    array = REFERENCE.copy()
    array[index] = value
    return array


def test_close_values_pass_and_far_ones_fail():
    assert failure(REFERENCE * 1.005) is None
    assert "relative error is 0.02" in failure(REFERENCE * 1.02)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_never_passes(value):
    assert "NaN" in failure(changed((3, 3), value))
    assert "NaN" in failure(changed((3, 3), np.nan), changed((3, 3), value))


def test_one_wrong_slot_is_not_averaged_away():
    assert "slot 7 " in failure(changed(7, REFERENCE[7] * 1.15))


def test_a_few_wrong_elements_are_not_averaged_away():
    reference = noise((2, 3, 224, 224))
    found = reference.copy()
    found[1, 2, 223, 220:] = 0
    assert "the error of element [1, 2, 223, 22" in failure(found, reference)


def test_a_long_tail_of_errors_is_no_fault():
    reference = noise((2, 3, 224, 224))
    found = reference + 1e-4 * np.exp(1.6 * noise(reference.shape, seed=1)).clip(max=5e3)
    result = compare(found, reference, FP16)
    assert result.element_error > 0.04 and result.element_limit > 0.5 and result.failure is None


def test_zeros_and_integers_must_match():
    zeros, large = np.zeros((2, 3), "float32"), np.array([2**62, 1])
    assert failure(zeros, zeros) is None and failure(zeros + 1e-6, zeros)
    assert failure(large, large) is None and failure(large + np.array([1, 0]), large) == "1 of 2 integers differ"


def hidden_by(kind, signal):
    """The signal, inside an output whose norm is far larger than its own."""
    array = signal.copy()
    if kind == "offset":
        return array + 1000
    if kind == "offset of each row":
        return array + 1000 * noise((len(array), 1), seed=9)
    if kind == "boxes beside scores":
        array = 0.5 + array / 8
        array[:, :2] = 640 * np.random.default_rng(0).random((len(array), 2))
        return array
    columns, value = {"masked class": (1, -1e4), "mild mask": (1, -100), "most classes masked": (7, -1e4)}[kind]
    array[:, :columns] = value
    return array


@pytest.mark.parametrize(
    "kind", ["offset", "offset of each row", "masked class", "mild mask", "most classes masked", "boxes beside scores"]
)
def test_large_values_do_not_hide_an_error(kind):
    reference, error = hidden_by(kind, REFERENCE), noise(REFERENCE.shape, seed=1)
    assert failure(hidden_by(kind, REFERENCE + 0.05 * error), reference, INT8) is None
    assert "offset and outsized values" in failure(hidden_by(kind, REFERENCE + 0.5 * error), reference, INT8)


def test_an_offset_may_be_rounded_to_the_outputs_own_type():
    limits = limits_of(frozenset(["fp32"]), "float16", Verify())
    assert failure((REFERENCE + 1000).astype("float16"), REFERENCE + 1000, limits) is None


@settings(max_examples=300)
@given(
    st.lists(st.integers(1, 12), max_size=4),
    st.sampled_from([1e-3, 1, 30]),
    st.sampled_from([np.positive, np.tanh, np.square, lambda x: np.maximum(x, 0), lambda x: x * (1 + np.tanh(x))]),
    st.integers(0, 1000),
)
def test_rounding_alone_passes_whatever_the_values(shape, scale, function, seed):
    values = noise(shape, seed=seed, scale=scale)
    rounded = function(values.astype("float16").astype("float32"))
    assert failure(np.asarray(rounded), np.asarray(function(values))) is None
    assert failure(np.asarray(function(values) * np.float32(1 + 2e-7)), np.asarray(function(values)), FP32) is None


@pytest.mark.parametrize("offset", [0, -11, 1000])
def test_top1_tells_near_ties_from_real_changes_at_any_offset(offset):
    reference, found = np.zeros((2, 3, 10), "float32")
    reference[:, :2], found[:, :2] = [[1, 0.999], [1, 0.9], [1, 0.5]], [[0.999, 1], [0.9, 1], [1, 0.5]]
    result = compare(found + offset, reference + offset, FP16, rank=True)
    assert (result.ranked, result.same_top1, result.near_ties) == (3, 1, 1)
