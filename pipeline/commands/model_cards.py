"""Reads what a Hugging Face folder says about its model: the architecture's settings, and the preprocessing.

A setting that the shipped configs or `images` cannot follow is refused, as the engine would give other answers.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.base.errors import InputError

Json = Mapping[str, Any]
EXPORT = "Export the model to ONNX, and give that file to init"

_FOLLOWED: dict[str, Json] = {
    "swin": {"hidden_act": "gelu", "layer_norm_eps": 1e-5, "use_absolute_embeddings": False},
    "vit": {"hidden_act": "gelu"},
    "resnet": {"hidden_act": "relu", "downsample_in_first_stage": False, "downsample_in_bottleneck": False},
}
"""For each `model_type` of transformers, the settings that must have their default, which is the value here."""
_TIMM_NAMES = {
    "swin": r"swin_(tiny|small|base|large)_patch4_window\d+_\d+",
    "vit": r"(?:vit|deit)_(tiny|small|base|large|huge)_patch\d+_\d+",
    "resnet": r"resnet(18|26|34|50|101|152|200)|wide_resnet\d+_2|resnext\d+_\d+x\d+d",
}
_TIMM_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16}
_TIMM_POOLS = {"swin": "avg", "vit": "token", "resnet": "avg"}
_TIMM_SIZES = re.compile(
    r"num_(classes|heads)|in_chans|(img|patch|window)_size|embed_dim|depths?|mlp_ratio|qkv_bias"
    r"|layers|channels|cardinality|base_width|\w*drop\w*_rate"
)
"""timm's arguments that show in the shapes of the weights, or that matter only in training."""
_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
"""PIL's numbers for its filters."""
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_PROCESSORS: dict[str, Json] = {
    "ViT": {"size": 224, "resample": 2, **_HALVES},
    "DeiT": {"size": 256, "resample": 3, "do_center_crop": True, "crop_size": 224, **_HALVES},
    "ConvNext": {"size": 384, "resample": 3, "crop_pct": 0.875, **_HALVES},
}
"""The defaults of the image processors of transformers that can be followed."""


@dataclass(frozen=True)
class Card:
    """What is known about a model besides its weights."""

    family: str
    heads: int | None = None
    """A ViT's number of heads, which its weights do not show."""
    width: int | None = None
    epsilon: float | None = None
    size: int | None = None
    images: dict[str, Any] | None = None
    """The config's `images`."""
    multi_label: bool = False
    imagenet: bool = False
    """Whether the model is from timm and was last trained on ImageNet-1k, for which timm lists no labels."""


def _expect(holds: object, key: str, value: object, source: str = "config.json") -> None:
    if not holds:
        raise InputError(f"its {source} has {key} = {value!r:.100}, which init cannot follow. {EXPORT}")


def _side(size: Any, key: str, source: str) -> int:
    """Returns the side of a square, from a number, a pair, or a mapping of `height` and `width`."""
    sides = [size.get("height"), size.get("width")] if isinstance(size, dict) else size
    height, width = sides if isinstance(sides, list) else (sides, sides)
    _expect(isinstance(height, int) and height == width and height > 0, key, size, source)
    return height


def _numbers(values: Any) -> list[float]:
    return [float(value) for value in (values if isinstance(values, list) else [values])]


