"""`reference`, `run` and `classify` on photos and arrays, and an ONNX file in place of a config."""

import json

import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.bundle.bundle import Bundle
from tests.classifiers import command
from tests.frontends.models import from_text
from tests.harness import Model, dynamic, noise, one_op

COLOURS = ["red", "green", "blue"]
MEANS = {"name": "y", "op": "mean", "attrs": {"axis": [2, 3]}}


@pytest.fixture(autouse=True)
def paints(tmp_path, monkeypatch):
    """Seven photos of one colour each, in the order of COLOURS."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "paints").mkdir()
    for number in range(7):
        Image.new("RGB", (9, 6), tuple(255 * (number % 3 == n) for n in range(3))).save(f"paints/{number}.png")


def colour_namer(folder, ops=(MEANS,), batch=(2, 4, 4, 2), **keys):
    model = Model(list(ops), {"x": noise((1,))}, shapes={"x": ["n", 3, 4, 4]}, extra=dynamic(n=batch))
    return model.write(folder, **{"images": {"std": 1}, "labels": COLOURS} | keys)


def test_any_number_of_photos_get_their_own_labels(tmp_path):
    path = colour_namer(tmp_path)
    assert command(f"reference {path} --input paints/2.png").stdout.splitlines() == [
        "paints/2.png",
        "   57.6%  blue",
        "   21.2%  red",
        "   21.2%  green",
    ]
    found = pipeline.classify(path, ["paints", Image.new("RGB", (5, 5), "blue")], top=1)
    assert [best.label for (best,) in found] == [*COLOURS, *COLOURS, "red", "blue"]
    assert command(f"reference {path} --input paints/1.png --input paints --output out.npz").stdout == ""
    saved = np.load("out.npz")
    assert saved["y"].argmax(1).tolist() == [1, 0, 1, 2, 0, 1, 2, 0] and saved["photos"][-1] == "paints/6.png"


def test_photos_are_one_batch_if_an_output_has_no_row_for_each(tmp_path):
    path = colour_namer(tmp_path, [MEANS | {"name": "each"}, MEANS | {"attrs": {"axis": 0}}], (1, 2, 7), labels=None)
    assert command(f"reference {path} --input paints --output out.npz").exit_code == 0
    np.testing.assert_allclose(np.load("out.npz")["y"], np.array([3, 2, 2]) / 7, rtol=1e-6)
    assert "n = 8" in command(f"reference {path} --input paints --input paints/0.png").stderr


@pytest.mark.parametrize(
    ("last", "labels", "probability"),
    [
        ("softmax", COLOURS, np.e / (np.e + 2)),
        ("sigmoid", COLOURS, np.e / (np.e + 1)),
        ("relu", {"names": COLOURS, "activation": "sigmoid"}, np.e / (np.e + 1)),
    ],
)
def test_scores_become_probabilities_once(tmp_path, last, labels, probability):
    path = colour_namer(tmp_path, [MEANS, {"name": "z", "op": last}], labels=labels)
    assert pipeline.classify(path, "paints/1.png")[0][0] == ("green", pytest.approx(probability), 1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.txt", "\ufeffred \r\ngreen\r\nblue\r\n\r\n"),
        ("config.json", json.dumps({"id2label": {"2": "blue", "0": "red", "1": "green"}})),
        ("config.json", json.dumps({"label_names": ["n1", "green", "blue"], "label_descriptions": {"n1": "red"}})),
    ],
)
def test_labels_from_a_file(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8")
    assert pipeline.validate(colour_namer(tmp_path, labels=name)).classes.labels == COLOURS


@pytest.mark.parametrize(
    ("keys", "given", "message"),
    [
        ({"labels": ["a", "b"]}, "paints", "labels: 2 labels need a floating output of [rows, 2], but 'y' is [n, 3]"),
        ({"labels": "gap.txt"}, "paints", "line 2 of"),
        ({"images": None}, "paints", "Set `images`"),
        ({}, "lost.jpg", "cannot read the image lost.jpg: No such file"),
        ({}, "gap.txt", "cannot read the image gap.txt"),
        ({}, "paints --input x.npy", "must be the only --input"),
        ({}, "x.npy", "must be [n, 3, 4, 4], but is [3]"),
        ({}, "paints --output paints/0.png", "choose another name"),
    ],
)
def test_bad_input_is_explained(tmp_path, keys, given, message):
    (tmp_path / "gap.txt").write_text("a\n\nb\n")
    np.save("x.npy", np.ones(3))
    done = command(f"reference {colour_namer(tmp_path, **keys)} --input {given}")
    assert done.exit_code == 2 and message in done.stderr


def test_other_outputs_are_summarised_and_nan_gets_no_label(tmp_path):
    np.save("x.npy", np.array([[-1, 3, np.inf], [0, 1, 1]]))
    model = one_op("mean", [noise((2, 3))], {"axis": 0})
    done = command(f"reference {model.write(tmp_path)} --input x.npy")
    assert done.stdout == "y: float32 [3], from -0.5 to 2, mean 0.75, 1 values are NaN or infinite\n"
    done = command(f"reference {one_op('relu', [noise((2, 3))]).write(tmp_path, labels=COLOURS)} --input x.npy")
    assert done.exit_code == 1 and "NaN or infinity" in done.stderr


def test_a_bundle_carries_its_preprocessing_and_its_latest_labels(tmp_path):
    path = colour_namer(tmp_path, [{"name": "y", "op": "reshape", "attrs": {"shape": ["n", 48]}}], backend="cuda")
    for word in ("old", "new"):
        keys = {"labels": [f"{word} {number}" for number in range(48)], "images.mean": [1, 0, 0]}
        pipeline.build(path, keys, "out", check=False)
    path.unlink()
    assert Bundle.open(tmp_path / "out").manifest.preprocessing.mean == (1, 0, 0)
    ((best,),) = pipeline.classify("out", "paints/2.png", top=1, run=lambda x: {"y": x.reshape(len(x), -1)})
    assert best.label == "new 32"


@pytest.mark.gpu
@pytest.mark.parametrize("uint8", [False, True])
def test_run_prints_what_reference_does(tmp_path, uint8):
    path = colour_namer(tmp_path, backend="cuda", images={"mean": [0.1, 0.2, 0.3], "std": 1, "uint8": uint8})
    engine = pipeline.load(pipeline.verify(path, out="out"))
    assert command("run out --input paints").stdout == command(f"reference {path} --input paints").stdout != ""
    assert [row[0].label for row in pipeline.classify(engine, "paints")] == [*COLOURS, *COLOURS, "red"]


def test_an_onnx_file_needs_no_config(tmp_path):
    graph = "g (float[batch, 16] x) => (float[batch, 8] y) { p = MatMul(x, w)  y = Relu(p) }"
    from_text(tmp_path, graph, {"w": (16, 8)})
    done = command("engine model.onnx --set dims.batch.max=9")
    assert done.exit_code == 0 and "batch: 1 to 32" in done.stdout, done.output
    bundle = Bundle.open(tmp_path / "build/model")
    assert bundle.report.verification.reference == "model.onnx" and bundle.manifest.profiles[0]["batch"]["max"] == 9
    assert {op.precision for op in bundle.manifest.ops if op.op == "linear"} == {"fp16"}
    assert pipeline.reference("model.onnx", {"x": noise((3, 16))})["y"].shape == (3, 8) and not [
        *tmp_path.glob("*.yaml")
    ]
    (tmp_path / "model.onnx").write_bytes(b"\xff" * 9)
    assert "is not an ONNX file" in command("engine model.onnx").stderr
