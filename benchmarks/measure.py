"""Timing, and the record of one comparison."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch

from pipeline.runtime.engine import Engine

WARMUP, RUNS, ROUNDS = 10, 40, 6
REPEATS = 10
"""A single op runs this many times in one graph."""


@dataclass(frozen=True)
class Result:
    case: str
    ms: float
    peer: str
    peer_ms: float
    relative_error: float
    """Of the outputs that were timed, against an independent reference."""
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def speedup(self) -> float:
        return self.peer_ms / self.ms


Timer = Callable[[], list[float]]


def engine_timer(engine: Engine, inputs: Mapping[str, Any]) -> Timer:
    return lambda: engine.time(inputs, WARMUP, RUNS).milliseconds


def kernels_timer(engine: Engine, inputs: Mapping[str, Any]) -> Timer:
    """Runs the network several times in one graph. Like `profiler_timer`, that leaves out the cost of starting it."""

    def time() -> list[float]:
        with engine.prepared(inputs) as (program, pointers, scratch, stream):
            graph = stream.capture(lambda: [program.enqueue(pointers, scratch, stream) for _ in range(REPEATS)])  # type: ignore[func-returns-value]
            return [milliseconds / REPEATS for milliseconds in stream.time(lambda: stream.launch(graph), 1, 5)]

    return time


def stream_timer(function: Callable[[], object], warmup: int = WARMUP, runs: int = RUNS) -> Timer:
    def time() -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
        for _ in range(warmup):
            function()
        events[0].record()
        for event in events[1:]:
            function()
            event.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in itertools.pairwise(events)]

    return time


def wall_timer(call: Callable[[], object], calls: int, samples: int = 8) -> Timer:
    """Times each of `calls` in a row on the host's clock, until the GPU has finished them."""

    def once() -> float:
        start = perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        return 1000 * (perf_counter() - start) / calls

    return lambda: [once() for _ in range(math.ceil(samples / calls))]


def _captured(function: Callable[[], object]) -> Callable[[], None]:
    """Returns a function that replays this one as a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    with torch.cuda.graph(graph, stream=stream):
        function()
    return lambda _owns_the_tensors=function: graph.replay()  # type: ignore[misc]


def graph_timer(function: Callable[[], object]) -> Timer:
    """Times a PyTorch function as `Engine.time` does an engine: one CUDA graph, replayed between events."""
    return stream_timer(_captured(function))


def repeated_timer(function: Callable[[], object]) -> Timer:
    """Times a PyTorch function as `kernels_timer` does an engine. The host is slower than one short kernel."""
    graph = _captured(lambda: deque((function() for _ in range(REPEATS)), 0))
    time = stream_timer(graph, warmup=1, runs=5)
    return lambda: [milliseconds / REPEATS for milliseconds in time()]


def profiler_timer(function: Callable[[], object]) -> Timer:
    """Sums a function's kernel times with the profiler, for one that a CUDA graph does not capture whole."""

    def time() -> list[float]:
        function()
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(WARMUP):
                function()
            torch.cuda.synchronize()
        return [sum(event.self_device_time_total for event in profile.key_averages()) / WARMUP / 1000]

    return time


def medians(timers: Mapping[str, Timer], rounds: int = ROUNDS) -> dict[str, float]:
    """The rivals take turns, each as often first as last, so that they see the same clocks and temperature."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for turn in range(rounds):
        for name in list(timers)[:: -1 if turn % 2 else 1]:
            samples[name] += timers[name]()
    return {name: statistics.median(values) for name, values in samples.items()}


def relative_error(found: Any, reference: torch.Tensor) -> float:
    return float((torch.from_dlpack(found).float() - reference.float()).norm() / reference.float().norm())


def checked(error: float, limit: float, case: str) -> float:
    if not error <= limit:
        raise RuntimeError(f"{case}: the relative error is {error:.3g}, over the limit of {limit:g}")
    return error
