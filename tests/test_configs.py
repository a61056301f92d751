"""Every shipped config."""

import pytest

import pipeline
from pipeline.runtime.gpu import find_gpu
from tests.harness import ROOT, needs_rtx

SMALL = sorted([*ROOT.glob("configs/ops/*.yaml"), *ROOT.glob("configs/custom/*.yaml")])
WITH_KERNELS = [path for path in SMALL if path.stem != "onnx_ops"]
SWINS = {
    "swin": "swin_tiny_patch4_window7_224",
    "swin_native": "swin_tiny_patch4_window7_224",
    "swin_small": "swin_small_patch4_window7_224",
    "swin_base": "swin_base_patch4_window7_224",
    "swin_base_384": "swin_base_patch4_window12_384",
}


@pytest.mark.parametrize("path", WITH_KERNELS, ids=lambda path: path.stem)
@pytest.mark.parametrize("where", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_builds_and_verifies_on_the_cuda_back_end(tmp_path, path, where):
    bundle = pipeline.build(path, {"backend": "cuda"}, tmp_path / "out")
    assert bundle.manifest["verified"] == ("simulated" if isinstance(find_gpu(), str) else "gpu")


@needs_rtx
@pytest.mark.parametrize("path", [path for path in SMALL if path.stem != "top_class"], ids=lambda path: path.stem)
def test_builds_and_verifies_with_tensorrt_rtx(tmp_path, path):
    bundle = pipeline.verify(path, {"backend": "tensorrt-rtx", "impl": "native"}, tmp_path / "out")
    assert bundle.manifest["verified"] != "no" and (bundle.path / "model.engine").exists()


@pytest.mark.parametrize("name", SWINS)
def test_swins_agree_with_timm(tmp_path, name):
    import timm
    import torch
    from safetensors.torch import save_file

    from tests.harness import error_of

    torch.manual_seed(0)
    model = timm.create_model(SWINS[name]).eval().requires_grad_(False)
    save_file(model.state_dict(), tmp_path / "w.safetensors")
    image = torch.randn(1, *model.default_cfg["input_size"])
    found = pipeline.reference(
        ROOT / f"configs/{name}.yaml", {"image": image.numpy()}, {"weights": tmp_path / "w.safetensors"}
    )
    assert error_of(found["logits"], model(image)) < 1e-4


def test_the_op_kernels_compile_for_sm_75_and_sm_120():
    for path in WITH_KERNELS:
        compiled = pipeline.compile(path, {"backend": "cuda", "builder.architectures": ["sm_75", "sm_120"]})
        assert all(
            b"-arch sm_75" in library.read_bytes()
            for unit, library in compiled.libraries.items()
            if unit.label != "reshape"
        )
