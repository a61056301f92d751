"""Twenty common architectures with seeded weights, in a tiny form and at their usual size, and their ONNX exports.

Nothing is downloaded. `python -m benchmarks.models FOLDER [NAME ...]` writes the exports.
"""

import contextlib
import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import timm
import torch
import torchvision
import transformers as hf
import typer
from safetensors.torch import load_file

from benchmarks.detectors import Yolo, with_dcn

VOCABULARY = 1000
"""Example token ids are below this."""


class Flat(torch.nn.Module):
    """Calls a model with positional tensors, and returns the named outputs as a tuple."""

    def __init__(self, model: torch.nn.Module, outputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self.outputs = model, outputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(*tensors)
        if isinstance(result, dict):
            return tuple(result.get("feature_maps") or (result[name] for name in self.outputs))
        return (result,) if isinstance(result, torch.Tensor) else tuple(result)


class Function(torch.nn.Module):
    """Makes a module of a function of tensors, so that it can be exported."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.function(*tensors)


def export(
    module: torch.nn.Module,
    inputs: Mapping[str, Any],
    outputs: Sequence[str],
    axes: Mapping[str, Mapping[int, str]],
    path: Path,
    exporter: str = "torchscript",
    opset: int = 17,
) -> Path:
    """Writes `module` as an ONNX file. `axes` names each input's dynamic axes, and dynamo chooses its own opset."""
    options: dict[str, Any] = {"dynamo": False, "opset_version": opset, "dynamic_axes": axes}
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": (tuple(axes[name] for name in inputs),)}
    examples = tuple(torch.as_tensor(array) for array in inputs.values())
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        flat = Flat(module, outputs).eval()
        torch.onnx.export(flat, examples, path, input_names=[*inputs], output_names=[*outputs], **options)
    return path


@dataclass(frozen=True)
class Model:
    module: torch.nn.Module
    shapes: Mapping[str, tuple[int | str, ...]]
    """The shape of each input, in which a name is a dynamic axis."""
    outputs: Sequence[str] = ("logits",)
    dims: Mapping[str, int] = field(default_factory=dict)
    """The usual size of each dynamic axis other than the batch."""
    opset: int = 17

    def inputs(self, batch: int = 2, **dims: int) -> dict[str, np.ndarray]:
        """Returns seeded inputs. Every text but the first ends in padding."""
        sizes, random = {"batch": batch, **self.dims, **dims}, np.random.default_rng(0)
        arrays: dict[str, np.ndarray] = {}
        for name, axes in self.shapes.items():
            shape = [sizes[axis] if isinstance(axis, str) else axis for axis in axes]
            if name == "input_ids":
                arrays[name] = random.integers(VOCABULARY, size=shape)
            elif name == "attention_mask":
                lengths = np.linspace(shape[1], shape[1] / 2, batch)
                arrays[name] = (np.arange(shape[1]) < lengths[:, None]).astype(np.int64)
            else:
                arrays[name] = random.standard_normal(shape, np.float32)
        return arrays

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns PyTorch's outputs as float32, computed on the module's device and in its precision."""
        like = next(self.module.parameters())
        tensors = [torch.as_tensor(array, device=like.device) for array in inputs.values()]
        with torch.no_grad():
            results = Flat(self.module, self.outputs)(*(t.to(like) if t.is_floating_point() else t for t in tensors))
        return {name: result.float().cpu().numpy() for name, result in zip(self.outputs, results, strict=True)}

    def export(self, path: Path, exporter: str = "torchscript") -> Path:
        axes = {
            name: {index: axis for index, axis in enumerate(shape) if isinstance(axis, str)}
            for name, shape in self.shapes.items()
        }
        return export(self.module, self.inputs(), self.outputs, axes, path, exporter, self.opset)


def fixed(module: torch.nn.Module, side: int, *outputs: str) -> Model:
    """Describes a model whose export takes one size of image."""
    return Model(module, {"image": ("batch", 3, side, side)}, outputs or ("logits",))


def resizable(module: torch.nn.Module, side: int, *outputs: str) -> Model:
    """Describes a model whose export takes any size of image."""
    shapes = {"image": ("batch", 3, "height", "width")}
    return Model(module, shapes, outputs or ("logits",), {"height": side, "width": side})


_ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
_DETECTOR = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "num_queries": 10,
}
_RESNET = {"embedding_size": 16, "hidden_sizes": [32, 32, 64, 64], "depths": [1, 1, 1, 1]}


def _stages(first: int, last: int) -> list[str]:
    return [f"stage{index}" for index in range(first, last + 1)]


def vit(tiny: bool) -> Model:
    sizes = _ENCODER | {"image_size": 32, "patch_size": 8, "num_labels": 10} if tiny else {"num_labels": 1000}
    config = hf.ViTConfig(**sizes)
    return fixed(hf.ViTForImageClassification(config), config.image_size)


def dinov2(tiny: bool) -> Model:
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}
    if tiny:
        sizes = {"hidden_size": 32, "num_attention_heads": 2, "image_size": 70, "num_hidden_layers": 2}
    module = hf.Dinov2Model(hf.Dinov2Config(**sizes, patch_size=14))
    return resizable(module, 56 if tiny else 224, "last_hidden_state", "pooler_output")


def clip(tiny: bool) -> Model:
    sizes = _ENCODER | {"image_size": 32, "patch_size": 8, "projection_dim": 16} if tiny else {}
    config = hf.CLIPVisionConfig(**sizes)
    return fixed(hf.CLIPVisionModelWithProjection(config), config.image_size, "image_embeds")


def text_model(module: torch.nn.Module, tokens: int) -> Model:
    shapes = dict.fromkeys(("input_ids", "attention_mask"), ("batch", "sequence"))
    return Model(module, shapes, ("last_hidden_state", "pooler_output"), {"sequence": tokens})


def _text(tiny: bool, sizes: Mapping[str, int]) -> Model:
    limits = {"vocab_size": VOCABULARY, "max_position_embeddings": 64} if tiny else {}
    return text_model(hf.BertModel(hf.BertConfig(**sizes, **limits)), 12 if tiny else 128)


def bert(tiny: bool) -> Model:
    return _text(tiny, _ENCODER | {"hidden_size": 128} if tiny else {})


def minilm(tiny: bool) -> Model:
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    return _text(tiny, _ENCODER | {"hidden_size": 64, "num_hidden_layers": 1} if tiny else sizes)


def whisper(tiny: bool) -> Model:
    sizes = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
    if tiny:
        sizes = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
    config = hf.WhisperConfig(**sizes, max_source_positions=25 if tiny else 1500)
    module = hf.models.whisper.modeling_whisper.WhisperEncoder(config)
    shape = ("batch", config.num_mel_bins, 2 * config.max_source_positions)
    return Model(module, {"input_features": shape}, ("last_hidden_state",))


def resnet(tiny: bool) -> Model:
    sizes = {"layers": (2, 1, 1, 1), "channels": (8, 8, 16, 16), "base_width": 128, "num_classes": 10} if tiny else {}
    return resizable(timm.create_model("resnet50", **sizes), 64 if tiny else 224)


def resnet_dcn(tiny: bool) -> Model:
    model = resnet(tiny)
    return replace(model, module=with_dcn(model.module), opset=19)


def convnext(tiny: bool) -> Model:
    sizes = {"depths": (1, 1, 1, 1), "dims": (16, 32, 32, 64), "num_classes": 10} if tiny else {}
    return resizable(timm.create_model("convnext_tiny", **sizes), 64 if tiny else 224)


def efficientnet(tiny: bool) -> Model:
    sizes = {"width_mult": 0.25, "depth_mult": 0.3, "num_classes": 10} if tiny else {"width_mult": 1, "depth_mult": 1}
    family = torchvision.models.efficientnet
    blocks, last = family._efficientnet_conf("efficientnet_b0", **sizes)
    module = family.EfficientNet(blocks, 0.2, num_classes=sizes.get("num_classes", 1000), last_channel=last)
    return resizable(module, 64 if tiny else 224)


def mobilenetv3(tiny: bool) -> Model:
    if not tiny:
        return resizable(torchvision.models.mobilenet_v3_large(), 224)
    family = torchvision.models.mobilenetv3
    rows = [(16, 3, 16, 16, False, "RE", 1), (16, 3, 48, 24, True, "RE", 2), (24, 5, 72, 24, True, "HS", 1)]
    blocks = [family.InvertedResidualConfig(*row, dilation=1, width_mult=1) for row in rows]
    return resizable(family.MobileNetV3(blocks, last_channel=64, num_classes=10), 64)


def swinv2(tiny: bool) -> Model:
    sizes = {"img_size": 32, "window_size": 4, "embed_dim": 32, "depths": (2, 1), "num_heads": (1, 2)}
    module = timm.create_model("swinv2_tiny_window8_256", **(sizes | {"num_classes": 10} if tiny else {}))
    return fixed(module, 32 if tiny else 256)


def swin2sr(tiny: bool) -> Model:
    sizes = {"image_size": 16, "embed_dim": 32, "depths": [2], "num_heads": [2], "window_size": 4} if tiny else {}
    config = hf.Swin2SRConfig(**sizes)
    return resizable(hf.Swin2SRForImageSuperResolution(config), config.image_size, "reconstruction")


def _swin(tiny: bool, depths: list[int]) -> Any:
    if not tiny:
        return hf.SwinConfig(out_features=_stages(1, 4))
    heads = [2**stage for stage in range(len(depths))]
    return hf.SwinConfig(
        embed_dim=16, depths=depths, num_heads=heads, window_size=4, out_features=_stages(1, len(heads))
    )


def swin_backbone(tiny: bool) -> Model:
    config = _swin(tiny, [2, 1])
    return resizable(hf.SwinBackbone(config), 72 if tiny else 512, *config.out_features)


def upernet(tiny: bool) -> Model:
    """The pyramid pooling exports only if its bins divide the last map, so that map's side is a multiple of 6."""
    backbone = hf.ConvNextConfig(hidden_sizes=[96, 192, 384, 768], out_features=_stages(1, 4))
    if tiny:
        backbone = hf.ConvNextConfig(
            num_stages=3, hidden_sizes=[16, 32, 32], depths=[1] * 3, out_features=_stages(1, 3)
        )
    sizes = {"hidden_size": 16, "num_labels": 5} if tiny else {"num_labels": 150}
    config = hf.UperNetConfig(backbone_config=backbone, use_auxiliary_head=False, **sizes)
    return fixed(hf.UperNetForSemanticSegmentation(config), 96 if tiny else 384)


def mask2former(tiny: bool) -> Model:
    sizes = dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim"), 64)
    sizes |= {"encoder_feedforward_dim": 64, "dim_feedforward": 64, "num_attention_heads": 2, "num_queries": 10}
    sizes |= {"encoder_layers": 1, "decoder_layers": 3, "num_labels": 5}
    config = hf.Mask2FormerConfig(backbone_config=_swin(tiny, [1] * 4), **(sizes if tiny else {"num_labels": 80}))
    module = hf.Mask2FormerForUniversalSegmentation(config)
    return fixed(module, 128 if tiny else 384, "class_queries_logits", "masks_queries_logits")


def detr(tiny: bool) -> Model:
    backbone = hf.ResNetConfig(**(_RESNET if tiny else {}), out_features=["stage4"])
    config = hf.DetrConfig(backbone_config=backbone, num_labels=5 if tiny else 91, **(_DETECTOR if tiny else {}))
    return resizable(hf.DetrForObjectDetection(config), 96 if tiny else 800, "logits", "pred_boxes")


def deformable_detr(tiny: bool) -> Model:
    backbone = hf.ResNetConfig(**(_RESNET if tiny else {}), out_features=_stages(2, 4))
    sizes = _DETECTOR | {"d_model": 64, "num_labels": 5} if tiny else {"num_labels": 91}
    config = hf.DeformableDetrConfig(backbone_config=backbone, disable_custom_kernels=True, **sizes)
    return fixed(hf.DeformableDetrForObjectDetection(config), 96 if tiny else 800, "logits", "pred_boxes")


def rt_detr(tiny: bool) -> Model:
    backbone = hf.RTDetrResNetConfig(**(_RESNET if tiny else {}), out_features=_stages(2, 4))
    sizes = _DETECTOR | {"encoder_hidden_dim": 32, "encoder_in_channels": [32, 64, 64], "decoder_in_channels": [32] * 3}
    config = hf.RTDetrConfig(backbone_config=backbone, num_labels=5 if tiny else 80, **(sizes if tiny else {}))
    return resizable(hf.RTDetrForObjectDetection(config), 96 if tiny else 640, "logits", "pred_boxes")


def yolo(tiny: bool) -> Model:
    """With statistics from a smaller image, the scores of larger ones would all round to 1, and tie in NMS."""
    module = Yolo(width=8, depth=1, classes=3, most=5) if tiny else Yolo(width=32, depth=2, classes=80, most=20)
    return resizable(module, 224 if tiny else 640, "boxes", "scores", "detections")


ARCHITECTURES: dict[str, Callable[[bool], Model]] = {
    make.__name__: make
    for make in (
        *(vit, dinov2, clip, bert, minilm, whisper),
        *(resnet, resnet_dcn, convnext, efficientnet, mobilenetv3),
        *(swinv2, swin2sr, swin_backbone, upernet, mask2former),
        *(detr, deformable_detr, rt_detr, yolo),
    )
}


def seed(module: torch.nn.Module, example: Callable[[], object]) -> None:
    """Gives every weight an ordinary value, so that each branch counts and activations keep their scale.

    The libraries start layer scales, some norms and some whole layers at zero, which would hide errors behind them.
    `example` runs the module once, and each BatchNorm takes statistics near those that it then sees.
    """
    with torch.no_grad():
        for layer in module.modules():
            for name, weight in layer.named_parameters(recurse=False):
                noise = torch.randn_like(weight)
                if isinstance(layer, torch.nn.Embedding):
                    weight.copy_(noise / 2)
                elif name.endswith("weight") and weight.ndim > 1:
                    weight.copy_(noise / math.sqrt(weight[0].numel()))
                elif weight.ndim == 1 and not name.endswith("bias") and weight.abs().max() < 0.01:
                    weight.copy_(0.3 + noise / 20)
                else:
                    weight.add_(noise / 10)

    def observe(norm: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)) / 2)
        norm.running_var.copy_(inputs[0].square().mean() * (0.5 + torch.rand_like(norm.running_var)))

    with contextlib.ExitStack() as hooks:
        for layer in module.modules():
            if getattr(layer, "running_var", None) is not None:
                hooks.enter_context(layer.register_forward_pre_hook(observe))
        example()


