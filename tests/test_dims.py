import contextlib

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pipeline.base.dims import Dim, concrete, evaluate, read, reduced, solve
from pipeline.base.expressions import ExpressionError, compute, dump_size, load_size

DIMS = {name: Dim.named(name) for name in "abc"}
formulas = st.recursive(
    st.sampled_from("abc") | st.integers(-9, 9).map(str),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            ["({} + {})", "({} - {})", "({} * {})", "({} // {})", "({} % {})", "min({}, {})", "max({}, {})"]
        ),
        inner,
        inner,
    ),
    max_leaves=7,
)
values = st.fixed_dictionaries({name: st.integers(1, 50) for name in "abc"})


@settings(max_examples=500)
@given(formulas, values)
def test_symbolic_arithmetic_agrees_with_numbers_and_survives_storage(text, values):
    try:
        expected = compute(text, values)
    except ExpressionError:
        assume(False)
    size = compute(text, DIMS)
    assert evaluate(size, values) == expected
    assert evaluate(load_size(dump_size(size)), values) == expected
    assert evaluate(reduced(size), values) == expected


def test_padding_to_whole_windows_is_reduced_to_one_division():
    side = (DIMS["a"] + 3) // 4
    for _ in range(3):
        side = reduced((side + side % 2) // 2)
    assert reduced(side + (7 - side % 7) % 7) == (DIMS["a"] + 223) // 224 * 7


def test_dims_cancel():
    a, b, _ = DIMS.values()
    assert (a * 64) // 64 - a == 0
    assert (a * (b + 1) * 3) // (b + 1) == 3 * a


@given(values)
def test_dims_are_read_back_from_shapes(values):
    a, b, c = DIMS.values()
    shapes = [(a * b * 4, 7), (2 * b + 3, c * a + b)]
    assert read(solve(shapes), [concrete(shape, values) for shape in shapes]) == values


def test_an_ambiguous_dim_is_not_solved():
    assert solve([(DIMS["a"] * DIMS["b"], DIMS["c"] // 2)]) == {}


@pytest.mark.parametrize(
    "text",
    ["__import__('os')", "a.real", "9**9**9", "'x' * 99", "[1][0]", "(" * 500 + "1" + ")" * 500, "1 // 0", "a > 1"],
)
def test_anything_else_is_refused(text):
    with pytest.raises(ExpressionError):
        compute(text, DIMS)


@settings(max_examples=500)
@given(st.text("ab12 +-*/%()[],.'<=eif", max_size=14))
def test_no_text_raises_another_error(text):
    with contextlib.suppress(ExpressionError):
        assert isinstance(compute(text, DIMS), int | float | str | Dim)
