import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.harness import Model, forms, noise, one_op
from tests.ops.test_reverse_roll import DTYPES, precision_of


@forms
@pytest.mark.parametrize("dtype", DTYPES)
@given(
    shape=st.tuples(*[st.sampled_from([1, 2, 5, 12, 67])] * 3, st.sampled_from([1, 3, 8])),
    perm=st.permutations(range(4)),
)
@example(shape=(2, 68, 3, 132), perm=[2, 3, 0, 1])
@example(shape=(2, 7, 3, 16), perm=[0, 2, 1, 3])
def test_is_exact(form, dtype, shape, perm):
    x = noise(shape, dtype)
    one_op("transpose", [x], {"perm": perm}, precision=precision_of(dtype)).check(form, x.transpose(perm), tolerance=0)


@forms
def test_reshape(form):
    x = noise((4, 6, 5))
    ops = [
        {"name": "a", "op": "reshape", "attrs": {"shape": [0, -1, 3]}},
        {"name": "b", "op": "transpose", "attrs": {"perm": [2, 0, 1]}},
    ]
    Model(ops, {"x": x}).check(form, x.reshape(4, -1, 3).transpose(2, 0, 1), tolerance=0)
