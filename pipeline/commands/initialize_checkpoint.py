"""`init` for a checkpoint: writes a config that extends the shipped one for the checkpoint's family."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pipeline.base.arrays import PICKLE_SUFFIXES
from pipeline.base.errors import InputError, MachineError
from pipeline.commands.config_text import HEADING, comment, flow, new_config, path_from, write_config
from pipeline.commands.families import FAMILIES, shape_of
from pipeline.commands.model_cards import EXPORT, Card, read_card
from pipeline.config.layers import SHIPPED, is_onnx
from pipeline.frontends.labels import labels_in
from pipeline.frontends.yaml.checkpoints import Naming, naming_of, with_timm_names
from pipeline.frontends.yaml.hub import CONFIG_FILE, SCHEME, Hosted, in_folder, read_json
from pipeline.frontends.yaml.weights import WEIGHT_FILES, Weights, download, open_weights

PROCESSOR_FILE = "preprocessor_config.json"
IMAGENET_LABELS = f"{SCHEME}microsoft/resnet-50/{CONFIG_FILE}"
"""timm's repositories do not list ImageNet's classes. This one does, in the same order."""
_IMAGENET_IMAGES = {"resize": 256, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@dataclass(frozen=True)
class _Source:
    """Where a model is: an `hf://` address or a path."""

    text: str
    name: str
    home: str | None
    """The repository or the folder whose config.json describes it. A file with a name of its own has none."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if text.startswith(SCHEME):
            hosted = Hosted.parse(text)
            home = text.rstrip("/").removesuffix(f"/{hosted.file}") if hosted.file else text.rstrip("/")
            return cls(text, hosted.repository.split("/")[1], home if hosted.file in (None, *WEIGHT_FILES) else None)
        path = Path(text)
        if not path.exists():
            raise InputError(f"{path} does not exist. A model on Hugging Face is written hf://owner/model")
        if path.is_dir() or path.name in WEIGHT_FILES:
            folder = path if path.is_dir() else path.parent
            return cls(text, Path(os.path.abspath(folder)).name, str(folder))  # noqa: PTH100 (a link keeps its name)
        return cls(text, re.sub(r"\.pth$", "", path.stem), None)

    @property
    def hosted(self) -> bool:
        return self.text.startswith(SCHEME)

    def weights(self) -> Weights:
        return open_weights(download(self.text) if self.hosted else Path(self.text))

    def settings(self, name: str) -> dict[str, Any] | None:
        """Returns one of the JSON files beside the weights, or None if there is none."""
        path = None
        with contextlib.suppress(InputError, MachineError):
            if self.home:
                path = Hosted.parse(self.home).fetch([name]) if self.hosted else in_folder(Path(self.home), [name])
        return read_json(path) if path else None

    def card(self) -> Card | None:
        config = self.settings(CONFIG_FILE)
        return None if config is None else read_card(config, lambda: self.settings(PROCESSOR_FILE))

    def written(self, location: str, folder: Path) -> str:
        """Returns an address or a path of this source as a config in `folder` writes it."""
        return location if self.hosted else path_from(folder, Path(location))


def _card(source: _Source, like: str | None) -> Card | None:
    card = _Source.parse(like).card() if like else source.card()
    if like and card is None:
        raise InputError(f"--like {like} has no {CONFIG_FILE}, or it cannot be downloaded")
    if source.hosted and source.home and card is None:  # its settings might be ones that must be refused
        raise InputError(f"it has no {CONFIG_FILE}, or that cannot be downloaded. Name one with --like")
    return card


def _params(weights: Weights, naming: Naming, card: Card | None, heads: int | None) -> dict[str, Any]:
    params = FAMILIES[naming.family].params(weights)
    if card and card.size:
        params["size"] = card.size
    if naming.family == "vit":
        width = shape_of(weights, "cls_token", 3)[2]
        if card and card.width not in (None, width):
            raise InputError(f"its weights have {width} channels, but {CONFIG_FILE} describes a ViT with {card.width}")
        params["heads"] = heads or (card and card.heads)
        params["epsilon"] = card.epsilon if card else 1e-12 if naming.library == "transformers" else 1e-6
        if not params["heads"]:
            raise InputError("a ViT's weights do not show its number of heads. Give --heads, or --like")
    elif heads:
        raise InputError("--heads is only for a ViT")
    return params


