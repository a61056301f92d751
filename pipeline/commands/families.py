"""Reads the params of a shipped config from the shapes of a checkpoint's weights, which go by timm's names."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipeline.base.dims import concrete
from pipeline.base.errors import InputError
from pipeline.commands.model_cards import EXPORT
from pipeline.frontends.yaml.weights import Weights

Params = dict[str, Any]


def shape_of(weights: Weights, name: str, rank: int) -> tuple[int, ...]:
    spec = weights.specs.get(name)
    if spec is None or spec.rank != rank or not all(spec.shape):
        raise InputError(f"it has no {rank}-axis weight that timm would call '{name}'. {EXPORT}")
    return concrete(spec.shape, {})


def _count(weights: Weights, pattern: str) -> int:
    """Returns how many weights have the pattern's name, with 0, 1 and so on in place of its `{}`."""
    return next(number for number in itertools.count() if pattern.format(number) not in weights.specs)


def _swin(weights: Weights) -> Params:
    stages = range(_count(weights, "layers.{}.blocks.0.norm1.weight") or 1)
    tables = [shape_of(weights, f"layers.{n}.blocks.0.attn.relative_position_bias_table", 2) for n in stages]
    patch, window = shape_of(weights, "patch_embed.proj.weight", 4)[2], (math.isqrt(tables[0][0]) + 1) // 2
    across = 2 ** stages[-1]  # the usual size leaves one window for the last stage
    if "layers.0.blocks.1.attn_mask" in weights.specs:  # Microsoft's code saves a mask for each window
        across = math.isqrt(shape_of(weights, "layers.0.blocks.1.attn_mask", 3)[0])
    depths = [_count(weights, f"layers.{n}.blocks.{{}}.norm1.weight") for n in stages]
    heads = [table[1] for table in tables]
    return {"size": patch * window * across, "patch": patch, "window": window, "depths": depths, "heads": heads}


def _vit(weights: Weights) -> Params:
    patch, tokens = shape_of(weights, "patch_embed.proj.weight", 4)[2], shape_of(weights, "pos_embed", 3)[1]
    return {"size": patch * math.isqrt(tokens - 1), "depth": _count(weights, "blocks.{}.norm1.weight")}


def _resnet(weights: Weights) -> Params:
    if shape_of(weights, "conv1.weight", 4)[2:] != (7, 7):
        raise InputError(f"its first convolution is not ResNet's 7 x 7. {EXPORT}")
    depths = [_count(weights, f"layer{stage}.{{}}.conv1.weight") for stage in range(1, 5)]
    width, per_group = shape_of(weights, "layer1.0.conv2.weight", 4)[:2]
    return {
        "size": 224,
        "depths": depths,
        "block": "bottleneck" if "layer1.0.conv3.weight" in weights.specs else "basic",
        "groups": width // per_group,
        "widens": "layer1.0.downsample.0.weight" in weights.specs,
    }


@dataclass(frozen=True)
class Family:
    title: str
    first_layer: str
    classifier: str
    params: Callable[[Weights], Params]


FAMILIES = {
    "swin": Family("Swin", "patch_embed.proj.weight", "head.fc.weight", _swin),
    "vit": Family("ViT", "patch_embed.proj.weight", "head.weight", _vit),
    "resnet": Family("ResNet", "conv1.weight", "fc.weight", _resnet),
}
"""By the name of the shipped config."""
