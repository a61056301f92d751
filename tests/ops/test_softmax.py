import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from tests.harness import double, forms, noise, one_op, precisions


@forms
@precisions
@given(shape=st.lists(st.sampled_from([1, 3, 8, 49]), min_size=1, max_size=3).map(tuple), axis=st.integers(0, 2))
@example(shape=(5, 20_000), axis=1)
@example(shape=(37, 197), axis=1)
@example(shape=(5, 9001), axis=1)
@example(shape=(3, 300, 21), axis=1)
def test_agrees_with_pytorch(form, precision, shape, axis):
    x, axis = noise(shape, precision, scale=4), axis % len(shape)
    if shape[axis] > 1:
        x.flat[0] = -np.inf
    one_op("softmax", [x], {"axis": axis - len(shape)}, precision=precision).check(form, double(x).softmax(axis))
