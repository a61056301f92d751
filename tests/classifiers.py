"""Tiny seeded classifiers from transformers, timm and torchvision, and the command line in this process."""

import functools
import shlex

import torch
from PIL import Image
from typer.testing import CliRunner

from benchmarks.models import seed
from pipeline.cli import app
from tests.harness import ROOT

PHOTOS = sorted(ROOT.glob("configs/photos/*.jpg"))
LABELS = [f"kind {number}" for number in range(24)]
_TRANSFORMERS = {
    "swin": ("Swin", {"image_size": 56, "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2]}),
    "vit": (
        "ViT",
        {"image_size": 32, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 8},
    ),
    "resnet": ("ResNet", {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [1, 2, 1, 1]}),
}


def command(line):
    """Runs `trt-pipeline LINE`."""
    return CliRunner().invoke(app, shlex.split(str(line)), catch_exceptions=False)


def photos():
    return [Image.open(path).convert("RGB") for path in PHOTOS]


def seeded(make, size):
    torch.manual_seed(0)
    model = make().eval().requires_grad_(False)
    seed(model, lambda: model(torch.randn(2, 3, size, size)))
    return model


def saved_by_transformers(folder, family, **settings):
    """Saves a model and its image processor, and returns the model's logits for PHOTOS."""
    import transformers

    name, sizes = _TRANSFORMERS[family]
    config = getattr(transformers, f"{name}Config")(id2label=dict(enumerate(LABELS)), **sizes, **settings)
    size = sizes.get("image_size", 40)
    model = seeded(functools.partial(getattr(transformers, f"{name}ForImageClassification"), config), size)
    if family == "resnet":
        processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": size})
    else:
        processor = transformers.ViTImageProcessorPil(size=size, image_mean=[0.4, 0.5, 0.6], image_std=[0.3, 0.2, 0.1])
    model.save_pretrained(folder, max_shard_size="20KB" if family == "vit" else "1GB")
    processor.save_pretrained(folder)
    return model(**processor(photos(), return_tensors="pt")).logits.numpy()


def host(monkeypatch, cache, repository):
    """Returns the folder for a repository's files in a Hugging Face cache, which takes the place of the network."""
    from huggingface_hub import constants

    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    folder, commit = cache / f"models--{repository.replace('/', '--')}", "0" * 40
    (folder / "refs").mkdir(parents=True)
    (folder / "refs/main").write_text(commit)
    return folder / "snapshots" / commit
