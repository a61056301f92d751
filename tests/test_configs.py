"""Every shipped config."""

import functools
import re

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

import pipeline
from benchmarks.models import seed
from pipeline.runtime.gpu import find_gpu
from pipeline.stages.build import start_engine
from tests.harness import ROOT, error_of, needs_rtx

SMALL = sorted([*ROOT.glob("configs/ops/*.yaml"), *ROOT.glob("configs/custom/*.yaml")])
SWINS = {
    "swin": "swin_tiny_patch4_window7_224",
    "swin_native": "swin_tiny_patch4_window7_224",
    "swin_small": "swin_small_patch4_window7_224",
    "swin_base": "swin_base_patch4_window7_224",
    "swin_base_384": "swin_base_patch4_window12_384",
}


@pytest.mark.parametrize("path", SMALL, ids=lambda path: path.stem)
@pytest.mark.parametrize("where", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_builds_and_verifies_on_the_cuda_back_end(tmp_path, path, where):
    bundle = pipeline.build(path, {"backend": "cuda"}, tmp_path / "out")
    assert bundle.manifest.verified == ("simulated" if isinstance(find_gpu(), str) else "gpu")


@needs_rtx
@pytest.mark.parametrize("path", [path for path in SMALL if path.stem != "top_class"], ids=lambda path: path.stem)
def test_builds_and_verifies_with_tensorrt_rtx(tmp_path, path):
    bundle = pipeline.verify(path, {"backend": "tensorrt-rtx", "impl": "native"}, tmp_path / "out")
    assert bundle.manifest.verified != "no" and (bundle.path / "model.engine").exists()


@pytest.mark.parametrize("name", SWINS)
def test_swins_agree_with_timm(tmp_path, name):
    torch.manual_seed(0)
    model = timm.create_model(SWINS[name]).eval().requires_grad_(False)
    save_file(model.state_dict(), tmp_path / "w.safetensors")
    image = torch.randn(1, *model.default_cfg["input_size"])
    found = pipeline.reference(
        ROOT / f"configs/{name}.yaml", {"image": image.numpy()}, {"weights": tmp_path / "w.safetensors"}
    )
    assert error_of(found["logits"], model(image)) < 1e-4


SMALLER = {
    "resnet": ("resnet50", {"layers": [2, 1, 2, 1], "channels": [8, 8, 16, 16]}, {"depths": [2, 1, 2, 1]}),
    "vit": (
        "vit_base_patch16_224",
        {"img_size": 64, "embed_dim": 64, "depth": 2, "num_heads": 2},
        {"depth": 2, "heads": 2},
    ),
}
"""For each config: timm's name for the model, timm's arguments for a small form of it, and the config's params."""


@pytest.mark.parametrize("name", SMALLER)
@pytest.mark.parametrize("form", ["reference", pytest.param("engine", marks=pytest.mark.gpu)])
def test_resnet_and_vit_agree_with_timm(tmp_path, name, form):
    torch.manual_seed(0)
    architecture, sizes, params = SMALLER[name]
    model, image = timm.create_model(architecture, **sizes).eval().requires_grad_(False), torch.randn(3, 3, 64, 64)
    seed(model, lambda: model(image))
    save_file(model.state_dict(), tmp_path / "w.safetensors")
    path, keys = ROOT / f"configs/{name}.yaml", {"weights": tmp_path / "w.safetensors", "backend": "cuda"}
    keys |= {"builder.tune": False, "params.size": 64, "dims.batch": {"min": 1, "opt": 2, "max": 4}}
    keys |= {f"params.{key}": value for key, value in params.items()}
    assert not any(node.is_a("BatchNormalization") for node in pipeline.validate(path, keys).network.nodes)
    if form == "engine":
        assert error_of(start_engine(pipeline.compile(path, keys))(image=image.numpy())["logits"], model(image)) < 5e-3
    else:
        assert error_of(pipeline.reference(path, {"image": image.numpy()}, keys)["logits"], model(image)) < 1e-4


@pytest.mark.parametrize("form", ["reference", pytest.param("engine", marks=pytest.mark.gpu)])
def test_the_backbone_agrees_with_torchvision_at_any_size(tmp_path, form):
    torch.manual_seed(0)
    features = torchvision.models.swin_t().eval().requires_grad_(False).features
    renames = [
        (r"^0\.0", "patch_embed.proj"),
        (r"^0\.2", "patch_embed.norm"),
        (r"mlp\.0", "mlp.fc1"),
        (r"mlp\.3", "mlp.fc2"),
    ]
    renames += [(rf"^{n}\.", f"layers.{n // 2}.{'blocks' if n % 2 else 'downsample'}.") for n in range(1, 8)]
    weights = {}
    for name, value in features.state_dict().items():
        weights[functools.reduce(lambda text, rename: re.sub(*rename, text), renames, name)] = value
    save_file(weights, tmp_path / "w.safetensors")
    path, overrides = (
        ROOT / "configs/swin_backbone.yaml",
        {"weights": tmp_path / "w.safetensors", "backend": "cuda", "builder.tune": False},
    )
    engine = start_engine(pipeline.compile(path, overrides)) if form == "engine" else None
    for shape in [(2, 3, 256, 352), (1, 3, 448, 288)]:
        image = torch.randn(shape)
        found = engine(image=image.numpy()) if engine else pipeline.reference(path, {"image": image.numpy()}, overrides)
        for stage, result in enumerate(found.values()):
            assert error_of(result, features[: 2 * stage + 2](image).permute(0, 3, 1, 2)) < (5e-3 if engine else 1e-4)
