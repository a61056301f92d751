"""Where fp32 passes and nothing is pinned, the search for ops to raise ends in an engine."""

import logging
import time
from dataclasses import replace

import numpy as np
import pytest

import pipeline
from pipeline.accuracy.budget import Search
from pipeline.base import logging as progress
from pipeline.bundle.bundle import read
from pipeline.bundle.report import Report
from pipeline.report.tables import remarks
from pipeline.stages.verifier import Verifier
from tests.frontends.models import config_for, from_text
from tests.harness import RELEASED, Model, dynamic, needs_rtx, noise
from tests.stages.test_faults import inject

RTX = {"backend": "tensorrt-rtx", "precision": "fp16"}


def layers(folder, weights, precision="fp16", data=None, **settings):
    ops = [{"name": name.partition(".")[0], "op": "linear"} for name in weights if name.endswith(".weight")]
    model = Model(ops, {"x": noise((8, 16))}, weights, precision, {"x": ["n", 16]}, dynamic(n=(1, 16, 64)))
    if data is not None:
        np.savez(folder / "mine.npz", x=data)
        settings["verify"] = {"data": "mine.npz"}
    return model.write(folder, backend="cuda", **settings)


def test_the_one_sensitive_op_among_hundreds_is_found_in_few_runs(tmp_path, monkeypatch):
    network = pipeline.validate(layers(tmp_path, {f"op{index}.weight": np.eye(16) for index in range(300)})).network
    search, runs = Search(network, None, None, []), []

    def error(precisions):
        runs.append(precisions)
        return 0.1 if precisions.get("op211") == "fp32" else 5

    monkeypatch.setattr(search, "error", error)
    assert search.raise_ops(0.85) == {"op211": "fp32"} and len(runs) < 50


@needs_rtx
def test_a_residual_stream_that_overflows_is_raised(tmp_path):
    body = " ".join(f"m{i} = MatMul(r{i}, w{i})  r{i + 1} = Add(r{i}, m{i})" for i in range(4))
    graph = f"g (float[batch, 16, 32] r0) => (float[batch, 16, 32] y) {{ {body}  y = LayerNormalization(r4, g) }}"
    weights = {f"w{i}": noise((32, 32), seed=i, scale=4) for i in range(4)} | {"g": (32,)}
    report = pipeline.verify(config_for(from_text(tmp_path, graph, weights), **RTX), out=tmp_path / "out").report
    assert 0 < len(report.raised) < 9


def test_an_overflow_in_one_sample_of_many_is_found_and_raised(tmp_path):
    data = noise((300, 16))
    data[217] *= 3e3
    path = layers(
        tmp_path, {"a.weight": np.eye(16), "b.weight": 100 * np.eye(16), "c.weight": np.eye(16) / 100}, data=data
    )
    assert pipeline.verify(path, out=tmp_path / "out").report.raised.keys() == {"b", "c"}


def test_an_error_that_the_simulation_does_not_show_still_ends_in_an_engine(tmp_path, monkeypatch):
    runner = Verifier._runner

    def rounds_inside_its_kernels(self, compiled, bundle):
        run, exact = runner(self, compiled, bundle), compiled.validated.network.nodes[0].precision == "fp32"
        return run if exact else lambda dims, inputs: {name: y * 1.011 for name, y in run(dims, inputs).items()}

    monkeypatch.setattr(Verifier, "_runner", rounds_inside_its_kernels)
    path = layers(tmp_path, {f"{name}.weight": noise((16, 16), seed=ord(name)) for name in "abc"})
    assert pipeline.verify(path, out=tmp_path / "out").report.raised["a"] == "fp32"


def test_a_masked_class_does_not_let_a_ruined_int8_classifier_through(tmp_path):
    boost = np.diag([300.0] + [1] * 15)
    weights = {"a.weight": boost, "b.weight": noise((10, 16)) * (boost.diagonal() == 1), "b.bias": np.eye(10)[0] * -1e4}
    path = layers(tmp_path, weights, "int8", noise((257, 16)))
    with pytest.raises(pipeline.VerificationError, match="offset and outsized values"):
        pipeline.verify(path, {"verify.mend": False}, tmp_path / "out")
    assert "b" in pipeline.verify(path, out=tmp_path / "out").report.raised


