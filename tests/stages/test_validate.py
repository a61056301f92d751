import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import pipeline
from pipeline.base.dtypes import numpy_dtype
from tests.harness import ROOT, cli, dynamic, noise, one_op

MISTAKES = """\
precison: fp16
weights: w.npz
dims: {n: {min: 2, opt: 4, max: 8}}
inputs:
  x: {dtype: float32, shape: [n, 16, 6]}
ops:
  - {name: a, op: layernorm, inputs: [x]}
  - {name: b, op: gelu, inputs: [xx]}
  - {name: c, op: linear, inputs: [x], weights: {weight: fc.wieght}}
  - {name: d, op: linear, inputs: [x], weights: {weight: fc.weight}}
  - {name: e, op: mean, inputs: [x], attrs: {axis: 1, keepdim: true}}
  - {name: f, op: gelu, inputs: [g]}
  - {name: g, op: gelu, inputs: [f]}
  - {name: h, op: reverse_roll, inputs: [x], attrs: {window_size: 4, input_resolution: [8, 4]}}
  - {name: i, op: gelu, inputs: [x], impl: native}
  - {name: after, op: gelu, inputs: [a]}
outputs: [after, nothing]
overrides: [{match: "z*", precision: fp32}]
backend: cuda
"""


def test_every_mistake_is_reported_at_once(tmp_path):
    np.savez(tmp_path / "w.npz", **{"fc.weight": np.ones((3, 5))})
    (tmp_path / "bad.yaml").write_text(MISTAKES)
    done = cli("validate", "bad.yaml", cwd=tmp_path)
    expected = [
        ("bad.yaml:1: precison", "did you mean 'precision'"),
        ("bad.yaml:7: ops[0].op", "did you mean 'layer_norm'"),
        ("bad.yaml:8: ops[1].inputs[0]", "did you mean 'x'"),
        ("bad.yaml:9: ops[2].weights.weight", "did you mean 'fc.weight'"),
        ("bad.yaml:10: ops[3].weights.weight", "takes 5 features, but the input [n, 16, 6] has 6"),
        ("bad.yaml:11: ops[4].attrs.keepdim", "did you mean 'keepdims'"),
        ("bad.yaml:12: ops[5].inputs", "a cycle: f needs g needs f"),
        ("bad.yaml:14: ops[7].attrs.input_resolution", "It fails when n = 3"),
        ("bad.yaml:15: ops[8]", "the cuda back end runs only plugins"),
        ("bad.yaml:17: outputs[1]", "unknown tensor 'nothing'"),
        ("bad.yaml:18: overrides[0].match", "matches no op"),
    ]
    assert done.returncode == 2
    for line, (place, message) in zip(done.stderr.splitlines()[1:], expected, strict=True):
        assert line.startswith(place) and message in line


def test_ops_may_come_in_any_order(tmp_path):
    model = one_op("gelu", [noise((3,))])
    model.ops.insert(0, {"name": "z", "op": "gelu", "inputs": ["y"]})
    network = pipeline.validate(model.write(tmp_path, outputs=["z"])).network
    assert [node.name for node in network.nodes] == ["y", "z"]


def test_a_dim_that_no_input_reveals_is_refused(tmp_path):
    model = one_op("gelu", [noise((4,))], shapes={"x0": ["a * b"]}, extra=dynamic(a=(1, 2, 3), b=(1, 2, 3)))
    with pytest.raises(pipeline.ConfigError, match="the dim 'a' cannot be read"):
        pipeline.validate(model.write(tmp_path))


def test_plugins_are_refused_on_tensorrt_rtx(tmp_path):
    with pytest.raises(pipeline.ConfigError, match="TensorRT-RTX takes no plugins"):
        pipeline.validate(one_op("gelu", [noise((4,))]).write(tmp_path, backend="tensorrt-rtx", impl="plugin"))


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_weights_of_any_floating_type(tmp_path, dtype):
    weight = np.array([[1, 2], [3, -4]]).astype(numpy_dtype(dtype))
    path = one_op("linear", [noise((1, 2))], weights={"weight": weight}).write(tmp_path)
    save_file({"weight": weight}, tmp_path / "w.safetensors")
    for file in ("weights.npz", "w.safetensors"):
        result = pipeline.reference(path, {"x0": np.ones((1, 2))}, {"weights": tmp_path / file})
        assert result["y"].tolist() == [[3, -1]]


@pytest.mark.parametrize(
    ("file", "message"), [("w.pt", "as a PyTorch"), ("w.npz", "as an .npz"), ("w.safetensors", "as safetensors")]
)
def test_unreadable_weights(tmp_path, file, message):
    (tmp_path / file).write_bytes(b"not weights")
    with pytest.raises(pipeline.ConfigError, match=message):
        pipeline.validate(one_op("gelu", [noise((4,))]).write(tmp_path, weights=file))


def modules_after(code):
    script = f"import sys, pipeline; {code}; print(*sys.modules)"
    return set(
        subprocess.run(
            [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
        ).stdout.split()
    )


def test_validate_and_the_runtime_import_nothing_slow(tmp_path):
    path = one_op("gelu", [noise((4,))]).write(tmp_path)
    assert not modules_after(f"pipeline.validate({str(path)!r})") & {"onnx", "onnxruntime", "torch", "tensorrt_rtx"}
    assert not modules_after("import pipeline.runtime.engine") & {"pydantic", "onnx", "pipeline.ir", "pipeline.ops"}
