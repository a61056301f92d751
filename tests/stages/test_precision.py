import json
import tracemalloc

import numpy as np
import onnx
import pytest
import yaml

import pipeline
from pipeline.accuracy.calibration import Histogram
from pipeline.config.schema import Calibration
from pipeline.stages.compile import calibrated
from tests.harness import ROOT, Model, cli, dynamic, lower, needs_rtx, noise
from tests.stages.test_verify import overflowing
from tests.swin import small_swin

NATIVE = {"backend": "tensorrt-rtx", "impl": "native"}


@needs_rtx
@pytest.mark.parametrize(
    ("precision", "stored"), [("int8", onnx.TensorProto.INT8), ("fp8", onnx.TensorProto.FLOAT8E4M3FN)]
)
def test_native_layers_have_the_types_asked_for(tmp_path, precision, stored):
    overrides = [{"match": "*.fc2", "precision": "bf16"}, {"match": "head.fc", "precision": "fp32"}]
    settings = NATIVE | {"precision": precision, "overrides": overrides}
    bundle = pipeline.build(small_swin(tmp_path)[0], settings, tmp_path / "out", check=False)
    graph = onnx.shape_inference.infer_shapes(onnx.load(bundle.path / "network.onnx"), check_type=True).graph
    types = {info.name: info.type.tensor_type.elem_type for info in graph.value_info}
    for op in bundle.manifest.ops:
        nodes = [node for node in graph.node if node.name.startswith(f"{op.name}|")]
        quantized = [types[node.output[0]] for node in nodes if node.op_type == "QuantizeLinear"]
        products = {types[node.input[0]] for node in nodes if node.op_type == "MatMul"}
        if op.name.endswith((".fc2", "head.fc")):
            expected = ("fp32", {1}) if op.name == "head.fc" else ("bf16", {16})
            assert (op.precision, products, quantized) == (*expected, [])
        elif op.op == "linear":
            assert (op.precision, quantized) == (precision, [stored, stored])
        elif op.op != "cast":
            assert (op.precision, quantized) == ("fp16", [])


def test_a_precision_that_the_target_or_the_op_lacks_is_an_error(tmp_path):
    path = overflowing(tmp_path)
    with pytest.raises(pipeline.ConfigError, match="fp8 needs sm_89 or later, but the target is sm_80"):
        pipeline.validate(path, {"precision": "fp8", "builder.architectures": "sm_80"})
    with pytest.raises(pipeline.ConfigError, match="gelu has no int8 form"):
        pipeline.validate(path, {"ops.first.precision": "int8"})
    with pytest.raises(pipeline.ConfigError, match=r"set calibration\.data"):
        pipeline.validate(path, NATIVE | {"precision": "int8"})


