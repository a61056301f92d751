"""Convolutions as 8-bit plugins, with calibrated ranges and 8-bit maps between them."""

import json

import numpy as np
import pytest
import torch.nn.functional as F

import pipeline
from pipeline.accuracy.cpu import CpuModel
from pipeline.backends.selection import BACKENDS
from pipeline.commands.explain import explain
from pipeline.ops.quantization import round_to
from pipeline.passes.precision import eight_bit_share
from pipeline.stages.compile import calibrated, lowered_for, runnable
from tests.harness import TOLERANCE, Model, double, error_of, many, noise

eight_bits = pytest.mark.parametrize("precision", ["int8", "fp8"])


def resnet(precision, batch=2, sides=(9, 11), width=64):
    """Returns two residual blocks, of which the first has a strided shortcut, and PyTorch's result."""
    ops, weights, values = [], {}, {"x": double(x := noise((batch, 64, *sides), "fp16"))}

    def conv(name, source, outputs, taps, stride=1, relu=True, residual=None):
        shape = (outputs, values[source].shape[1], taps, taps)
        own = {"filter": noise(shape, "fp16", len(ops), np.prod(shape[1:]) ** -0.5), "bias": noise((outputs,), "fp16")}
        weights.update({f"{name}_conv.{slot}": value for slot, value in own.items()})
        attrs = {"strides": stride, "paddings": taps // 2}
        ops.append({"name": f"{name}_conv", "op": "conv2d", "inputs": [source], "attrs": attrs})
        y = F.conv2d(values[source], *map(double, own.values()), stride, taps // 2)
        if residual:
            ops.append({"name": f"{name}_sum", "op": "add", "inputs": [f"{name}_conv", residual]})
            y = y + values[residual]
        ops.extend([{"name": name, "op": "relu"}] * relu)
        values[ops[-1]["name"]] = y.relu() if relu else y

    conv("a", "x", width, 3, stride=2)
    conv("short", "x", 256, 1, stride=2, relu=False)
    conv("b", "a", 256, 1, residual="short_conv")
    conv("c", "b", width, 3)
    conv("y", "c", 256, 3, residual="b")
    return Model(ops, {"x": x}, weights, precision), values["y"]


def lowered(path, keys=None):
    """Lowers as the compile stage does, without running nvcc."""
    validated = pipeline.validate(path, {"backend": "cuda", **(keys or {})})
    source, _ = calibrated(validated, runnable(validated, BACKENDS["cuda"]))
    return source, lowered_for(type(validated)(**vars(validated) | {"network": source}), BACKENDS["cuda"])


@eight_bits
def test_the_maps_between_convolutions_stay_in_8_bits(tmp_path, precision):
    model, expected = resnet(precision)
    source, network = lowered(model.write(tmp_path))
    convolutions = [node for node in network.nodes if node.op.gemm]
    assert [node.result.spec.dtype for node in convolutions] == ["int8", "float16", "int8", "int8", "float16"]
    assert convolutions[-1].inputs["residual"] is convolutions[2].result and eight_bit_share(source) == 1
    assert sorted(name for node in network.nodes for name in node.covers) == sorted(op["name"] for op in model.ops)
    assert 0.003 < error_of(CpuModel(network)(**model.inputs)["y"], expected) < TOLERANCE[precision]


@eight_bits
def test_a_simulated_map_holds_the_bytes_that_a_kernel_would_write(tmp_path, precision):
    model, _ = resnet(precision)
    source, network = lowered(model.write(tmp_path))
    x = model.inputs["x"].astype("float32") * np.geomspace(1e-5, 4, 11, dtype="float32")
    x, first = x.astype("float16"), network.nodes[0].result
    (found,) = CpuModel(network.yielding({first.name: first.spec}))(x=x).values()
    step = np.float32(source.nodes[0].thresholds["x"] / {"int8": 127, "fp8": 448}[precision])
    expected = round_to(x.astype("float32") / step, precision)
    np.testing.assert_array_equal(found.view(expected.dtype).astype(float), expected.astype(float))


@pytest.mark.parametrize(
    "keys",
    [{"calibration": {}}, {"builder.fuse": False}, {"builder.portable": True}, {"builder.architectures": ["sm_89"]}],
)
def test_without_ranges_or_without_the_kernel_they_run_in_fp16(tmp_path, keys):
    source, _ = lowered(resnet("int8")[0].write(tmp_path), keys)
    assert {node.precision for node in source.nodes} == {"fp16"}


def test_a_calibration_file_serves_without_data_only_if_it_has_the_ranges(tmp_path):
    path, alone = resnet("int8")[0].write(tmp_path), {"calibration": {"file": str(tmp_path / "scales.json")}}
    first, _ = lowered(path, {"calibration.file": tmp_path / "scales.json"})
    assert [node.thresholds for node in lowered(path, alone)[0].nodes] == [node.thresholds for node in first.nodes]
    stored = json.loads((tmp_path / "scales.json").read_text())
    del stored["thresholds"]["c_conv/x/int8"]
    (tmp_path / "scales.json").write_text(json.dumps(stored))
    assert eight_bit_share(lowered(path, alone)[0]) == 0


def test_pointwise_convolutions_alone_stay_in_fp16_and_explain_says_so(tmp_path):
    model, _ = resnet("int8")
    model.ops = model.ops[2:3]
    model.weights = {name: value for name, value in model.weights.items() if name.startswith("short")}
    (row,) = explain(model.write(tmp_path, backend="cuda"))[0].rows
    assert "fp16" in row and "no int8 kernel" in row[-1]


@eight_bits
def test_one_that_is_raised_leaves_its_neighbours_in_8_bits(tmp_path, precision):
    model, expected = resnet(precision)
    _, network = lowered(model.write(tmp_path), {"overrides": [{"match": "c_conv", "precision": "fp16"}]})
    assert [node.precision for node in network.nodes if node.op.gemm].count(precision) == 4
    assert error_of(CpuModel(network)(**model.inputs)["y"], expected) < TOLERANCE[precision]


@pytest.mark.gpu
@eight_bits
def test_the_kernels_round_as_the_simulation_does(tmp_path, precision):
    for batch, sides, width in [(1, (1, 3), 64), (2, (9, 11), 192), (many(9, 1), (67, 71), 64)]:
        model, expected = resnet(precision, batch, sides, width)
        simulated = CpuModel(lowered(model.write(tmp_path))[1])(**model.inputs)["y"]
        model.check("plugin", simulated, tolerance=0.7 * error_of(simulated, expected))