def _processor_images(stored: Json, family: str) -> tuple[int, dict[str, Any]]:
    """Returns the side of the input, and the `images` that do what an image processor of transformers does."""
    source = "preprocessor_config.json"
    usual = "ConvNext" if family == "resnet" else "ViT"
    named = stored.get("image_processor_type") or stored.get("feature_extractor_type") or usual
    kind = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", named)
    _expect(kind in _PROCESSORS, "image_processor_type", named, source)
    options = {**_PROCESSORS[kind], **{key: value for key, value in stored.items() if value is not None}}
    for key, followed in (("do_resize", True), ("do_pad", False)):
        _expect(options.get(key, followed) == followed, key, options.get(key), source)
    _expect(options["resample"] in _RESAMPLING, "resample", options["resample"], source)

    size = options["size"]
    shorter = size.get("shortest_edge") if isinstance(size, dict) and not size.get("longest_edge") else None
    crop = _side(options["crop_size"], "crop_size", source) if options.get("do_center_crop") else None
    if kind == "ConvNext":
        side = _side(shorter or (size if isinstance(size, int) else None), "size", source)
        _expect(crop in (None, side), "crop_size", crop, source)
        resize, fit = (int(side / options["crop_pct"]), "crop") if side < 384 else (side, "squash")
    elif shorter and crop:
        side, resize, fit = crop, shorter, "crop"
    else:
        resize, fit = _side(size, "size", source), "squash"
        side = crop or resize
    _expect(resize >= side, "size", size, source)  # the processor would pad

    white = 255 * options.get("rescale_factor", 1 / 255) if options.get("do_rescale", True) else 255
    mean, std = (options["image_mean"], options["image_std"]) if options.get("do_normalize", True) else (0, 1)
    mean, std = ([round(value / white, 12) for value in _numbers(values)] for values in (mean, std))
    interpolation = _RESAMPLING[options["resample"]]
    return side, dict(resize=resize, fit=fit, interpolation=interpolation, crop_offset="floor", mean=mean, std=std)


def _transformers_card(config: Json, processor: Json | None) -> Card:
    family = config.get("model_type")
    if family not in _FOLLOWED:
        raise InputError(f"its model_type is {family!r:.100}, and init knows {', '.join(_FOLLOWED)}. {EXPORT}")
    for key, followed in _FOLLOWED[family].items():
        _expect(config.get(key, followed) == followed, key, config.get(key))
    if processor is not None:
        size, images = _processor_images(processor, family)
    else:
        size, images = _side(config.get("image_size", 224), "image_size", "config.json"), None
    multi_label = config.get("problem_type") == "multi_label_classification"
    heads, epsilon = int(config.get("num_attention_heads", 12)), float(config.get("layer_norm_eps", 1e-12))
    return Card(family, heads, config.get("hidden_size"), epsilon, size, images, multi_label)


def _timm_card(config: Json) -> Card:
    architecture, arguments = config["architecture"], config.get("model_args") or {}
    matches = {family: match for family, name in _TIMM_NAMES.items() if (match := re.fullmatch(name, architecture))}
    _expect(matches, "architecture", architecture)
    ((family, match),) = matches.items()
    for key, value in [*arguments.items(), ("global_pool", config.get("global_pool", _TIMM_POOLS[family]))]:
        _expect(_TIMM_SIZES.fullmatch(key) or (key, value) == ("global_pool", _TIMM_POOLS[family]), key, value)

    data = config.get("pretrained_cfg", config)  # older files have one level
    size = _side(arguments.get("img_size") or data["input_size"][1:], "input_size", "config.json")
    mode, share = data.get("crop_mode") or "center", data.get("crop_pct") or 0.875
    interpolation = data.get("interpolation", "bicubic")
    _expect(mode in ("center", "squash"), "crop_mode", mode)
    _expect(0 < share <= 1, "crop_pct", share)
    _expect(interpolation in _RESAMPLING.values(), "interpolation", interpolation)
    images = {"resize": math.floor(size / share), "fit": "crop" if mode == "center" else "squash"}
    images |= {"interpolation": interpolation, "mean": _numbers(data["mean"]), "std": _numbers(data["std"])}
    heads = int(arguments.get("num_heads", _TIMM_HEADS[match[1]])) if family == "vit" else None
    imagenet = config.get("num_classes") == 1000 and str(data.get("tag")).endswith("in1k")
    return Card(family, heads, config.get("num_features"), 1e-6, size, images, imagenet=imagenet)


def read_card(config: Json, processor: Callable[[], Json | None]) -> Card:
    """Reads the config.json of timm or transformers. `processor` returns the latter's preprocessor_config.json."""
    try:
        return _timm_card(config) if "architecture" in config else _transformers_card(config, processor())
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"its settings are not as transformers or timm write them: {cause}") from None