@pytest.mark.parametrize("where", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_an_overflow_is_mended_and_the_overrides_can_be_kept(tmp_path, where):
    path = overflowing(tmp_path)
    bundle = pipeline.build(path, {"precision": "fp16"}, tmp_path / "out")
    assert bundle.report.raised == {"grow": "fp32", "shrink": "fp32"}
    assert {op.name: op.precision for op in bundle.manifest.ops}.items() >= {
        "first": "fp16",
        "grow": "fp32",
    }.items()
    kept = yaml.safe_load((bundle.path / "overrides.yaml").read_text())
    assert pipeline.build(path, {"precision": "fp16"} | kept, tmp_path / "again").report.raised == {}
    with pytest.raises(pipeline.VerificationError, match="diverges is grow "):
        pipeline.build(path, {"precision": "fp16", "ops.grow.precision": "fp16"}, tmp_path / "pinned")


def three_layers(folder, samples=8):
    """`b` sees one huge channel, which it ignores, so 8 bits lose the others."""
    boost = np.diag([1e3] + [1] * 31)
    weights = {
        "a.weight": boost,
        "b.weight": noise((32, 32)) * (boost.diagonal() == 1),
        "c.weight": noise((32, 32), seed=1),
    }
    model = Model([{"name": name, "op": "linear"} for name in "abc"], {"x": noise((samples, 32))}, weights, "int8")
    model.shapes, model.extra = {"x": ["n", 32]}, dynamic(n=(1, 16, 32))
    return model.write(folder, backend="cuda")


def test_only_the_sensitive_op_leaves_int8(tmp_path):
    report = pipeline.build(three_layers(tmp_path), out=tmp_path / "out").report
    assert report.raised == {"b": "fp16"} and report.eight_bit_share == pytest.approx(2 / 3)


def thresholds(path, **overrides):
    validated = pipeline.validate(path, NATIVE | overrides)
    return calibrated(validated, lower(validated.network, "tensorrt-rtx"))[1]["thresholds"]


def test_scales_are_kept_until_weights_or_data_change(tmp_path):
    path, file = three_layers(tmp_path), tmp_path / "scales.json"
    first = thresholds(path, **{"calibration.file": file})
    assert first["a/x/int8"] == pytest.approx(np.abs(noise((8, 32))).max())
    stored = json.loads(file.read_text())
    stored["thresholds"]["a/x/int8"] = 7
    file.write_text(json.dumps(stored))
    assert stored["format_version"] == 2 and thresholds(path, **{"calibration.file": file})["a/x/int8"] == 7
    assert thresholds(path, calibration={"file": file})["a/x/int8"] == 7
    stored["thresholds"]["a/x/int8"] = 0
    file.write_text(json.dumps(stored))
    with pytest.raises(pipeline.InputError, match="x of op a has the range 0"):
        thresholds(path, **{"calibration.file": file})
    np.savez(tmp_path / "data.npz", x=2 * noise((8, 32)))
    assert thresholds(path, **{"calibration.file": file})["a/x/int8"] == pytest.approx(2 * first["a/x/int8"])
    np.savez(tmp_path / "data.npz", x=np.zeros((8, 32)))
    with pytest.raises(pipeline.InputError, match="no usable scale"):
        thresholds(path)


def test_the_methods_treat_an_outlier_differently():
    histogram = Histogram()
    histogram.add(np.append(noise((2_000_000,)), np.float32(-40)))
    found = {method: histogram.threshold(Calibration(method=method), "int8") for method in ("max", "percentile", "mse")}
    assert found["max"] == 40 and found["percentile"] == pytest.approx(3.89, rel=0.03) and 4 < found["mse"] < 20


def test_calibration_memory_does_not_grow_with_the_data(tmp_path, monkeypatch):
    monkeypatch.setenv("TRT_PIPELINE_CACHE", str(tmp_path / "cache"))
    peaks = []
    for count in (3, 30, 300):
        model = Model(
            [{"name": "y", "op": "linear"}], {"x": noise((count, 512, 64))}, {"y.weight": noise((8, 64))}, "int8"
        )
        model.shapes = {"x": [1, 512, 64]}
        path = model.write(tmp_path)
        tracemalloc.start()
        thresholds(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


@pytest.mark.parametrize("where", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_compare_prints_each_precision(tmp_path, where):
    done = cli("compare", three_layers(tmp_path), "--precision", "fp16,int8,fp8", cwd=tmp_path)
    assert done.returncode == 0 and [line.split()[0] for line in done.stdout.splitlines()[-3:]] == [
        "fp16",
        "int8",
        "fp8",
    ]
    assert where == "here" or " fp16, which takes" in (tmp_path / "build/model-compare/int8/report.html").read_text()


@needs_rtx
def test_native_int8_swin_t_meets_the_default_budget(tmp_path):
    settings = {"precision": "int8", "backend": "tensorrt-rtx", "dims.batch.max": 32}
    try:
        report = pipeline.verify(ROOT / "configs/swin_native.yaml", settings, tmp_path / "out").report
    except pipeline.MachineError as error:
        pytest.skip(str(error))
    assert max(case.outputs["logits"].relative_error for case in report.verification.cases) <= 0.12
    assert report.eight_bit_share >= 0.5
