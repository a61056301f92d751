"""Work is counted in calls, and memory in traced bytes. `python -m benchmarks.limits` has the times."""

import cProfile
import pstats
import tracemalloc

import pytest

import pipeline
from benchmarks import limits


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "model.yaml").write_text(text)
        return tmp_path / "model.yaml"

    pipeline.validate(write(limits.flat(2)))  # so that imports are not counted
    return write


def calls_of(action):
    with cProfile.Profile() as profile:
        action()
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("case", limits.REFUSED)
def test_a_config_past_a_limit_is_refused_after_little_work(write, case):
    text, message = limits.REFUSED[case]
    path = write(text())

    def refuse():
        with pytest.raises(pipeline.ConfigError, match=message) as refusal:
            pipeline.validate(path)
        assert len(str(refusal.value)) < 50_000

    assert calls_of(refuse) < 8_000_000  # about as many as 25,000 sound ops take


@pytest.mark.parametrize("make", limits.LARGE.values(), ids=limits.LARGE)
def test_ten_times_the_ops_take_ten_times_the_work(write, make):
    def work(ops):
        path, found = write(make(ops)), []
        calls = calls_of(lambda: found.extend(pipeline.validate(path).network.nodes))
        assert len(found) == ops
        return calls

    assert work(10_000) < 10.2 * work(1_000)


def test_repeats_do_not_copy_the_params(write):
    def peak(params):
        path = write(f"params: {{{', '.join(f'p{i}: 1' for i in range(params))}}}\n" + limits.nested(1, 1_000))
        tracemalloc.start()
        try:
            pipeline.validate(path)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1_000) < 1.5 * peak(1)


def test_repeats_are_counted_exactly(write, monkeypatch):
    entries = 1 + 1 + 6 + 36
    for param in ("0", "$(i)"):
        monkeypatch.setattr("pipeline.config.blocks.MAX_OPS", entries)
        assert len(pipeline.validate(write(limits.nested(2, 6, param))).network.nodes) == 36
        monkeypatch.setattr("pipeline.config.blocks.MAX_OPS", entries - 1)
        with pytest.raises(pipeline.ConfigError, match="ops and blocks"):
            pipeline.validate(write(limits.nested(2, 6, param)))


def test_an_override_that_holds_itself_is_refused(write):
    loop = []
    loop.append(loop)
    with pytest.raises(pipeline.ConfigError, match="nested more than 40"):
        pipeline.validate(write(limits.flat(1)), {"params.a": loop})
