"""Whole models from their ONNX exports, through the Python call, beside `torch.compile` in fp16 and channels last."""

import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

import pipeline
from benchmarks.compiled_peer import Peer
from benchmarks.measure import RUNS, Result, graph_timer, medians, stream_timer, wall_timer
from benchmarks.models import ARCHITECTURES, Flat, Model, build
from pipeline.bundle.bundle import Bundle
from pipeline.commands.initialize import init

COMMON = ("swinv2", "convnext", "efficientnet", "minilm", "resnet", "vit", "bert")
"""These are timed at batch 32, and the other architectures at batch 8."""
UNCAPTURED = ("resnet_dcn", "yolo")
"""A CUDA graph cannot hold torchvision's deformable convolution or its NMS, so these peers are timed as called."""


def _large_batch(model: str) -> int:
    return 32 if model in COMMON else 8


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    precision: str = "fp16"

    def __str__(self) -> str:
        return f"networks/{self.model}/b{self.batch}" + ("" if self.precision == "fp16" else f":{self.precision}")


CASES = [
    *(Case(model, batch) for model in ARCHITECTURES for batch in (1, _large_batch(model))),
    *(Case(model, 32, precision) for model in COMMON for precision in ("int8", "fp8")),
]


def _peer_setup(name: str, batch: int) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    model = build(name, tiny=False)
    tensors = [torch.as_tensor(array).cuda() for array in model.inputs(batch).values()]
    tensors = [x.half() if x.is_floating_point() else x for x in tensors]
    tensors = [x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in tensors]
    return Flat(model.module, model.outputs).to("cuda", torch.float16, memory_format=torch.channels_last), tensors


def verified_bundle(model: Model, name: str, precision: str, folder: Path) -> Bundle:
    """Builds the config that `init` writes, with the dims narrowed to the sizes that are timed."""
    if not (config := folder / f"{name}.yaml").exists():
        init(model.export(folder / f"{name}.onnx"), folder)
    dims = {**model.dims, "batch": {"min": 1, "opt": _large_batch(name), "max": _large_batch(name)}}
    keys = {"backend": "cuda", "precision": precision} | {f"dims.{dim}": size for dim, size in dims.items()}
    return pipeline.verify(config, keys, folder / f"{name}-{precision}")


def _measure(case: Case, peer: Peer, scratch: Path) -> Result:
    model = build(case.model, tiny=False)
    bundle = verified_bundle(model, case.model, case.precision, scratch)
    engine, report = pipeline.load(bundle), bundle.report
    inputs = {name: torch.as_tensor(array).cuda() for name, array in model.inputs(case.batch).items()}
    times = medians({"ours": wall_timer(functools.partial(engine, **inputs), RUNS), "peer": peer})
    assert report.verification
    error = max(output.relative_error for checked in report.verification.cases for output in checked.outputs.values())
    notes = {"MiB": engine.time(inputs, 0, 1).device_bytes >> 20, "peer MiB": peer.memory >> 20}
    notes |= {"ops raised": len(report.raised)} if report.raised else {}
    return Result(str(case), times["ours"], "torch.compile", times["peer"], error, notes)


def _run_together(cases: Sequence[Case], scratch: Path) -> Iterator[Result]:
    """Compiles all the peers first, so that the GPU is quiet while the engines are tuned and timed."""
    peers = {
        (name, batch): Peer(
            functools.partial(_peer_setup, name, batch), stream_timer if name in UNCAPTURED else graph_timer
        )
        for name, batch in {(case.model, case.batch) for case in cases}
    }
    for key, peer in list(peers.items()):
        try:
            _ = peer.memory
        except EOFError:
            warnings.warn(f"{key[0]} at batch {key[1]} is left out, as its peer failed", stacklevel=1)
            del peers[key]
    for case in [case for case in cases if (case.model, case.batch) in peers]:
        try:
            yield _measure(case, peers[case.model, case.batch], scratch)
        except pipeline.PipelineError as failure:
            warnings.warn(f"{case} is left out: {failure}", stacklevel=1)


def run(cases: Sequence[Case], scratch: Path) -> Iterator[Result]:
    models, together = list(dict.fromkeys(case.model for case in cases)), max(len(os.sched_getaffinity(0)) // 2, 1)
    for first in range(0, len(models), together):
        yield from _run_together([case for case in cases if case.model in models[first : first + together]], scratch)
