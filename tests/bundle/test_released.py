"""A bundle, a report and a custom op of format version 1 still work, and give the same results."""

import tarfile
from dataclasses import replace

import numpy as np
import pytest

import pipeline
from pipeline.base.specs import Spec
from pipeline.bundle.bundle import Bundle
from pipeline.bundle.plan import Tuned, Weight
from pipeline.report.diff import Allowance, diff_builds
from pipeline.report.page import write_page
from pipeline.runtime.gpu import get_gpu
from pipeline.runtime.plugins import Call, Plugin, load_library
from pipeline.serving.triton import export_triton
from tests.harness import RELEASED

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.runtime.engine.UnverifiedWarning")


@pytest.fixture
def old(tmp_path):
    with tarfile.open(RELEASED / "bundle.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return Bundle.open(tmp_path / "bundle")


def check_values(engine):
    for batch in (1, 2, 3, 4):
        x = np.arange(batch * 8, dtype="float32").reshape(batch, 8)
        np.testing.assert_array_equal(engine(x=x)["y"], x * np.arange(1, 9) + 0.5)


def test_its_manifest_plan_and_report_are_read_whole(old, tmp_path):
    old.check()
    assert (old.manifest.name, old.manifest.verified, old.manifest.batching.max_batch_size) == (
        "affine",
        "simulated",
        0,
    )
    assert old.manifest.match([(3, 8)]) == ({"batch": 3}, 0)
    (step,) = old.plan.steps
    assert old.plan.weights == [Weight(step.tensors[1], Spec("float32", (8,)), 0)]
    assert old.plan.tuned[1] == Tuned("Test GPU", {"batch": 2}, {"y": "2"})
    assert {result.limit for _, result in old.report.errors()} == {1e-4}
    assert old.report.profile.typical.median_ms == 0.02
    write_page(tmp_path / "page.html", old.report, old.manifest)
    assert "Test GPU" in (tmp_path / "page.html").read_text("utf-8")


def test_its_library_names_tactics_by_their_index(old):
    (step,) = old.plan.steps
    load_library(old.path / "plugins" / step.plugin.library, step.plugin.needs)
    call = Call(Plugin(step.plugin), {"batch": 2})
    assert call.tactic_names() == ["default", "1", "2"]
    with pytest.warns(UserWarning, match="op y has no tactic 3 here"):
        call.use_tactic("3")
    assert call._raw.tactic == 0
    call.use_tactic("2")
    assert call._raw.tactic == 2


def test_its_plan_is_still_read_once_its_manifest_has_been_written_again(old):
    old.write_manifest()
    again = Bundle.open(old.path)
    again.check()
    assert (again.manifest, again.plan.tuned[2].tactics) == (old.manifest, {"y": "1"})


def test_it_is_exported_to_triton(old, tmp_path):
    exported = export_triton(old.path, tmp_path / "models", assume_independent=True)
    served = Bundle.open(exported.model / "1/bundle")
    served.check()
    assert exported.max_batch_size == 4 and served.plan == old.plan


def test_the_custom_op_builds_over_it_and_is_compared_with_its_report(old):
    assert not diff_builds(RELEASED / "report.json", old.path, Allowance(0, 0, 0)).regressions
    (old.path / "notes.txt").write_text("mine")
    new = pipeline.verify(RELEASED / "affine.yaml", out=old.path)
    new.check()
    assert new.manifest.verified != "no" and new.manifest.ops == old.manifest.ops
    assert {str(p.relative_to(new.path)) for p in new.path.rglob("*") if p.is_file()} == {*new.files, "notes.txt"}
    assert (new.path / "weights.bin").read_bytes()[:32] == np.arange(1, 9, dtype="float32").tobytes()
    found = diff_builds(RELEASED / "report.json", new.path, Allowance(8, 5, 25))
    assert found.regressions == ["speed cannot be compared: A was profiled, and B was not"]


@pytest.mark.gpu
def test_it_runs_with_its_tuned_tactics(old, monkeypatch):
    monkeypatch.setattr("pipeline.runtime.engine.get_gpu", lambda index: replace(get_gpu(index), name="Test GPU"))
    engine = pipeline.load(old.path)
    check_values(engine)
    with engine.prepared({"x": np.zeros((2, 8), "float32")}) as (program, *_):
        assert [call._raw.tactic for call in program.calls] == [2]


@pytest.mark.gpu
def test_the_custom_op_runs_when_it_is_compiled_again(tmp_path):
    bundle = pipeline.build(RELEASED / "affine.yaml", out=tmp_path / "out")
    assert bundle.manifest.verified == "gpu"
    check_values(pipeline.load(bundle))
