import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import forms, noise, one_op, precisions


@forms
@precisions
@given(batch=st.integers(1, 4), down=st.integers(1, 5), across=st.integers(1, 5), channels=st.sampled_from([1, 11, 32]))
def test_is_exact(form, precision, batch, down, across, channels):
    x = noise((batch, 2 * down, 2 * across, channels), precision)
    expected = np.concatenate([x[:, 0::2, 0::2], x[:, 1::2, 0::2], x[:, 0::2, 1::2], x[:, 1::2, 1::2]], -1)
    attrs = {"input_resolution": [2 * down, 2 * across]}
    model = one_op("patch_merging", [x.reshape(batch, -1, channels)], attrs, precision=precision)
    model.check(form, expected.reshape(batch, -1, 4 * channels), tolerance=0)
