"""Damaged files, the config's keys, and the `init` and `explain` commands."""

import numpy as np
import onnx
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import pipeline
from pipeline.accuracy.reference import reference_of
from pipeline.base.dims import Dim
from pipeline.cli import app
from tests.frontends.models import BATCH, config_for, from_text, imported
from tests.harness import ROOT, needs_rtx

MLP = """g (float[batch, 64] x) => (float[batch, 64] y, float[batch, 64] h) {
    ["/fc1/MatMul"] p = MatMul(x, w)  ["/fc1/Add"] h = Add(p, b)  ["/act/Tanh"] t = Tanh(h)
    ["/fc2/MatMul"] y = MatMul(t, w)
}"""


def mlp(folder, text=MLP, **saving):
    return from_text(folder, text, {"w": (64, 64), "b": (64,)}, **saving)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def refusal(config, **overrides):
    with pytest.raises(pipeline.ConfigError) as caught:
        pipeline.validate(config, overrides)
    return str(caught.value)


@settings(max_examples=30)
@given(st.floats(0, 0.995))
def test_a_truncated_file_is_named(tmp_path_factory, share):
    config = config_for(path := mlp(tmp_path_factory.mktemp("cut")))
    content = path.read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    done = command("validate", config)
    assert done.exit_code == 2 and f"cannot read {path}" in done.output and "truncated" in done.output


@settings(max_examples=150)
@given(st.integers(0, 420), st.integers(0, 255))
def test_a_damaged_byte_is_imported_or_refused_cleanly(tmp_path_factory, place, byte):
    config = config_for(path := mlp(tmp_path_factory.mktemp("hit")))
    content = bytearray(path.read_bytes())
    content[place if place < 220 else place - 421] = byte
    path.write_bytes(content)
    assert command("validate", config).exit_code in (0, 2)


def test_external_data(tmp_path):
    path = mlp(tmp_path, save_as_external_data=True, location="w.bin")
    before, data = imported(path).weights.digest, tmp_path / "w.bin"
    data.write_bytes(bytes(data.stat().st_size))
    assert pipeline.validate(tmp_path / "model.yaml").network.weights.digest != before
    data.write_bytes(bytes(100))
    assert f"{data} is truncated" in refusal(tmp_path / "model.yaml")
    data.unlink()
    assert f"{data}, which is missing" in refusal(tmp_path / "model.yaml")


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_stays_in_the_models_folder(tmp_path, way):
    (folder := tmp_path / "model").mkdir()
    config = config_for(path := mlp(folder, save_as_external_data=True, location="w.bin"))
    outside = (folder / "w.bin").rename(tmp_path / "w.bin")
    (folder / "link.bin").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = {"parent": "../w.bin", "link": "link.bin"}.get(
        way, str(outside)
    )
    path.write_bytes(model.SerializeToString())
    assert "outside the model's folder" in refusal(config)


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_external_data_in_the_hugging_face_cache(tmp_path, dtype):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots/main/onnx").mkdir(parents=True)
    weight = np.arange(64 * 64).reshape(64, 64).astype("float32" if dtype == "float" else dtype)
    text = f"g ({dtype}[1, 64] x) => ({dtype}[] y) {{ y = MatMul(x, w) }}"
    path = from_text(snapshot, text, {"w": weight}, save_as_external_data=True, location="model.onnx_data")
    for file, blob in ((path, "3fa1"), (snapshot / "model.onnx_data", "9c0d")):
        file.rename(blobs / blob)
        file.symlink_to(f"../../../blobs/{blob}")
    network, x = pipeline.validate(config_for(path)).network, np.eye(1, 64, dtype="f")
    assert np.array_equal(network.nodes[0].inputs["weight"].read(), weight.T)
    reference, label = reference_of(network)
    assert label == "model.onnx" and np.array_equal(reference(x=x)["y"], weight[:1])

    (blobs / "9c0d").rename(tmp_path / "elsewhere")
    (blobs / "9c0d").symlink_to(tmp_path / "elsewhere")
    assert "outside the model's folder" in refusal(snapshot / "model.yaml")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[bad] y = Unique(x)", "depends on data"),
        (
            """s = Shape<end = 1>(x) n = Squeeze(s) z = Constant<value_int = 0>() k = Constant<value_int = 1>()
            r = Range(z, n, k) [bad] y = Gather<axis = 1>(x, r)""",
            "reads rows 0 to 4 of 4 when batch = 5",
        ),
        ("[bad] y = RandomNormalLike(x)", "random"),
        ("[bad] y = Frobnicate(x)", "ONNX has no op Frobnicate"),
        ("[bad] y = Relu(nothing)", "no node makes the tensor 'nothing'"),
        (
            "s = Constant<value_ints = [2, 2, 2]>() [bad] y = Reshape(x, s)",
            "If the export froze a size inside the model",
        ),
        (
            "k = Constant<value = float[2, 1] {1, 2}>() [bad] y = Max(x, k)",
            "If the export froze a size inside the model",
        ),
    ],
)
def test_a_node_that_cannot_be_imported_is_named(tmp_path, body, message):
    text = refusal(config_for(from_text(tmp_path, f"g (float[batch, 4] x) => (float[] y) {{ {body} }}")))
    assert message in text and "model.onnx" in text and "(op bad)" in text