def _labels(source: _Source, folder: Path, classes: int, card: Card | None) -> tuple[str, str]:
    """Returns the config's line for the labels, and a remark. A model that was only fine-tuned from lends none."""
    names = labels_in(source.settings(CONFIG_FILE) or {}, CONFIG_FILE)
    if names and len(names) == classes:
        address = source.written(f"{source.home}/{CONFIG_FILE}", folder)
        labels = {"names": address, "activation": "sigmoid"} if card and card.multi_label else address
        return f"labels: {flow(labels)}", ""
    if card and card.imagenet and source.hosted and classes == 1000:
        return f"labels: {IMAGENET_LABELS}   # the classes of ImageNet-1k", ""
    example = (
        f"# labels: {IMAGENET_LABELS}   # if they are ImageNet-1k's" if classes == 1000 else "# labels: labels.txt"
    )
    return example, "It lists no labels for its classes, so they go by number until you set `labels`."


def _images(card: Card | None, size: int) -> tuple[list[str], str]:
    """Returns the config's lines for the preprocessing and the samples, and a remark."""
    if card and card.images:
        lines = ["images:", *(f"  {key}: {flow(value)}" for key, value in card.images.items())]
        lines += ["", "# Six sample photos verify and calibrate it. Your own do that better:"]
        return [*lines, "# verify: {data: photos}", "# calibration: {data: photos}"], ""
    usual = _IMAGENET_IMAGES | {"resize": size * 8 // 7}
    lines = [f"images: null   # such as {flow(usual)}", "verify: null   # such as {data: photos}", "calibration: null"]
    return lines, "It does not record its preprocessing, so photos are refused until you set `images`, or use --like."


def _paragraphs(
    source: _Source, folder: Path, like: str | None, heads: int | None
) -> tuple[list[list[str]], list[str]]:
    card, weights = _card(source, like), with_timm_names(source.weights())
    if (naming := naming_of(weights)) is None:
        titles = ", ".join(family.title for family in FAMILIES.values())
        raise InputError(f"its keys are not those of a family that init knows ({titles}). {EXPORT}")
    family = FAMILIES[naming.family]
    if card and card.family != naming.family:
        raise InputError(f"its weights are a {family.title}'s, but {CONFIG_FILE} describes a {card.family}")
    if family.classifier not in weights.specs:
        raise InputError(f"it has no classifier of one linear layer. {EXPORT}")
    params = _params(weights, naming, card, heads)
    classes, channels = shape_of(weights, family.classifier, 2)[0], shape_of(weights, family.first_layer, 4)[1]
    model = [
        HEADING,
        f"extends: {SHIPPED}{naming.family}.yaml",
        f"weights: {flow(source.written(source.text, folder))}",
        "precision: fp16   # fp32, bf16, int8 or fp8",
        f"params: {flow(params)}",
        "dims:",
        "  batch: {min: 1, opt: 8, max: 32}   # the engine is fastest at opt",
    ]
    if channels != 3:
        model.append(f"inputs: {flow({'image': {'shape': ['batch', channels, 'size', 'size']}})}")
    labels, about_labels = _labels(source, folder, classes, None if like else card)
    images, about_images = _images(card if channels in (1, 3) else None, params["size"])
    remarks = [f"It is a {family.title} with {classes} classes, under the keys of {naming.library}."]
    if card is None:
        remarks.append(f"With no {CONFIG_FILE}, it is taken to be the standard one, for images of {params['size']}.")
    remarks += filter(None, [about_images, about_labels])
    return [model, [line for remark in remarks for line in comment(remark)], [labels, *images]], remarks


def is_checkpoint(model: str) -> bool:
    """Tells a checkpoint from an ONNX file, which may have any other suffix."""
    path = Path(model)
    suffixes = (".safetensors", ".npz", ".json", *PICKLE_SUFFIXES)
    return path.suffix.lower() in suffixes or not (path.is_file() or is_onnx(path))


def init_checkpoint(model: str, folder: Path, like: str | None = None, heads: int | None = None) -> tuple[Path, str]:
    """Returns the config's path, and lines that say what was found.

    `like` is a model with the same architecture and preprocessing, such as the one that this was fine-tuned from.
    """
    source = _Source.parse(model)
    path = new_config(folder, source.name)
    try:
        paragraphs, remarks = _paragraphs(source, folder, like, heads)
    except InputError as error:
        raise InputError(f"cannot write a config for {model}: {error}") from None
    write_config(path, paragraphs)
    return path, "\n".join(remarks)
