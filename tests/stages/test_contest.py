"""`backend: auto` where two back ends can run.

Without a GPU, TensorRT-RTX's builder stands in for TensorRT's, verification is simulated, and the times are made up.
"""

import subprocess
import sys

import pytest

import pipeline
from pipeline.backends.selection import BACKENDS
from pipeline.base.logging import quiet
from pipeline.bundle.bundle import Bundle
from pipeline.bundle.report import BackendTrial
from pipeline.config.layers import parse_assignments
from pipeline.report.tables import remarks
from pipeline.runtime import editions
from pipeline.runtime.gpu import Gpu, find_gpu
from pipeline.stages import contest, contest_worker
from pipeline.stages.verifier import Miss, Verifier
from tests.harness import noise, one_op

RTX, HOPPER, ADA = "tensorrt-rtx", Gpu(0, "H200", 90), Gpu(0, "RTX 4090", 89)


@pytest.fixture
def config(tmp_path, monkeypatch):
    (cache := tmp_path / "cache").mkdir()
    monkeypatch.setattr(contest, "cache_dir", lambda _: cache)
    return one_op("gelu", [noise((2, 8))]).write(tmp_path)


@pytest.mark.parametrize(
    ("installed", "gpu", "keys", "expected"),
    [
        (["tensorrt", RTX], ADA, {}, ["tensorrt", "cuda"]),
        ([RTX], ADA, {}, [RTX, "cuda"]),
        (["tensorrt", RTX], "no GPU", {}, [RTX]),
        ([RTX], HOPPER, {}, ["cuda"]),
        ([RTX], HOPPER, {"impl": "native"}, [RTX]),
        (["tensorrt"], ADA, {"impl": "native"}, ["tensorrt"]),
        (["tensorrt"], ADA, {"builder.architectures": "sm_90"}, ["tensorrt"]),
        (["tensorrt"], ADA, {"backend": "tensorrt"}, ["tensorrt"]),
        (["tensorrt"], ADA, {"backend": "cuda"}, ["cuda"]),
    ],
)
def test_both_are_tried_only_if_both_can_run(config, monkeypatch, installed, gpu, keys, expected):
    monkeypatch.setattr(editions, "installed_version", lambda name: "11.0" if name in installed else None)
    for module in ("compile", "contest"):
        monkeypatch.setattr(f"pipeline.stages.{module}.find_gpu", lambda: gpu)
    validated = pipeline.validate(config, keys)
    assert [backend.name for backend in contest.contenders(validated)] == expected
    if len(expected) == 2:
        monkeypatch.setattr(contest, "find_toolchain", raising(pipeline.MachineError("no nvcc")))
        assert [backend.name for backend in contest.contenders(validated)] == expected[:1]


@pytest.mark.parametrize(
    ("tensorrt", "cuda", "kept"),
    [
        (50, 100, "tensorrt"),
        (105, 100, "tensorrt"),
        (105.1, 100, "cuda"),
        (None, 100, "cuda"),
        (900, None, "tensorrt"),
        (None, None, None),
    ],
)
def test_the_faster_is_kept_and_tensorrt_wins_a_tie(tensorrt, cuda, kept):
    assert contest.winner(BackendTrial("tensorrt", tensorrt), BackendTrial("cuda", cuda)) == kept


def raising(error):
    def fail(*_):
        raise error

    return fail


class Rig:
    """Holds contests between TensorRT-RTX and cuda in this process, so that a test can put faults into them."""

    def __init__(self, monkeypatch):
        self.ms, self.built, self.wrong = {RTX: 1.0, "cuda": 2.0}, [], set()
        contenders, check = contest.contenders, Verifier.check

        def both(validated):
            auto = validated.config.settings.backend == "auto"
            return [BACKENDS[RTX], BACKENDS["cuda"]] if auto else contenders(validated)

        def in_process(job):
            with quiet():
                return subprocess.CompletedProcess([], contest_worker.run_trial(job), b"", b"")

        def latency(validated, bundle):
            if isinstance(ms := self.ms[bundle.manifest.backend], Exception):
                raise ms
            return ms

        def checked(verifier, compiled, bundle):
            wrong = compiled.backend.name in self.wrong
            return Miss("it is wrong", mendable=False) if wrong else check(verifier, compiled, bundle)

        def counted(backend, *arguments):
            self.built.append(backend.name)
            builds[backend.name](*arguments)

        builds = {name: BACKENDS[name].build for name in self.ms}
        for name in builds:
            monkeypatch.setattr(type(BACKENDS[name]), "build", counted)
        monkeypatch.setattr("pipeline.stages.compile.find_gpu", lambda: "no GPU")
        monkeypatch.setattr(contest, "contenders", both)
        monkeypatch.setattr(contest, "run_worker", in_process)
        monkeypatch.setattr(contest_worker, "latency", latency)
        monkeypatch.setattr(Verifier, "check", checked)


@pytest.fixture
def rig(monkeypatch):
    if not editions.installed_version(RTX):
        pytest.skip("TensorRT-RTX is not installed")
    return Rig(monkeypatch)


