"""What Swin-T costs around its graph: calling it from Python and from C, loading it, and serving dynamic shapes."""

import functools
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

import pipeline
from benchmarks.c_example import compile_example
from benchmarks.measure import RUNS, Result, engine_timer, medians, relative_error, wall_timer
from benchmarks.swin import CONFIGS, PRETRAINED
from pipeline.serving.c_export import export_c
from pipeline.stages.build import start_engine

CASES = ["host/swin-t"]
TURNS = 40
"""Turns are short, because the GPU's clock drifts by more than a call adds."""
C_TURNS, C_RUNS = 5, 100
"""The C example times its second round of C_RUNS launches, and so does its peer."""
_LOAD = """
import sys, time, pipeline.runtime.gpu
pipeline.runtime.gpu.get_gpu().context
start = time.perf_counter()
pipeline.load(sys.argv[1])
print(1000 * (time.perf_counter() - start))
"""


def _from_c(example: Path, image: np.ndarray, replay: Callable[[], object], expected: torch.Tensor) -> Result:
    """Sets the time that the C example reports for its graph against that of Python's graph, in turns."""
    command = [str(example), str(example.parent), ",".join(map(str, image.shape))]
    times, bare = [], []
    for _ in range(C_TURNS):
        done = subprocess.run(command, input=image.tobytes(), capture_output=True, check=True)
        times.append(float(done.stderr.splitlines()[-1].split()[0]))
        bare.append([wall_timer(replay, C_RUNS)()[0] for _ in range(2)][-1])
    found = torch.frombuffer(bytearray(done.stdout), dtype=expected.dtype).view_as(expected).cuda()
    wall, peer = statistics.median(times), statistics.median(bare)
    notes = {"µs more": round(1000 * (wall - peer)), "values differ": int((found != expected).sum())}
    return Result(f"host/b{len(image)},c", wall, "launching the graph", peer, relative_error(found, expected), notes)


def run(cases: Sequence[str], scratch: Path, swin_t_weights: Path | None) -> Iterator[Result]:
    if not cases:
        return
    config, settings = CONFIGS / "swin.yaml", {"weights": swin_t_weights or PRETRAINED, "backend": "cuda"}
    bundle = pipeline.verify(config, settings | {"dims.batch.max": 32}, scratch / "host")
    engine, example = pipeline.load(bundle), compile_example(export_c(bundle, scratch / "host-c"))
    for batch in (1, 32):
        image = torch.randn(batch, 3, 224, 224, device="cuda")
        array, expected = image.cpu().numpy(), torch.from_dlpack(engine(image=image)["logits"])
        with engine.prepared({"image": image}) as (program, pointers, memory, stream):
            replay = functools.partial(
                stream.launch, stream.capture(functools.partial(program.enqueue, pointers, memory, stream))
            )
        for label, value, calls in (
            ("cuda-arrays,in-a-row", image, RUNS),
            ("cuda-arrays,one-call", image, 1),
            ("numpy", array, 1),
        ):
            error = relative_error(torch.from_dlpack(engine(image=value)["logits"]).cuda(), expected)
            call = functools.partial(engine, image=value)
            timers = {"call": wall_timer(call, calls), "graph": wall_timer(replay, calls)}
            wall, bare = medians(timers, TURNS).values()
            notes = {"µs more": round(1000 * (wall - bare))}
            yield Result(f"host/b{batch},{label}", wall, "launching the graph", bare, error, notes)
        yield _from_c(example, array, replay, expected)
    static = start_engine(pipeline.compile(config, settings | {"dims.batch": 32}))
    times = medians(
        {name: engine_timer(rival, {"image": image}) for name, rival in (("dynamic", engine), ("static", static))}
    )
    loading = float(subprocess.run([sys.executable, "-c", _LOAD, bundle.path], capture_output=True, check=True).stdout)
    error = relative_error(static(image=image)["logits"], expected)
    yield Result(
        "host/b32,dynamic", times["dynamic"], "a static bundle", times["static"], error, {"ms to load": round(loading)}
    )
