"""Outputs whose length depends on data: how they are verified, stored and returned."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import pipeline
from pipeline.accuracy.cpu import CpuModel
from pipeline.accuracy.judge import Judge
from pipeline.accuracy.limits import limits_for
from pipeline.bundle.bundle import Bundle
from pipeline.runtime.engine import Engine
from pipeline.serving.triton import export_triton
from tests.frontends.models import config_for, from_text
from tests.harness import cli, lower, needs_rtx, noise
from tests.stages.test_faults import inject

DETECTOR = """
g (float[batch, 400, 16] x) => (float[n, 4] boxes, float[n] scores, int64[n, 3] kept) {
  raw = MatMul(x, v)  e = Exp(raw)  all = Mul(e, pixels)
  logits = MatMul(x, w)  p = Sigmoid(logits)  classes = Transpose<perm = [0, 2, 1]>(p)
  kept = NonMaxSuppression<center_point_box = 1>(all, classes, most, iou, least)
  places = Gather<axis = 1>(kept, image_and_box)  boxes = GatherND(all, places)  scores = GatherND(classes, kept)
}"""
MASKED = """
g (float[batch, 400, 16] x) => (float[n] scores, int64[3, n] places) {
  logits = MatMul(x, w)  p = Sigmoid(logits)  mask = Greater(p, least)
  places = NonZero(mask)  kept = Transpose(places)  scores = GatherND(p, kept)
}"""
WEIGHTS = {
    "v": noise((16, 4), scale=0.1),
    "w": noise((16, 3), scale=0.3),
    "pixels": np.array([300, 300, 60, 60], "float32"),
    "most": np.array([400]),
    "iou": np.float32(0.45),
    "least": np.float32(0.7),
    "image_and_box": np.array([0, 2]),
}


def config(folder, graph=DETECTOR, weights=None, **keys):
    return config_for(from_text(folder, graph, WEIGHTS | (weights or {})), precision="fp16", **keys)


def failures(folder, graph, engine_weights=None, fault=None):
    """Judges the fp16 simulation of a model that has other constants, or whose results `fault` changes."""
    (folder / "engine").mkdir(exist_ok=True)
    validated = pipeline.validate(config(folder, graph))
    limits = limits_for(lower(validated.network, "tensorrt-rtx"), validated.config.settings.verify)
    judge, other = Judge(validated.network, limits), pipeline.validate(config(folder / "engine", graph, engine_weights))
    inputs = {"x": noise((5, 400, 16))}
    found = CpuModel(lower(other.network.yielding(judge.choices | other.network.outputs), "tensorrt-rtx"))(**inputs)
    if fault:
        fault(found)
    batch = judge.batch({"batch": 5}, inputs)
    return [result.failure for result in judge.compare(batch, found).values() if result.failure]


@pytest.mark.parametrize("graph", [DETECTOR, MASKED], ids=["nms", "mask"])
def test_near_ties_that_change_the_selection_are_no_error(tmp_path, monkeypatch, graph):
    assert failures(tmp_path, graph) == []
    monkeypatch.setattr(Judge, "_after_ties", lambda *_: (np.inf, {}))
    assert failures(tmp_path, graph)


@pytest.mark.parametrize(
    ("graph", "weights"),
    [
        (DETECTOR, {"iou": np.float32(0.5)}),
        (DETECTOR, {"iou": np.float32(0.4)}),
        (DETECTOR, {"least": np.float32(0.72)}),
        (DETECTOR, {"least": np.float32(0.68)}),
        (DETECTOR, {"most": np.array([30])}),
        (DETECTOR, {"pixels": np.array([300, 300, 60, 70], "float32")}),
        (MASKED, {"least": np.float32(0.71)}),
    ],
)
def test_a_selection_by_other_rules_is_an_error(tmp_path, graph, weights):
    assert failures(tmp_path, graph, weights)


def _rearranged(order):
    def fault(found):
        count = found["count"].item()
        rows = order(np.arange(count))
        for name in ("boxes", "scores", "kept"):
            found[name][: len(rows)], found[name][len(rows) :] = found[name][rows], 0
        found["count"][:] = len(rows)

    return fault


FAULTS = {
    "one is missing": _rearranged(lambda rows: np.delete(rows, 20)),
    "one comes twice": _rearranged(lambda rows: np.insert(rows, 20, 20)),
    "the best comes late": _rearranged(lambda rows: np.r_[rows[1:20], 0, rows[20:]]),
    "the classes are out of order": _rearranged(lambda rows: np.roll(rows, 1)),
    "there are none": _rearranged(lambda rows: rows[:0]),
    "the count is too large": lambda found: found["count"].fill(10**9),
    "the count is negative": lambda found: found["count"].fill(-1),
    "a box is gathered wrongly": lambda found: found["boxes"][5].fill(100),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_an_error(tmp_path, fault):
    assert failures(tmp_path, DETECTOR, fault=FAULTS[fault])


def test_boxes_are_computed_in_float32_from_the_last_layer_on(tmp_path):
    nodes = pipeline.validate(config(tmp_path)).network.nodes
    assert {node.onnx_type for node in nodes if node.precision == "fp32"} == {"Exp", "Mul", "NonMaxSuppression"}


@needs_rtx
def test_verification_names_an_output_of_the_wrong_length(tmp_path, monkeypatch):
    inject(monkeypatch, lambda array: array - 1 if array.shape == (1,) else array)
    with pytest.raises(pipeline.VerificationError, match=r"in 'boxes' .*the shape is \[\d+, 4\], and should be"):
        pipeline.verify(config(tmp_path, backend="tensorrt-rtx", verify={"mend": False}), out=tmp_path / "out")


@needs_rtx
def test_an_empty_selection_proves_nothing(tmp_path):
    with pytest.raises(pipeline.VerificationError, match="is empty in the float32 reference, at every shape"):
        pipeline.verify(
            config(tmp_path, MASKED, {"least": np.float32(2)}, backend="tensorrt-rtx"), out=tmp_path / "out"
        )


@needs_rtx
def test_a_detector_builds_natively_and_is_exported_with_its_true_outputs(tmp_path):
    inputs = {"x": noise((2, 400, 16))}
    np.savez(tmp_path / "data.npz", **inputs, **pipeline.reference(config(tmp_path), inputs))
    path = config(tmp_path, backend="tensorrt-rtx", verify={"data": "data.npz"})
    bundle = pipeline.verify(path, out=tmp_path / "out")
    assert bundle.report.raised == {} and bundle.report.verification.cases[0].label == "your outputs"
    assert str(Bundle.open(bundle.path).manifest.results["boxes"]) == "[count, 4]"

    with pytest.warns(UserWarning, match="not been verified"):
        text = (export_triton(bundle, tmp_path / "repository").model / "config.pbtxt").read_text()
    assert "dims: [-1, 4]" in text and "max_batch_size: 0" in text and '"count"' not in text

    stored = json.loads((bundle.path / "manifest.json").read_text())
    del stored["trimmed"]
    (bundle.path / "manifest.json").write_text(json.dumps(stored))
    with pytest.raises(pipeline.InputError, match="was edited"):
        Bundle.open(bundle.path)


@pytest.fixture(scope="module", params=[DETECTOR, MASKED], ids=["nms", "mask"])
def built(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    bundle = pipeline.verify(config(folder, request.param, backend="cuda"), out=folder / "out")
    assert bundle.manifest.verified == "gpu" and bundle.report.raised == {}
    return bundle


def samples():
    """Returns inputs that select a few entries, and none. Each score is far from a tie."""
    none = np.broadcast_to(np.linalg.lstsq(WEIGHTS["w"].T, np.full(3, -5.0))[0], (2, 400, 16)).astype("float32")
    few = none.copy()
    few[0, 7], few[1, 300] = -none[0, 0] / 3, -none[0, 0] / 2
    return [few, none]


@pytest.mark.gpu
def test_the_engine_and_run_return_the_true_lengths(built, tmp_path):
    engine, session = pipeline.load(built), onnxruntime.InferenceSession(built.path.parent / "model.onnx")
    for x in samples():
        np.savez(tmp_path / "in.npz", x=x)
        assert cli("run", built.path, "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz").returncode == 0
        for found in (engine(x=x), np.load(tmp_path / "out.npz")):
            for ours, theirs in zip(found.values(), session.run(None, {"x": x}), strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=0.01, strict=True)


@pytest.mark.gpu
def test_results_on_the_gpu_have_the_true_lengths(built):
    import torch

    engine = pipeline.load(built)
    for x in [noise((3, 400, 16)), *samples()]:
        expected, on_gpu = engine(x=x), torch.from_numpy(x).cuda()
        for _ in range(6):  # later calls take the graph that reads the input in place
            found = {name: torch.from_dlpack(array).cpu().numpy() for name, array in engine(x=on_gpu).items()}
            np.testing.assert_equal(found, expected)


@pytest.mark.gpu
def test_an_engine_that_cannot_be_captured_is_enqueued_on_each_call(built):
    uncaptured = Engine(replace(built, manifest=replace(built.manifest, synchronizing_op="kept")))
    for x in samples():
        np.testing.assert_equal(uncaptured(x=x), pipeline.load(built)(x=x))
    assert len(uncaptured.time({"x": x}, 1, 3).milliseconds) == 3