@pytest.mark.parametrize(("backend", "message"), [("cuda", "Det has no kernel"), ("tensorrt-rtx", "has no Det")])
def test_an_op_that_the_back_end_lacks_is_named(tmp_path, backend, message):
    path = from_text(tmp_path, "g (float[2, 3, 3] x) => (float[] y) { [volume] y = Det(x) }")
    done = command("engine", config_for(path, backend=backend), "--out", tmp_path / "out")
    assert done.exit_code == 2 and message in done.output and "op volume" in done.output


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dims": {}}, "give each dim a number or a range"),
        ({"dims": BATCH | {"bacth": 3}}, "has no dim 'bacth'; did you mean 'batch'"),
        ({"inputs": {"z": {}}}, "has no input 'z'"),
        ({"inputs": {"x": {"dtype": "int32"}}}, "cannot be int32"),
        ({"inputs": {"x": {"shape": ["batch", 32]}}}, "the export froze this input"),
        ({"outputs": ["t"]}, "has no output 't'"),
        ({"overrides": [{"match": "Conv", "precision": "fp32"}]}, "matches no op"),
        ({"ops": [{"name": "y", "op": "relu"}]}, "`onnx` stands in place of `ops`"),
        ({"onnx": "model.pt"}, "is a pickle"),
        ({"onnx": "other.onnx"}, "No such file"),
    ],
)
def test_a_mistake_in_the_config(tmp_path, keys, message):
    assert message in refusal(config_for(mlp(tmp_path), **keys))


def test_an_old_opset_is_refused(tmp_path):
    assert "has opset 6" in refusal(config_for(mlp(tmp_path, opset=6)))


def test_inputs_and_outputs_can_be_changed(tmp_path):
    keys = {"inputs": {"x": {"dtype": "fp16"}}, "outputs": [{"name": "h", "dtype": "bf16"}]}
    network = pipeline.validate(config_for(mlp(tmp_path), **keys)).network
    assert (network.inputs["x"].dtype, [*network.outputs], network.outputs["h"].dtype) == ("float16", ["h"], "bfloat16")
    assert len(network.nodes) == 1


@pytest.mark.parametrize(
    ("match", "expected"),
    [("/fc1/Add", "10 0"), ("/fc*", "10 1"), ("MatMul", "10 1"), ("linear", "10 1"), ("Tanh", "01 0"), ("*", "11 1")],
)
def test_overrides_match_names_and_types(tmp_path, match, expected):
    config = config_for(mlp(tmp_path), precision="fp16", overrides=[{"match": match, "precision": "fp32"}])
    assert [node.precision == "fp32" for node in pipeline.validate(config).network.nodes] == [
        flag == "1" for flag in expected.replace(" ", "")
    ]