DETECTOR = """
g (float[batch, 3000, 16] x) => (float[batch, 50] scores, float[batch, 50, 4] boxes) {
  logits = MatMul(x, w)  flat = Squeeze(logits, last)  p = Sigmoid(flat)  scores, picked = TopK(p, k)
  all = MatMul(x, v)  column = Unsqueeze(picked, last)  spread = Tile(column, four)
  boxes = GatherElements<axis = 1>(all, spread)
}"""
HEAD = {
    "w": noise((16, 1), scale=0.2),
    "v": (16, 4),
    "last": np.array([2]),
    "k": np.array([50]),
    "four": np.array([1, 1, 4]),
}


@needs_rtx
def test_scores_that_swap_places_in_a_topk_are_no_error(tmp_path):
    report = pipeline.verify(config_for(from_text(tmp_path, DETECTOR, HEAD), **RTX), out=tmp_path / "out").report
    assert report.raised == {}
    assert all(case.outputs["boxes"].relative_error < 2e-3 for case in report.verification.cases)


TWO_STAGES = """
g (float[batch, 1000, 16] x, float[batch, 1000] s0) => (float[batch, 50, 16] y) {
  SCORING
  scores, picked = TopK(s12, k)  column = Unsqueeze(picked, last)  spread = Tile(column, wide)
  chosen = GatherElements<axis = 1>(x, spread)  a = MatMul(chosen, u)  b = Tanh(a)  c = MatMul(b, u)  y = Tanh(c)
}"""


@needs_rtx
def test_a_wrong_choice_raises_only_ops_that_feed_it(tmp_path):
    """Each scoring op rounds the scores by less than a tie, and together they move them by more."""
    steps = [f"[score{n}] s{n + 1} = Add(s{n}, shift{n})" for n in range(12)]
    offsets = np.stack([24 + noise((1000,), seed=n) / 4 for n in range(11)])
    shifts = np.diff(np.pad(offsets, [(1, 1), (0, 0)]), axis=0)  # they add up to zero
    weights = {f"shift{n}": shift for n, shift in enumerate(shifts)}
    weights |= {
        "u": noise((16, 16), scale=0.5),
        "last": np.array([2]),
        "k": np.array([50]),
        "wide": np.array([1, 1, 16]),
    }
    path = config_for(from_text(tmp_path, TWO_STAGES.replace("SCORING", " ".join(steps)), weights), **RTX)
    raised = pipeline.verify(path, out=tmp_path / "out").report.raised
    assert raised and all(name.startswith("score") for name in raised)


@needs_rtx
@pytest.mark.parametrize("fault", [np.flip, lambda picked: picked[:, [0, *range(49)]], lambda picked: picked - 1])
def test_a_wrong_choice_is_still_an_error(tmp_path, monkeypatch, fault):
    graph = "g (float[batch, 300] x) => (int64[batch, 50] picked) { scores, picked = TopK(x, k) }"
    path = config_for(from_text(tmp_path, graph, {"k": np.array([50])}), **RTX)
    assert pipeline.verify(path, out=tmp_path / "right").report.raised == {}
    inject(monkeypatch, fault)
    with pytest.raises(pipeline.VerificationError, match="integers differ"):
        pipeline.verify(path, out=tmp_path / "out")


def test_long_work_shows_progress_when_piped(monkeypatch, capsys, caplog):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.01)
    caplog.set_level(logging.INFO, "pipeline")
    with progress.progress("outer"), progress.progress("measuring", 4) as advance:
        advance()
        printed = ""
        while "measuring: 1 of 4" not in printed:
            time.sleep(0.01)
            printed += capsys.readouterr().err


def test_many_raised_ops_take_one_short_line():
    report = replace(read(Report, RELEASED / "report.json"), not_run={})
    (line,) = remarks(replace(report, raised={f"/model/layer.{i}/MatMul": "fp32" for i in range(500)}))
    assert len(line) < 300 and line.endswith("and 494 more")
