"""`images.uint8` gives the results of the float input, for the pixels that it was made from."""

import numpy as np
import pytest

import pipeline
from pipeline.bundle.manifest import Batching
from pipeline.passes.batching import batching
from tests.frontends.models import config_for, from_text
from tests.harness import ROOT, error_of, launch_plugins, lower, needs_rtx, noise, one_op
from tests.swin import small_swin

IMAGES = {"mean": [0.4, 0.5, 0.6], "std": [0.3, 0.2, 0.1]}
SIDES = {"h": {"min": 3, "opt": 4, "max": 9}, "w": {"min": 2, "opt": 6, "max": 9}}
UINT8 = {"images.uint8": True}


def normalized(pixels):
    return (pixels / 255 - IMAGES["mean"]) / IMAGES["std"]


def imported(folder, shape="batch, 3, h, w", **keys):
    graph = f"g (float[{shape}] x) => (float[] y) {{ t = Tanh(x)  y = Add(t, x) }}"
    dims = {"batch": {"min": 1, "opt": 2, "max": 5}, **SIDES}
    return config_for(from_text(folder, graph), **{"dims": dims, "images": IMAGES} | keys)


@pytest.mark.parametrize(("shape", "order"), [("batch, 3, h, w", (0, 3, 1, 2)), ("batch, h, w, 3", (0, 1, 2, 3))])
@pytest.mark.parametrize("height", [3, 5])
def test_an_onnx_model(tmp_path, shape, order, height):
    path, pixels = imported(tmp_path, shape), noise((2, height, 7, 3), "uint8")
    expected = pipeline.reference(path, {"x": normalized(pixels).transpose(order)})["y"]
    assert error_of(pipeline.reference(path, {"x": pixels}, UINT8)["y"], expected) < 1e-6
    validated = pipeline.validate(path, UINT8)
    assert (
        batching(validated.network) == Batching(5)
        and np.ptp(validated.samples().draw({"batch": 5, "h": 9, "w": 9})["x"]) > 250
    )


def test_it_adds_one_launch_to_swin_and_changes_no_other(tmp_path):
    path, _ = small_swin(tmp_path)
    before, after = (lower(pipeline.validate(path, keys).network, "cuda").nodes for keys in ({}, UINT8))
    assert [(n.kind, n.kernel.constants) for n in after[1:]] == [(n.kind, n.kernel.constants) for n in before]
    assert set(after[0].covers) == {"image.float", "image.normalized"}


@needs_rtx
def test_tensorrt_builds_it(tmp_path):
    path = imported(tmp_path, backend="tensorrt-rtx", precision="fp16", verify={"data": str(ROOT / "configs/photos")})
    bundle = pipeline.verify(path, UINT8, tmp_path / "out")
    manifest = bundle.manifest
    assert bundle.report.verification.reference == "model.onnx"
    assert manifest.inputs["x"].dtype == "uint8" and manifest.preprocessing.layout == "NHWC"


@pytest.mark.parametrize(
    ("x", "images", "message"),
    [
        (noise((2, 8)), IMAGES, "photos need exactly one"),
        (noise((2, 3, 4, 4)), {}, "set images.mean and images.std"),
        (noise((2, 1, 4, 4)), IMAGES, "'x0' has 1"),
        (noise((2, 4, 4, 3), "uint8"), IMAGES, "is uint8 already"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, x, images, message):
    with pytest.raises(pipeline.ConfigError, match=f"images.uint8: .*{message}"):
        pipeline.validate(one_op("Identity", [x]).write(tmp_path, images=images), UINT8)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2, 16, 24, 3), (3, 5, 7, 3)])
@pytest.mark.parametrize("misaligned", [False, True])
def test_the_kernel(tmp_path, shape, misaligned):
    pixels = noise(shape, "uint8")
    model = one_op("relu", [noise(pixels.transpose(0, 3, 1, 2).shape)])
    path = model.write(tmp_path, backend="cuda", images=IMAGES | {"uint8": True}, builder={"tune": False})
    for (found,) in launch_plugins(path, {"x0": pixels}, misaligned):
        assert error_of(found, normalized(pixels).transpose(0, 3, 1, 2).clip(0)) < 1e-6