@needs_rtx
def test_names_as_exporters_give_them(tmp_path):
    text = """g (float["batch size", 4] "onnx::Add_0", float["batch size", 4] "onnx::Add_1") => (float[] "sum:0") {
        "sum:0" = Add("onnx::Add_0", "onnx::Add_1") }"""
    (folder := tmp_path / "mes modèles #1").mkdir()
    assert command("init", from_text(folder, text), "--out", tmp_path).exit_code == 0
    manifest = pipeline.verify(tmp_path / "model.yaml", {"backend": "tensorrt-rtx"}, tmp_path / "out").manifest
    assert [*manifest.inputs, *manifest.outputs] == ["onnx::Add_0", "onnx::Add_1", "sum:0"]
    assert manifest.outputs["sum:0"].shape == (Dim.named("batch_size"), 4)


def test_a_frozen_batch_is_told_and_kept(tmp_path):
    done = command("init", mlp(tmp_path, MLP.replace("batch", "3")), "--out", tmp_path)
    assert done.exit_code == 0 and "froze the batch size at 3" in done.output
    assert "froze the batch size at 3" in refusal(tmp_path / "model.yaml", dims=BATCH)
    with pytest.raises(pipeline.InputError, match=r"must be \[3, 64\]"):
        pipeline.reference(tmp_path / "model.yaml", {"x": np.zeros((4, 64), "f")})


def test_init_finds_a_batch_that_is_frozen_inside(tmp_path):
    text = "g (float[batch, 4] x) => (float[] y) { s = Constant<value_ints = [2, 2, 2]>() y = Reshape(x, s) }"
    done = command("init", from_text(tmp_path, text), "--out", tmp_path)
    assert "froze the batch size at 2 inside the model" in done.output
    assert yaml.safe_load((tmp_path / "model.yaml").read_text())["dims"] == {"batch": 2}


def test_a_frozen_reshape_that_would_mix_the_samples_is_refused(tmp_path):
    text = "g (float[batch, 4] x) => (float[batch, 4] y) { s = Constant<value_ints = [1, -1]>() y = Reshape(x, s) }"
    assert "declared to start with batch, but the nodes make it [1, batch * 4]" in refusal(
        config_for(from_text(tmp_path, text))
    )


def test_external_data_past_four_gigabytes(tmp_path):
    config = config_for(path := mlp(tmp_path))
    model = onnx.load(path)
    weight = model.graph.initializer[0]
    expected = onnx.numpy_helper.to_array(weight).T
    with (tmp_path / "w.bin").open("wb") as file:
        file.seek(2**32)
        file.write(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, "w.bin", 2**32, len(weight.raw_data))
    weight.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    network = pipeline.validate(config).network
    assert np.array_equal(network.nodes[0].inputs["weight"].read(), expected)


def test_init_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.yaml").write_text("mine")
    done = command("init", mlp(tmp_path).name)
    assert done.exit_code == 2 and "already exists" in done.output and (tmp_path / "model.yaml").read_text() == "mine"


def test_init_leaves_a_config_to_complete(tmp_path):
    done = command("init", from_text(tmp_path, "g (float[2] x) => (float[] y) { y = acme.Op(x) }"), "--out", tmp_path)
    assert done.exit_code == 2 and "custom_ops:" in done.output and (tmp_path / "model.yaml").exists()


def test_explain(tmp_path):
    text = """g (float[batch, 64] x) => (float[] y, float[] p) {
        [fc1] h = MatMul(x, w)  [act1] a = Gelu(h)  [fc2] p = MatMul(a, w)  [act2] b2 = Gelu(p)  [erf] y = Erf(b2) }"""
    config = config_for(mlp(tmp_path, text, opset=20), precision="fp16", impl="plugin", backend="tensorrt")
    done = command("explain", config, "--set", "overrides=[{match: erf, precision: fp32}]")
    lines = [" ".join(line.split()) for line in done.output.splitlines()]
    assert "fc1 linear [batch, 64] fp16 plugin the model's impl is plugin" in lines
    assert "erf Erf [batch, 64] fp32 plugin precision set for this op; the model's impl is plugin" in lines
    assert "fc1 linear linear + gelu" in lines
    assert "fc2 linear + gelu the result of fc2 is used elsewhere too: it is an output of the model" in lines
    assert any(line.startswith("erf gelu its nodes are wired another way") for line in lines)


def test_explain_takes_a_yaml_config():
    done = command("explain", ROOT / "configs/ops/split.yaml")
    assert done.exit_code == 0 and "split" in done.output
