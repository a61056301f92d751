"""Swin from each library and exporter becomes the plugins that the YAML config does."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import pipeline
from tests.frontends.models import config_for, from_torch, imported, misses
from tests.harness import error_of, lower, noise
from tests.swin import small_swin, timm_swin

SIZES = {"size": 56, "embed": 96, "depths": (2, 1), "heads": (3, 6)}


def swin(library):
    import torch

    if library == "timm":
        return timm_swin(**SIZES)
    torch.manual_seed(0)
    if library == "torchvision":
        from torchvision.models.swin_transformer import SwinTransformer

        model = SwinTransformer([4, 4], 96, [2, 1], [3, 6], [7, 7], num_classes=24)
    else:
        from transformers import SwinConfig, SwinForImageClassification

        sizes = {"image_size": 56, "embed_dim": 96, "depths": [2, 1], "num_heads": [3, 6], "num_labels": 24}
        model = SwinForImageClassification(SwinConfig(**sizes, attn_implementation="eager"))
    for name, parameter in model.requires_grad_(False).named_parameters():
        parameter.add_(torch.randn_like(parameter), alpha=1 if "table" in name else 0.05)
    return model.eval()


def exported(folder, library, exporter, opset=17):
    return from_torch(folder, swin(library), {"image": noise((2, 3, 56, 56))}, exporter, opset, ["logits"])


def plugins(network):
    return [(node.kind, node.kernel.constants) for node in lower(network, "cuda").nodes]


@pytest.mark.parametrize(
    ("library", "exporter", "opset"),
    [
        ("timm", "torchscript", 13),
        ("timm", "dynamo", None),
        ("transformers", "torchscript", 17),
        ("transformers", "dynamo", None),
        ("torchvision", "torchscript", 17),
    ],
)
def test_it_lowers_to_the_plugins_of_the_yaml_config(tmp_path, library, exporter, opset):
    network = imported(exported(tmp_path, library, exporter, opset), precision="fp16")
    assert not misses(network)
    assert plugins(network) == plugins(pipeline.validate(small_swin(tmp_path, **SIZES)[0]).network)
    assert [kind for kind, _ in plugins(network)].count("attention_block") == 3


@pytest.mark.gpu
def test_its_engine_agrees_with_the_file(tmp_path):
    config = config_for(exported(tmp_path, "transformers", "torchscript"), precision="fp16", backend="cuda")
    report = pipeline.verify(config, out=tmp_path / "out").report
    assert (report.verified, report.verification.reference, report.raised) == ("gpu", "model.onnx", {})
    assert {op.impl for op in report.ops} == {"plugin"}


@pytest.mark.parametrize("naming", ["torchvision", "transformers' modules", "transformers' files"])
def test_a_yaml_config_loads_another_librarys_checkpoint(tmp_path, naming):
    import torch

    model, (config, _) = swin(naming.partition("'")[0]), small_swin(tmp_path, **SIZES)
    if naming.endswith("files"):
        model.save_pretrained(tmp_path)
    else:
        arrays = {name: np.ascontiguousarray(value) for name, value in model.state_dict().items()}
        save_file(arrays, tmp_path / "model.safetensors")
    image = noise((2, 3, 56, 56))
    expected = model(torch.from_numpy(image))
    found = pipeline.reference(config, {"image": image}, {"weights": tmp_path / "model.safetensors"})["logits"]
    assert error_of(found, getattr(expected, "logits", expected)) < 1e-5