def seeded(model: Model) -> Model:
    """Returns the model ready for inference, with the weights that `seed` gives it."""
    seed(model.module.eval(), lambda: model.run(model.inputs(batch=1)))
    model.module.requires_grad_(False)
    return model


def build(name: str, tiny: bool = True, pretrained: Path | None = None) -> Model:
    """Returns the model on the CPU in float32.

    `pretrained` replaces the seeded weights. It is a local copy of the model's repository on the Hugging Face hub.
    """
    torch.manual_seed(0)
    model = ARCHITECTURES[name](tiny)
    if pretrained is None:
        return seeded(model)
    if isinstance(model.module, hf.PreTrainedModel):
        model = replace(model, module=type(model.module).from_pretrained(pretrained, dtype=torch.float32))
    else:
        model.module.load_state_dict(load_file(pretrained / "model.safetensors"))
    model.module.eval().requires_grad_(False)
    return model


def main(
    folder: Path,
    names: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(ARCHITECTURES)}.")] = None,
    tiny: bool = True,
    dynamo: bool = False,
) -> None:
    """Writes NAME.onnx, and NAME.npz with example inputs and PyTorch's outputs for them."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or ARCHITECTURES:
        model, stem = build(name, tiny), f"{name}_dynamo" if dynamo else name
        arrays: dict[str, Any] = model.inputs()
        arrays |= model.run(arrays)
        np.savez(folder / f"{stem}.npz", **arrays)
        print(model.export(folder / f"{stem}.onnx", "dynamo" if dynamo else "torchscript"))


if __name__ == "__main__":
    typer.run(main)
