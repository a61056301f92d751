"""Five architectures that no kernel or pass has been tuned to, with seeded weights."""

from collections.abc import Callable

import timm
import torch
import torchvision
import transformers as hf

from benchmarks.models import Model, fixed, resizable, seeded, text_model

ARCHITECTURES: dict[str, Callable[[], Model]] = {
    "regnety": lambda: resizable(timm.create_model("regnety_016"), 224),
    "mobilevit": lambda: fixed(timm.create_model("mobilevit_s"), 256),
    "shufflenet": lambda: resizable(torchvision.models.shufflenet_v2_x1_0(), 224),
    "segformer": lambda: fixed(hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=150)), 512),
    "mpnet": lambda: text_model(hf.MPNetModel(hf.MPNetConfig()), 128),
}


def build(name: str) -> Model:
    torch.manual_seed(0)
    return seeded(ARCHITECTURES[name]())
