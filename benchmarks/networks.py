"""Whole models from their ONNX exports, through the Python call, beside `torch.compile` in fp16 and channels last."""

import functools
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

import pipeline
from benchmarks import held_out, models
from benchmarks.compiled_peer import Peer
from benchmarks.measure import RUNS, Result, Timer, checked, graph_timer, medians, stream_timer, wall_timer
from pipeline.accuracy.limits import DEFAULTS
from pipeline.backends.cuda import Cuda
from pipeline.bundle.bundle import Bundle
from pipeline.ir import Arrays
from pipeline.runtime.engine import Engine

COMMON = ("swinv2", "convnext", "efficientnet", "minilm", "resnet", "vit", "bert")
"""These are timed at batch 32, and the other architectures at batch 8."""
UNCAPTURED = ("resnet_dcn", "yolo")
"""A CUDA graph cannot hold torchvision's deformable convolution or its NMS, so these peers are timed as called."""
KEPT_BOXES = "detections"
"""This output of NMS holds integers that turn on ties, so it is not compared."""


def _as_called(function: Callable[[], object]) -> Timer:
    """Takes few samples, as torchvision's NMS for each class can take a second a call."""
    return stream_timer(function, warmup=1, runs=3)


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
    *(
        Case(name, batch)
        for name in (*models.ARCHITECTURES, *held_out.ARCHITECTURES)
        for batch in (1, _large_batch(name))
    ),
    *(Case(name, 32, precision) for name in COMMON for precision in ("int8", "fp8") if name != "efficientnet"),
]


@dataclass(frozen=True)
class Built:
    """A case's untuned bundle, with its inputs and PyTorch's outputs for them."""

    bundle: Path
    inputs: Arrays
    float32: Arrays
    float16: Arrays


def _model(name: str) -> models.Model:
    return held_out.build(name) if name in held_out.ARCHITECTURES else models.build(name, tiny=False)


def _inputs(model: models.Model, batch: int) -> dict[str, Any]:
    return {name: x.astype(np.float16) if x.dtype.kind == "f" else x for name, x in model.inputs(batch).items()}


def _peer_setup(name: str, batch: int) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    model = _model(name)
    tensors = [torch.as_tensor(array).cuda() for array in _inputs(model, batch).values()]
    tensors = [x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in tensors]
    module = models.Flat(model.module, model.outputs)
    return module.to("cuda", torch.float16, memory_format=torch.channels_last), tensors


def write_model(model: models.Model, name: str, scratch: Path) -> Path:
    """Writes the export, samples to calibrate on, and a config for the sizes that are timed. Returns the config.

    The engine takes and gives fp16, as its peer does.
    """
    batch, samples, half = _large_batch(name), _inputs(model, 2), {"dtype": "float16"}
    np.savez(scratch / f"{name}.npz", **samples)
    config = {
        "onnx": model.export(scratch / f"{name}.onnx").name,
        "backend": "cuda",
        "inputs": {key: {**half} for key, x in samples.items() if x.dtype.kind == "f"},
        "outputs": [key if key == KEPT_BOXES else {"name": key, **half} for key in model.outputs],
        "dims": {**model.dims, "batch": {"min": 1, "opt": batch, "max": batch}},
        "calibration": {"data": f"{name}.npz"},
        "builder": {"tune": False},
    }
    (path := scratch / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return path


def _build(cases: Sequence[Case], scratch: Path) -> dict[Case, Built]:
    """Builds the cases of one model."""
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    model = _model(name := cases[0].model)
    config, inputs = write_model(model, name, scratch), {case.batch: _inputs(model, case.batch) for case in cases}
    bundles = {
        precision: pipeline.build(config, {"precision": precision}, scratch / f"{name}-{precision}", check=False).path
        for precision in {case.precision for case in cases}
    }
    outputs: dict[int, list[Arrays]] = {batch: [] for batch in inputs}
    for dtype in (torch.float32, torch.float16):
        model.module.to("cuda", dtype)
        for batch, arrays in inputs.items():
            outputs[batch].append(model.run(arrays))
    return {case: Built(bundles[case.precision], inputs[case.batch], *outputs[case.batch]) for case in cases}


def _checked_error(case: Case, built: Built, found: Mapping[str, Any]) -> float:
    """Returns the worst output's error. It must be within the precision's limit, or twice that of PyTorch's fp16."""
    errors = []
    for name in built.float32.keys() - {KEPT_BOXES}:
        expected = built.float32[name]
        ours, theirs = (
            float(np.linalg.norm(values - expected) / np.linalg.norm(expected))
            for values in (torch.from_dlpack(found[name]).float().cpu().numpy(), built.float16[name])
        )
        errors.append(checked(ours, max(DEFAULTS[case.precision][0], 2 * theirs), f"{case}, {name}"))
    return max(errors)


def _measure(case: Case, built: Built, peer: Peer) -> Result:
    bundle = Bundle.open(built.bundle)
    dims, _ = bundle.manifest.match([array.shape for array in built.inputs.values()])
    Cuda().tune(bundle, [(dims, built.inputs)])
    engine = Engine(Bundle.open(built.bundle))
    call = functools.partial(engine, **{name: torch.as_tensor(array).cuda() for name, array in built.inputs.items()})
    times = medians({"ours": wall_timer(call, RUNS), "peer": peer})
    notes = {"MiB": engine.time(built.inputs, 0, 1).device_bytes >> 20, "peer MiB": peer.memory >> 20}
    return Result(str(case), times["ours"], "torch.compile", times["peer"], _checked_error(case, built, call()), notes)


def _run_together(cases: Sequence[Case], scratch: Path) -> Iterator[Result]:
    """Builds the engines and compiles the peers first, so that the GPU is quiet while each is tuned and timed."""
    peers = {
        (name, batch): Peer(
            functools.partial(_peer_setup, name, batch), _as_called if name in UNCAPTURED else graph_timer
        )
        for name, batch in {(case.model, case.batch) for case in cases}
    }
    by_model = {case.model: [other for other in cases if other.model == case.model] for case in cases}
    with ProcessPoolExecutor(len(by_model), multiprocessing.get_context("spawn")) as pool:
        builds = {name: pool.submit(_build, group, scratch) for name, group in by_model.items()}
    for key, peer in list(peers.items()):
        try:
            _ = peer.memory
        except EOFError:
            warnings.warn(f"{key[0]} at batch {key[1]} is left out, as its peer failed", stacklevel=1)
            del peers[key]
    for case in [case for case in cases if (case.model, case.batch) in peers]:
        try:
            yield _measure(case, builds[case.model].result()[case], peers[case.model, case.batch])
        except (pipeline.PipelineError, RuntimeError) as failure:
            warnings.warn(f"{case} is left out: {failure}", stacklevel=1)


def run(cases: Sequence[Case], scratch: Path) -> Iterator[Result]:
    names, together = list(dict.fromkeys(case.model for case in cases)), max(len(os.sched_getaffinity(0)) // 2, 1)
    for first in range(0, len(names), together):
        yield from _run_together([case for case in cases if case.model in names[first : first + together]], scratch)
