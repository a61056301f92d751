import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.harness import dynamic, forms, needs_rtx, noise, one_op
from tests.ops.test_reverse_roll import DTYPES, precision_of

others = st.lists(st.sampled_from([1, 2, 3, 8, 33]), max_size=3)
lengths = st.sampled_from([1, 2, 7, 9, 16, 24, 101])


@forms
@pytest.mark.parametrize("dtype", DTYPES)
@given(others=others, sections=st.tuples(lengths, lengths, lengths), axis=st.integers(0, 3), negative=st.booleans())
@example(others=[33, 101], sections=(19, 101, 17), axis=2, negative=True)
@example(others=[700], sections=(16, 48, 32), axis=1, negative=False)
@example(others=[999], sections=(1, 2, 1), axis=1, negative=False)
def test_split_and_concat_are_exact(form, dtype, others, sections, axis, negative):
    axis = min(axis, len(others))
    x = noise((*others[:axis], sum(sections), *others[axis:]), dtype)
    parts = np.split(x, np.cumsum(sections)[:-1], axis)
    axis, precision = axis - x.ndim * negative, precision_of(dtype)
    attrs = {"axis": axis, "sections": [sections[0], -1 if negative else sections[1], sections[2]]}
    one_op("split", [x], attrs, precision=precision, outputs=3).check(form, *parts, tolerance=0)
    one_op("concat", parts, {"axis": axis}, precision=precision).check(form, x, tolerance=0)


@forms
def test_many_outputs(form):
    x = noise((5, 300, 3), "fp16")
    one_op("split", [x], {"axis": 1, "num": 100}, precision="fp16", outputs=100).check(
        form, *np.split(x, 100, 1), tolerance=0
    )


def dynamic_axis(dtype, batch, third, attrs):
    x = noise((batch, 3 * third, 5), dtype)
    extra = dynamic(batch=(1, 2, 40), n=(2, 4, 50))
    return x, one_op(
        "split",
        [x],
        {"axis": 1, **attrs},
        {},
        precision_of(dtype),
        3,
        shapes={"x0": ["batch", "3 * n", 5]},
        extra=extra,
    )


@forms
@pytest.mark.parametrize(("batch", "third"), [(1, 2), (33, 17)])
def test_the_axis_may_be_dynamic(form, batch, third):
    for attrs, cuts in (({"num": 3}, 3), ({"sections": [2, -1, "n"]}, [2, 2 * third])):
        x, model = dynamic_axis("fp16", batch, third, attrs)
        model.check(form, *np.split(x, cuts, 1), tolerance=0)


@needs_rtx
@pytest.mark.parametrize("dtype", [*DTYPES, "uint8"])
def test_builds_with_tensorrt_rtx(tmp_path, dtype):
    dynamic_axis(dtype, 2, 4, {"sections": [2, -1, "n"]})[1].build_with_rtx(tmp_path)
    one_op("split", [noise((4, 6), dtype)], {"num": 2}, precision=precision_of(dtype), outputs=2).build_with_rtx(
        tmp_path
    )
