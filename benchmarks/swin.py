"""Swin beside `torch.compile` in fp16 as a CUDA graph, with the faster of timm's two attention forms."""

import functools
import gc
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
from safetensors.torch import load_file, save_file

import pipeline
from benchmarks.measure import Result, checked, engine_timer, graph_timer, medians, relative_error, start
from pipeline.checks.metrics import DEFAULTS
from pipeline.graph.weights import download

CONFIGS = Path(__file__).parents[1] / "configs"
PRETRAINED = "hf://timm/swin_tiny_patch4_window7_224.ms_in1k"
MODELS = {
    "swin-t": ("swin.yaml", "swin_tiny_patch4_window7_224"),
    "swin-s": ("swin_small.yaml", "swin_small_patch4_window7_224"),
    "swin-b": ("swin_base.yaml", "swin_base_patch4_window7_224"),
    "swin-b384": ("swin_base_384.yaml", "swin_base_patch4_window12_384"),
}


@dataclass(frozen=True)
class Case:
    model: str
    batch: int

    def __str__(self) -> str:
        return f"{self.model}/b{self.batch}"


CASES = [
    *(Case("swin-t", batch) for batch in (1, 3, 17, 32, 100, 128)),
    Case("swin-s", 32),
    Case("swin-b", 32),
    Case("swin-b384", 8),
]


def timm_model(model: str, weights: Path | None = None, fused_attention: bool = False) -> torch.nn.Module:
    """In float32 on the GPU. Without `weights`, they are seeded."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    network = timm.create_model(MODELS[model][1]).eval().requires_grad_(False)
    if weights:
        network.load_state_dict(timm.models.swin_transformer.checkpoint_filter_fn(load_file(weights), network))
    for module in network.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = fused_attention
    return network.cuda()


def _images(network: torch.nn.Module, batch: int) -> torch.Tensor:
    return torch.randn(batch, *network.default_cfg["input_size"], device="cuda")


def _compile_peer(case: Case, fused_attention: bool) -> None:
    network = timm_model(case.model, None, fused_attention).half()
    torch.compile(network, dynamic=False)(_images(network, case.batch).half())


def _compile_peers(cases: Sequence[Case]) -> None:
    """Fills Inductor's cache on all cores, before anything is timed."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for job in [pool.submit(_compile_peer, case, fused) for case in reversed(cases) for fused in (False, True)]:
            job.result()


def run(cases: Sequence[Case], scratch: Path, swin_t_weights: Path | None) -> Iterator[Result]:
    """Swin-T has its pretrained weights; the larger models, seeded ones."""
    _compile_peers(cases)
    torch._dynamo.config.recompile_limit = 64
    for model in dict.fromkeys(case.model for case in cases):
        weights = scratch / f"{model}.safetensors"
        if model == "swin-t":
            weights = swin_t_weights or download(PRETRAINED)
        else:
            save_file(timm_model(model).state_dict(), weights)
        engine = start(pipeline.compile(CONFIGS / MODELS[model][0], {"weights": weights}), scratch / model)
        reference = timm_model(model, weights)
        for case in [case for case in cases if case.model == model]:
            inputs = {"image": _images(reference, case.batch)}
            error = relative_error(engine(**inputs)["logits"], reference(inputs["image"]))
            timers, memory = {"ours": engine_timer(engine, inputs)}, {}
            for form, fused in (("matmul", False), ("sdpa", True)):
                before = torch.cuda.memory_allocated()
                peer = torch.compile(timm_model(model, weights, fused).half(), dynamic=False)
                call = functools.partial(peer, inputs["image"].half())
                call()
                torch.cuda.reset_peak_memory_stats()
                call()
                memory[form] = torch.cuda.max_memory_allocated() - before
                timers[form] = graph_timer(call)
                del peer, call
            times = medians(timers)
            form = min(memory, key=times.__getitem__)
            notes = {"MiB": engine.time(inputs, 0, 1).device_bytes >> 20, "peer MiB": memory[form] >> 20}
            error = checked(error, DEFAULTS["fp16"][0], str(case))
            yield Result(str(case), times["ours"], f"torch.compile ({form})", times[form], error, notes)
            del timers
            gc.collect()
