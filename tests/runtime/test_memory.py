import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.base.specs import Spec
from pipeline.bundle.plan import PluginSpec, Step
from pipeline.runtime.launcher import share_buffers
from pipeline.runtime.memory import ALIGNMENT, Lifetime, place


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 9), st.integers(0, 4)), max_size=25))
def test_tensors_alive_together_never_overlap(items):
    lives = [Lifetime(key, size, first, first + length) for key, (size, first, length) in enumerate(items)]
    offsets, total = place(lives)
    assert all(offsets[life.key] % ALIGNMENT == 0 and offsets[life.key] + life.nbytes <= total for life in lives)
    for a, b in itertools.combinations([life for life in lives if life.nbytes], 2):
        apart = offsets[a.key] + a.nbytes <= offsets[b.key] or offsets[b.key] + b.nbytes <= offsets[a.key]
        assert apart or a.last < b.first or b.last < a.first


def test_a_chain_needs_room_for_two():
    assert place(Lifetime(step, 1024, step, step + 1) for step in range(100))[1] == 2048


def test_a_small_tensor_does_not_break_up_the_room_of_large_ones():
    sizes = [4096, 1024, 1024, 4096, 4096]
    lives = [Lifetime(step, size, step, step + 1) for step, size in enumerate(sizes)]
    assert place([Lifetime("early", 1024, 0, 0), *lives])[1] == 8192


def test_an_in_place_result_takes_its_operands_buffer_only_once_that_is_free():
    spec = Spec("float32", (4,))
    plain, in_place = (PluginSpec("", "", (), b"", (), [None, spec], [spec], aliases) for aliases in ([], [(0, 1)]))
    steps = [
        Step(in_place, ["x", "a"]),
        Step(in_place, ["a", "b"]),
        Step(in_place, ["b", "c"]),
        Step(plain, ["b", "d"]),
        Step(in_place, ["d", "y"]),
    ]
    buffers, homes = share_buffers(steps, ["y"])
    assert homes == {"a": "a", "b": "a", "c": "c", "d": "d"} and buffers["a"] == (spec, 0, 3)
