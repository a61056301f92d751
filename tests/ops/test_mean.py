from hypothesis import given
from hypothesis import strategies as st

from tests.harness import double, forms, noise, one_op, precisions


@forms
@precisions
@given(
    shape=st.tuples(st.sampled_from([1, 3, 33]), st.sampled_from([1, 7, 49]), st.sampled_from([1, 5, 24, 768])),
    axis=st.sampled_from([0, 1, -1, [1, 2], [0, 1, 2]]),
    keepdims=st.booleans(),
)
def test_agrees_with_pytorch(form, precision, shape, axis, keepdims):
    x = (noise(shape) + 1).astype(noise((), precision).dtype)
    expected = double(x).mean(axis, keepdim=keepdims)
    one_op("mean", [x], {"axis": axis, "keepdims": keepdims}, precision=precision).check(form, expected)
