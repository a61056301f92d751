from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.accuracy.cases import verification_cases
from pipeline.config.schema import Range
from pipeline.ir.domain import Domain


@st.composite
def spans(draw):
    step, sizes = draw(st.sampled_from([1, 7, 32])), sorted(draw(st.tuples(*[st.integers(1, 300)] * 3)))
    return Range(min=step * sizes[0], opt=step * sizes[1], max=step * sizes[2], multiple_of=step)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from("abc"), spans()), st.integers(0, 99))
def test_every_case_is_in_its_profile_and_none_repeats(profile, seed):
    cases = [case.dims for case in verification_cases(Domain([profile]), seed)]
    assert all(cases.count(dims) == 1 for dims in cases)
    for name, span in profile.items():
        assert {dims[name] for dims in cases} <= set(range(span.min, span.max + 1, span.multiple_of))


def test_square_corners_are_joined_by_oblong_and_odd_sizes():
    side = Range(min=16, opt=64, max=256)
    cases = verification_cases(Domain([{"h": side, "w": side}]), 0)
    assert [case.dims for case in cases if case.label == "corner"] == [{"h": 256, "w": 16}, {"h": 16, "w": 256}]
    odd = [case.dims for case in cases if case.label == "odd"]
    assert len(odd) == 3 and all(dims["h"] % 2 and dims["w"] % 2 and dims["h"] != dims["w"] for dims in odd)
