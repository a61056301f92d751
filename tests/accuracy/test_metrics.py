import numpy as np
import pytest

from pipeline.checks.metrics import Limits, compare
from tests.harness import noise

LIMITS = Limits(0.01, 0.999, 1.0)
REFERENCE = noise((400, 10))


def failure(found, reference=REFERENCE):
    return compare(found, reference, LIMITS).failure(LIMITS)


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


def test_zeros_and_integers_must_match():
    zeros, large = np.zeros((2, 3), "float32"), np.array([2**62, 1])
    assert failure(zeros, zeros) is None and failure(zeros + 1e-6, zeros)
    assert failure(large, large) is None and failure(large + np.array([1, 0]), large)


def test_top1_tells_near_ties_from_real_changes():
    reference = np.array([[1, 0.999, 0], [1, 0.5, 0], [1, 0.5, 0]], "float32")
    result = compare(np.array([[0.999, 1, 0], [0.5, 1, 0], [1, 0.5, 0]]), reference, LIMITS, rank=True)
    assert (result.ranked, result.same_top1, result.near_ties) == (3, 1, 1)
