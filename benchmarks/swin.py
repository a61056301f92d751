"""Swin beside `torch.compile` in fp16 as a CUDA graph, with the faster of timm's two attention forms.

Where an edition of TensorRT can run, its engine of native layers is timed too.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import load_file, save_file
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

import pipeline
from benchmarks.compiled_peer import Peer
from benchmarks.measure import Result, Timer, checked, engine_timer, medians, relative_error
from pipeline.accuracy.limits import DEFAULTS
from pipeline.accuracy.photos import list_photos, read_photo
from pipeline.backends.selection import BACKENDS
from pipeline.config.schema import Images
from pipeline.frontends.yaml.weights import download
from pipeline.runtime.engine import Engine
from pipeline.runtime.gpu import find_gpu
from pipeline.stages.build import start_engine

CONFIGS = Path(__file__).parents[1] / "configs"
PRETRAINED = "hf://timm/swin_tiny_patch4_window7_224.ms_in1k"
MODELS = {
    "swin-t": ("swin.yaml", "swin_tiny_patch4_window7_224"),
    "swin-s": ("swin_small.yaml", "swin_small_patch4_window7_224"),
    "swin-b": ("swin_base.yaml", "swin_base_patch4_window7_224"),
    "backbone": ("swin_backbone.yaml", "swin_tiny_patch4_window7_224"),
    "swin-b384": ("swin_base_384.yaml", "swin_base_patch4_window12_384"),
}


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    precision: str = "fp16"
    """fp16 and fp32 are timed against `torch.compile` in the same type, and the others against our own fp16."""

    def __str__(self) -> str:
        return f"{self.model}/b{self.batch}" + ("" if self.precision == "fp16" else f":{self.precision}")


CASES = [
    *(Case("swin-t", batch) for batch in (1, 3, 8, 17, 32, 100, 128)),
    Case("swin-s", 32),
    Case("swin-b", 32),
    Case("swin-b384", 8),
    Case("backbone", 1),
    Case("swin-t", 32, "fp32"),
    Case("swin-t", 128, "bf16"),
    *(
        Case(*size, precision)
        for precision in ("int8", "fp8")
        for size in (("swin-t", 1), ("swin-t", 128), ("swin-b", 32))
    ),
]


def _sides(model: str) -> tuple[int, int]:
    return {"backbone": (800, 1344), "swin-b384": (384, 384)}.get(model, (224, 224))


class Backbone(torch.nn.Module):
    """timm's stages, giving NCHW maps. timm pads after its shift; detection models pad before it, and so does this."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.patch_embed, self.layers = network.patch_embed, network.layers
        for stage in self.layers:
            for block in stage.blocks:
                block._attn = functools.partial(self._padded, block._attn)

    @staticmethod
    def _padded(attend: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        _, height, width, _ = x.shape
        return attend(torch.nn.functional.pad(x, (0, 0, 0, -width % 7, 0, -height % 7)))[:, :height, :width]

    def forward(self, image: torch.Tensor) -> list[torch.Tensor]:
        x, maps = self.patch_embed(image), []
        for stage in self.layers:
            x = stage(x)
            maps.append(x.permute(0, 3, 1, 2).contiguous())
        return maps


def timm_model(model: str, weights: Path | None = None, fused_attention: bool = False) -> torch.nn.Module:
    """Returns the model in float32 on the GPU. Without `weights`, they are seeded."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    network = timm.create_model(MODELS[model][1], img_size=_sides(model)).eval().requires_grad_(False)
    if weights:
        network.load_state_dict(timm.models.swin_transformer.checkpoint_filter_fn(load_file(weights), network))
    for module in network.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = fused_attention
    return (Backbone(network) if model == "backbone" else network).cuda()


def _photos(model: str, batch: int) -> torch.Tensor:
    """Returns the shipped photos, then crops of them. The accuracy limits are for real images, not for noise."""
    paths, random = list_photos(CONFIGS / "photos"), np.random.default_rng(0)
    options, shape = Images(mean=IMAGENET_DEFAULT_MEAN, std=IMAGENET_DEFAULT_STD), (3, *_sides(model))
    rows = [
        read_photo(paths[i % len(paths)], shape, options, random if i >= len(paths) else None) for i in range(batch)
    ]
    return torch.from_numpy(np.ascontiguousarray(np.stack(rows))).cuda()


def _peer_setup(case: Case, weights: Path, fused_attention: bool) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    dtype = torch.float32 if case.precision == "fp32" else torch.float16
    return timm_model(case.model, weights, fused_attention).to(dtype), [_photos(case.model, case.batch).to(dtype)]


def _weights(model: str, scratch: Path, swin_t_weights: Path | None) -> Path:
    """Swin-T has its pretrained weights; the larger models, seeded ones."""
    if model in ("swin-t", "backbone"):
        return swin_t_weights or download(PRETRAINED)
    save_file(timm_model(model).state_dict(), scratch / f"{model}.safetensors")
    return scratch / f"{model}.safetensors"


def _tensorrt_here() -> str | None:
    gpu, editions = find_gpu(), (BACKENDS["tensorrt"], BACKENDS["tensorrt-rtx"])
    return next((one.name for one in editions if not (one.cannot_build(gpu) or one.cannot_run(gpu))), None)


def run(cases: Sequence[Case], scratch: Path, swin_t_weights: Path | None) -> Iterator[Result]:
    weights = {model: _weights(model, scratch, swin_t_weights) for model in {case.model for case in cases}}
    peers = {
        case: {
            form: Peer(functools.partial(_peer_setup, case, weights[case.model], form == "sdpa"))
            for form in ("matmul", "sdpa")
        }
        for case in cases
        if case.precision in ("fp16", "fp32")
    }

    @functools.cache
    def engine(model: str, precision: str, backend: str = "cuda", impl: str = "plugin") -> Engine:
        keys = {"weights": weights[model], "precision": precision, "backend": backend, "impl": impl}
        return start_engine(pipeline.compile(CONFIGS / MODELS[model][0], keys))

    references = {model: timm_model(model, path) for model, path in weights.items()}
    memory = {case: {form: peer.memory for form, peer in forms.items()} for case, forms in peers.items()}
    for case in cases:  # the peers have all compiled, so the GPU is quiet
        ours = engine(case.model, case.precision)
        inputs = {"image": _photos(case.model, case.batch)}
        expected = references[case.model](inputs["image"])
        pairs = zip(ours(**inputs).values(), expected if case.model == "backbone" else [expected], strict=True)
        error = max(checked(relative_error(*pair), DEFAULTS[case.precision][0], str(case)) for pair in pairs)
        rivals: Mapping[str, Timer] = peers.get(case) or {"fp16": engine_timer(engine(case.model, "fp16"), inputs)}
        native: dict[str, Timer] = {}
        if case in peers and (edition := _tensorrt_here()):
            try:
                native[edition] = engine_timer(engine(case.model, case.precision, edition, "native"), inputs)
            except pipeline.PipelineError as failure:
                warnings.warn(f"{case}: {edition} is left out: {failure}", stacklevel=1)
        times = medians({"ours": engine_timer(ours, inputs), **rivals, **native})
        best = min(rivals, key=times.__getitem__)
        notes: dict[str, float] = {"MiB": ours.time(inputs, 0, 1).device_bytes >> 20}
        notes |= {"peer MiB": memory[case][best] >> 20} if case in peers else {}
        notes |= {f"native {name} ms": round(times[name], 3) for name in native}
        label = f"torch.compile ({best})" if case in peers else "our fp16"
        yield Result(str(case), times["ours"], label, times[best], error, notes)
