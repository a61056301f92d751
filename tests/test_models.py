"""The tiny form of each architecture in benchmarks/models.py goes through `init` and is built, with no edits."""

import numpy as np
import pytest
import torch

import pipeline
from benchmarks.models import ARCHITECTURES, build
from pipeline.accuracy.cpu import CpuModel
from pipeline.commands.initialize import init
from pipeline.passes.precision import float32_reference
from tests.harness import ROOT, error_of, lower, needs_rtx

EXPORTS = [*((name, "torchscript") for name in ARCHITECTURES), ("vit", "dynamo"), ("bert", "dynamo")]
SMALL_IMAGES = {"min": 64, "opt": 96, "max": 128, "multiple_of": 32}
"""The float32 reference would take minutes at the sizes that `init` chooses."""
each_export = pytest.mark.parametrize(("name", "exporter"), EXPORTS)


def initialized(folder, name, exporter="torchscript"):
    """Returns the model, and the config that `init` writes for its export."""
    model = build(name)
    return model, init(model.export(folder / f"{name}.onnx", exporter), folder)[0]


def inputs_for(model, network, batch):
    """Returns inputs whose dynamic axes are as near to the model's usual sizes as the config allows."""
    dims = {}
    for name, size in model.dims.items():
        span = network.domain.profiles[0][name]
        dims[name] = min(max(size + -size % span.multiple_of, span.min), span.max)
    return model.inputs(batch, **dims)


@each_export
def test_has_kernels_and_agrees_with_pytorch(tmp_path, name, exporter):
    model, config = initialized(tmp_path, name, exporter)
    network = pipeline.validate(config, {"backend": "cuda"}).network
    assert all(node.kernel for node in lower(network, "cuda").nodes)
    assert {node.precision for node in network.nodes if node.is_a("linear", "conv2d")} == {"fp16"}
    spans = network.domain.profiles[0]
    assert all(spans[dim].min < spans[dim].max for dim in ("batch", *model.dims))
    inputs = inputs_for(model, network, batch=3)
    found = CpuModel(float32_reference(network))(**inputs)
    for output, expected in model.run(inputs).items():
        assert error_of(found[output], expected) < 1e-4, output


@needs_rtx
@each_export
def test_builds_with_tensorrt_rtx(tmp_path, name, exporter):
    _, config = initialized(tmp_path, name, exporter)
    bundle = pipeline.build(config, {"backend": "tensorrt-rtx"}, tmp_path / "out", check=False)
    assert (bundle.path / "model.engine").stat().st_size


@needs_rtx
@pytest.mark.parametrize("name", ["resnet", "vit"])
def test_verifies_in_int8_with_tensorrt_rtx(tmp_path, name):
    model, config = initialized(tmp_path, name)
    keys = {"backend": "tensorrt-rtx", "precision": "int8", "calibration.data": ROOT / "configs/photos"}
    report = pipeline.verify(
        config, keys | dict.fromkeys((f"dims.{side}" for side in model.dims), 64), tmp_path / "out"
    ).report
    assert report.eight_bit_share > 0.5 and report.verification.reference == f"{name}.onnx"


def typical_error(found, expected):
    """Returns the median over the samples, as fp16 may flip a detector's choice in any one of them."""
    return np.median([error_of(*pair) for pair in zip(found, expected, strict=True)])


@pytest.mark.gpu
@pytest.mark.large
@each_export
def test_fp16_has_at_most_twice_the_error_of_pytorch(tmp_path, name, exporter):
    model, config = initialized(tmp_path, name, exporter)
    keys = {"backend": "cuda", "builder.tune": False, "dims.batch": {"min": 1, "opt": 2, "max": 8}}
    keys |= {f"dims.{side}": SMALL_IMAGES for side in ("height", "width") if side in model.dims}
    bundle = pipeline.verify(config, keys, tmp_path / "out")
    assert bundle.manifest.verified == "gpu"
    inputs = inputs_for(model, pipeline.validate(config, keys).network, batch=8)
    found, expected = pipeline.load(bundle.path)(**inputs), model.run(inputs)
    model.module.to("cuda" if torch.cuda.is_available() else "cpu", torch.float16)
    theirs = model.run(inputs)
    for output in expected.keys() - {"detections"}:  # verification has matched those up
        limit = 2 * typical_error(theirs[output], expected[output])
        assert typical_error(found[output], expected[output]) <= limit, output
