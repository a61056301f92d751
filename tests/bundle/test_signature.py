import pytest

from pipeline.base.dims import Dim
from pipeline.base.errors import InputError
from pipeline.base.specs import Spec
from pipeline.bundle.records import dump, load
from pipeline.bundle.signature import Signature

N = Dim.named("n")
PROFILES = [
    {"n": {"min": 1, "opt": 2, "max": 8, "multiple_of": 1}},
    {"n": {"min": 4, "opt": 8, "max": 16, "multiple_of": 2}},
]
SIGNATURE = load(Signature, dump(Signature({"a": Spec("float32", (4 * N, 3)), "b": Spec("int32", (N,))}, {}, PROFILES)))


@pytest.mark.parametrize(("n", "profile"), [(1, 0), (7, 0), (8, 1), (16, 1)])
def test_the_profile_with_the_nearest_opt_is_chosen(n, profile):
    assert SIGNATURE.match([(4 * n, 3), (n,)]) == ({"n": n}, profile)


@pytest.mark.parametrize("shapes", [[(9, 3), (2,)], [(8, 3), (3,)], [(8,), (2,)], [(36, 3), (9,)], [(0, 3), (0,)]])
def test_other_shapes_are_refused(shapes):
    with pytest.raises(InputError):
        SIGNATURE.match(shapes)
