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
    assert homes == {"a": "a", "b": "a", "c": "c", "d": "y"} and buffers == {"a": (spec, 0, 3), "c": (spec, 2, 2)}


def steps_of(choices):
    """Each step adds 1 to an earlier tensor, in a new one or in place, or is a view of it."""
    spec, steps = Spec("float32", (1,)), []
    for index, (kind, back) in enumerate(choices):
        plugin = PluginSpec("", "", (), b"", (), [spec], [spec], [] if kind == "new" else [(0, 0)])
        steps.append(Step(plugin, [str(max(index - back, 0)), str(index + 1)], kind == "view" or None))
    return steps


@settings(max_examples=500)
@given(
    st.lists(st.tuples(st.sampled_from(["new", "in place", "view"]), st.integers(0, 2)), min_size=1, max_size=9),
    st.sets(st.sampled_from("123456789")),
)
def test_sharing_changes_no_input_or_output(choices, wanted):
    steps, expected, memory = steps_of(choices), {"0": 0}, {"0": 0}
    buffers, homes = share_buffers(steps, wanted)
    offsets, _ = place(Lifetime(name, 4, first, last) for name, (_, first, last) in buffers.items())
    where = {name: offsets.get(home, home) for name, home in homes.items()}
    for index, step in enumerate(steps):
        (source, result), added = step.tensors, 0 if step.view else 2**index
        expected[result] = expected[source] + added
        memory[where.get(result, result)] = memory[where.get(source, source)] + added
    assert all(memory[name] == expected[name] for name in {"0", *wanted} & expected.keys())


def test_views_of_an_input_and_into_an_output_need_no_buffer():
    assert share_buffers(steps_of([("view", 0), ("new", 0), ("view", 0)]), ["3"]) == ({}, {"1": "0", "2": "3"})
