"""`validate` and `explain` say what a back end cannot build, and the pipeline works around what it can."""

import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import pipeline
from pipeline.accuracy.cpu import CpuModel
from pipeline.backends.selection import BACKENDS, within_limits
from pipeline.cli import app
from pipeline.commands.explain import explain
from pipeline.stages.compile import lowered_for
from tests.frontends.models import config_for, from_text
from tests.harness import needs_rtx, noise

WEIGHTS = {"k": [3841], "flat": [-1], "half": np.float32([1, 1, 0.5, 0.5])}
WEIGHTS |= {"sizes": [8, 8], "first": [[0]], "boxes": np.float32([[0, 0, 4, 4]]), "image": [0]}
WEIGHTS |= {"places": np.zeros((1, 1, 64, 64), "int64")}
REFUSED = {
    "y = Det(x)": "TensorRT has no Det; compute it outside the model",
    "i = Cast<to = 6>(x) b = BitwiseNot(i) y = Cast<to = 1>(b)": "TensorRT has no BitwiseNot",
    "q, y, zero = DynamicQuantizeLinear(x)": "TensorRT has no DynamicQuantizeLinear; quantise the model in the QDQ",
    "y = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(x)": "TensorRT has no dilated MaxPool",
    "p, i = MaxPool<kernel_shape = [2, 2]>(x) y = Cast<to = 1>(i)": "does not return indices",
    'y = Resize<mode = "linear", antialias = 1>(x, , half)': "has no antialiasing",
    'y = Resize<keep_aspect_ratio_policy = "not_larger", axes = [2, 3]>(x, , , sizes)': "no keep_aspect",
    'y = Resize<coordinate_transformation_mode = "half_pixel_symmetric">(x, , half)': "no mode half_pixel_symmetric",
    'y = ScatterND<reduction = "add">(x, first, x)': "ScatterND has no reduction 'add'",
    'y = ScatterElements<reduction = "add">(x, places, x)': "ScatterElements has no reduction 'add'",
    "y = RoiAlign(x, boxes, image)": "RoiAlign only as a plugin",
    "f = Reshape(x, flat) y, i = TopK(f, k)": "at most 3840 values, but K reaches 3841",
}
BUILDS = """
import sys, tensorrt_rtx as trt
logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
for path in sys.argv[1:]:
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if parser.parse_from_file(path) and builder.build_serialized_network(network, builder.create_builder_config()):
        print("built", path)
"""


def model(folder, body, dtypes=("float", "float")):
    folder.mkdir(exist_ok=True)
    return from_text(folder, f"g ({dtypes[0]}[1, 1, 64, 64] x) => ({dtypes[1]}[] y) {{ {body} }}", WEIGHTS, opset=19)


@pytest.mark.parametrize("body", REFUSED)
def test_validate_names_the_limit(tmp_path, body):
    with pytest.raises(pipeline.ConfigError, match=REFUSED[body]):
        pipeline.validate(config_for(model(tmp_path, body), backend="tensorrt-rtx"))


@needs_rtx
def test_tensorrt_rtx_has_these_limits(tmp_path):
    paths = [model(tmp_path / str(index), body) for index, body in enumerate(["y = Relu(x)", *REFUSED])]
    done = subprocess.run([sys.executable, "-c", BUILDS, *paths], capture_output=True, text=True, check=True)
    assert [line for line in done.stdout.splitlines() if line.startswith("built")] == [f"built {paths[0]}"]


def test_tensorrt_runs_the_kernel_of_an_op_that_it_has_no_layer_for(tmp_path):
    path = model(tmp_path, "f = Reshape(x, flat) [best] y, i = TopK(f, k)")
    network = pipeline.validate(config_for(path, backend="tensorrt")).network
    assert within_limits(network, BACKENDS["tensorrt"]).nodes[-1].impl == "plugin"
    assert explain(tmp_path / "model.yaml")[0].rows[-1][-1].endswith("at most 3840 values, but K reaches 3841")
    with pytest.raises(pipeline.ConfigError, match="impl: auto would use"):
        pipeline.validate(config_for(path, backend="tensorrt", overrides=[{"match": "best", "impl": "native"}]))


def test_validate_lists_the_back_ends_that_auto_cannot_use(tmp_path):
    done = CliRunner().invoke(app, ["validate", str(config_for(model(tmp_path, "[volume] y = Det(x)")))])
    assert done.exit_code == 0 and "the tensorrt back end cannot build it: TensorRT has no Det" in done.output
    assert "the cuda back end cannot build it: Det has no kernel" in done.output and "(op volume)" in done.output


@pytest.mark.parametrize("backend", ["auto", *BACKENDS])
def test_explain_lists_every_op_when_one_cannot_be_built(tmp_path, backend):
    path = model(tmp_path, "[act] r = Relu(x) [volume] y = Det(r)")
    ops, *_, refused = explain(config_for(path, backend=backend, precision="fp16"))
    assert [(row[0], row[4] == "none") for row in ops.rows] == [("act", False), ("volume", True)]
    assert [row[0] for row in refused.rows] == ["volume"] and "Det" in refused.rows[0][1]


BYTES = """t = Transpose<perm = [0, 1, 3, 2]>(x) s = Add(t, x) three = Constant<value = uint8 {3}>() m = Mul(s, three)
    above = Greater(m, x) flag = Cast<to = 2>(above) f = Cast<to = 1>(flag) i = Cast<to = 7>(f) n = Neg(i)
    wrapped = Cast<to = 2>(n) y = Max(wrapped, m)"""


def test_uint8_between_layers_is_held_as_int32_and_still_wraps(tmp_path):
    validated = pipeline.validate(config_for(model(tmp_path, BYTES, ("uint8", "uint8")), backend="tensorrt-rtx"))
    lowered, x = lowered_for(validated, BACKENDS["tensorrt-rtx"]), noise((1, 1, 64, 64), "uint8")
    assert [name for name, spec in lowered.tensors.items() if spec.dtype == "uint8"] == ["x", "y"]
    scaled = (x.transpose(0, 1, 3, 2) + x) * np.uint8(3)
    assert np.array_equal(CpuModel(lowered)(x=x)["y"], np.where(scaled > x, 255, scaled))


@needs_rtx
def test_tensorrt_rtx_builds_a_network_with_uint8_inside(tmp_path):
    config = config_for(model(tmp_path, BYTES, ("uint8", "uint8")), backend="tensorrt-rtx")
    assert pipeline.verify(config, out=tmp_path / "out").manifest.verified != "no"