def test_the_winner_is_built_once_reported_and_remembered(config, rig, tmp_path):
    bundle = pipeline.build(config, out=tmp_path / "out")
    bundle.check()
    assert (bundle.manifest.backend, bundle.manifest.verified, rig.built) == (RTX, "simulated", ["cuda", RTX])
    line = f"backend: auto kept {RTX}: {RTX} took 1.000 ms; cuda took 2.000 ms"
    assert line in remarks(bundle.report) and line in (bundle.path / "report.html").read_text()
    assert "backend" not in bundle.report.config

    rig.ms[RTX], written = 3.0, (bundle.path / "report.json").stat().st_mtime_ns
    assert pipeline.build(config, out=bundle.path).report == bundle.report
    assert (bundle.path / "report.json").stat().st_mtime_ns == written and len(rig.built) == 2
    assert pipeline.build(config, {"backend": RTX}, bundle.path).report.backend_choice is None and len(rig.built) == 2
    assert pipeline.build(config, {"verify.seed": 1}, bundle.path).manifest.backend == "cuda"
    assert pipeline.build(config, {"verify.seed": 1}, tmp_path / "other").manifest.backend == "cuda"
    assert rig.built[2:] == ["cuda", RTX, "cuda"]


@pytest.mark.parametrize(
    ("loser", "stage", "code"),
    [(RTX, "build", 1), (RTX, "load", 3), (RTX, "verify", 4), ("cuda", "compile", 3)],
)
def test_one_that_fails_is_reported_and_the_other_is_kept(config, rig, tmp_path, monkeypatch, loser, stage, code):
    rig.ms = {RTX: 2.0, "cuda": 2.0, loser: 1.0}
    if stage == "compile":
        monkeypatch.setattr("pipeline.stages.compile.PluginCache", raising(pipeline.MachineError("it is wrong")))
    elif stage == "build":
        monkeypatch.setattr(type(BACKENDS[loser]), "build", raising(pipeline.PipelineError("it is wrong")))
    elif stage == "load":
        rig.ms[loser] = pipeline.MachineError("it is wrong")
    else:
        rig.wrong = {loser}
    report = pipeline.build(config, out=tmp_path / "out").report
    assert report.backend_choice.kept == report.backend != loser and report.verified == "simulated"
    assert [trial.exit_code for trial in report.backend_choice.trials if trial.backend == loser] == [code]
    assert any(f"{loser} failed (it is wrong" in remark for remark in remarks(report))
    if stage == "build":
        with pytest.raises(pipeline.PipelineError, match="it is wrong"):  # one that is named is never replaced
            pipeline.build(config, {"backend": loser}, tmp_path / "named")


def test_if_both_fail_so_does_the_build_and_the_published_bundle(config, rig, tmp_path):
    pipeline.build(config, {"backend": RTX}, tmp_path / "out")
    rig.wrong = {RTX, "cuda"}
    with pytest.raises(pipeline.VerificationError, match="it is wrong"):
        pipeline.build(config, {"verify.seed": 1}, tmp_path / "out")
    assert Bundle.open(tmp_path / "out").manifest.verified == "failed" and not any((tmp_path / "cache").iterdir())


@pytest.mark.parametrize(
    ("script", "failure"),
    [("import os; os.abort()", "it crashed (SIGABRT)"), ("{}.run", "AttributeError: 'dict' object has no attribute")],
)
def test_a_trial_that_crashes_is_only_a_failure(config, tmp_path, monkeypatch, script, failure):
    monkeypatch.setattr(contest, "worker_command", lambda _: [sys.executable, "-c", script])
    trial = contest._try("cuda", contest.Job(config, {}, tmp_path / "trial"))
    assert trial.ms is None and trial.failure.startswith(failure)


def test_a_trial_in_its_own_process_makes_the_bundle_that_this_one_would(config, tmp_path):
    overrides = parse_assignments(["verify={seed: 3}", "builder.tune=false"])
    trial = contest._try("cuda", contest.Job(config, overrides, tmp_path / "trial"))
    assert trial.ms > 0 if isinstance(find_gpu(), Gpu) else "no GPU" in trial.failure
    written = (tmp_path / "trial/report.json").stat().st_mtime_ns
    bundle = pipeline.verify(config, {**overrides, "backend": "cuda"}, tmp_path / "trial")
    assert (bundle.path / "report.json").stat().st_mtime_ns == written


@pytest.mark.gpu
def test_on_a_gpu_where_a_tensorrt_runs(config, tmp_path):
    if len(backends := contest.contenders(pipeline.validate(config))) == 1:
        pytest.skip("no installed edition of TensorRT runs on this GPU")
    report = pipeline.build(config, out=tmp_path / "out").report
    times = {trial.backend: trial.ms for trial in report.backend_choice.trials}
    assert list(times) == [backend.name for backend in backends] and all(times.values())
    assert report.verified == "gpu" and report.profile.ops and times[report.backend] <= 1.05 * min(times.values())
