"""Chooses each plugin's tactic by timing it on the GPU, at the shapes of `tuning_shapes`.

A tactic that wins alone is then tried in the whole network, where launches overlap and the caches hold other data. The
choices are cached by GPU, library and shape. A tactic that wins at two neighbouring shapes also serves those
between them. At any other shape, the kernel chooses for itself. It also does so if the GPU is busy with other
work, and then nothing is cached.
"""

import contextlib
import functools
import itertools
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from pipeline.backends.contention import is_busy
from pipeline.base.files import cache_dir, digest, write_json
from pipeline.base.logging import note
from pipeline.bundle.plan import Tuned
from pipeline.runtime.engine import Engine
from pipeline.runtime.gpu import DeviceBuffer, Stream
from pipeline.runtime.launcher import Launches
from pipeline.runtime.plugins import DEFAULT_TACTIC, Call

GAIN = 0.97
"""A tactic must take less than this share of the default's time, or it may only be noise."""
NETWORK_GAIN = 0.999
"""The whole network must take less than this share of its time without the tactic."""
REPEATS, ROUNDS, PAIRS = 4, 3, 9
MAX_TRIALS = 32
"""At most this many tactics are tried in the whole network. Later ops keep the tactic that won in isolation."""


def _fastest(call: Call, dims: Mapping[str, int], pointers: Sequence[int], stream: Stream) -> int:
    calls = [Call(call.plugin, dims, tactic) for tactic in call.tactics()]
    workspace = DeviceBuffer(stream.gpu, max(rival.workspace_bytes() for rival in calls))

    def timer(rival: Call) -> Callable[[], list[float]]:
        launch = functools.partial(rival.launch, pointers, workspace.pointer, stream.address)
        launch()
        graph = stream.capture(lambda: [launch() for _ in range(REPEATS)])
        return lambda: stream.time(functools.partial(stream.launch, graph), 1, 2)

    timers = dict(enumerate(map(timer, calls)))
    times: dict[int, list[float]] = {tactic: [] for tactic in timers}
    for _ in range(ROUNDS):
        for tactic, time in timers.items():
            times[tactic] += time()
        medians = {tactic: statistics.median(times[tactic]) / (1 if tactic == 0 else GAIN) for tactic in timers}
        timers = {tactic: time for tactic, time in timers.items() if medians[tactic] < 1.3 * min(medians.values())}
    return min(medians, key=medians.__getitem__)


def _time_ratio(rivals: Sequence[Launches], pointers: Mapping[str, int], scratch: int, stream: Stream) -> float:
    """Returns the first rival's time divided by the second's. Their runs alternate, so that clock drift cancels out."""
    graphs = itertools.cycle([stream.capture(functools.partial(r.enqueue, pointers, scratch, stream)) for r in rivals])
    times = stream.time(lambda: stream.launch(next(graphs)), 2, 2 * PAIRS)
    return statistics.median(np.divide(times[::2], times[1::2]))


def tune(engine: Engine, inputs: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Returns the names of the tactics, by op name, that beat the default at the shapes of these inputs."""
    with engine.prepared(inputs) as (program, pointers, scratch, stream):
        assert isinstance(program, Launches)
        return tune_launches(program, pointers, scratch, stream)


def tuned_ranges(tuned: Sequence[Tuned]) -> list[Tuned]:
    """Returns an entry for the range between each two neighbouring shapes, with the tactics that won at both."""
    ranges = []
    for low, high in itertools.permutations(tuned, 2):
        agreed = {op: tactic for op, tactic in low.tactics.items() if high.tactics.get(op) == tactic}
        between = Tuned(low.gpu, low.dims, agreed, high.dims)
        inside = {tuple(sorted(entry.dims.items())) for entry in tuned if between.covers(entry.dims)}
        if agreed and len(inside) == 2:
            ranges.append(between)
    return ranges


def tune_launches(program: Launches, pointers: Mapping[str, int], scratch: int, stream: Stream) -> dict[str, str]:
    """Does what `tune` does, for launches with default tactics and the arguments of their `enqueue`."""
    records: dict[str, Path] = {}
    tactics: dict[Path, str] = {}
    fresh: list[Path] = []
    was_busy = functools.cache(lambda: is_busy(stream))  # asked only if there is something to time

    def chosen(without: Path | None = None) -> dict[str, str]:
        return {
            op: tactics[path] for op, path in records.items() if tactics[path] != DEFAULT_TACTIC and path != without
        }

    where = program.addresses(pointers, scratch)

    def choose(index: int) -> None:  # right after the op has run, so that its operands are real
        call = program.calls[index]
        names = call.tactic_names()
        if len(names) == 1 or call.plugin.spec.aliases:
            return
        record = cache_dir("tactics") / digest(stream.gpu.name, call.identity())[:32]
        records[call.plugin.spec.name] = record
        with contextlib.suppress(OSError, ValueError):
            tactics[record] = json.loads(record.read_bytes())
        if tactics.get(record) not in names:
            operands = [where[name] for name in program.launcher.steps[index].tensors]
            tactics[record] = names[0 if was_busy() else _fastest(call, program.dims, operands, stream)]
            fresh.append(record)

    program.enqueue(pointers, scratch, stream, choose)
    for record in [record for record in fresh if tactics[record] != DEFAULT_TACTIC][:MAX_TRIALS]:
        rivals = [Launches(program.launcher, program.dims, chosen(without)) for without in (None, record)]
        needed = max(rival.scratch_bytes for rival in rivals)
        larger = DeviceBuffer(stream.gpu, needed) if needed > program.scratch_bytes else None
        if _time_ratio(rivals, pointers, larger.pointer if larger else scratch, stream) > NETWORK_GAIN:
            tactics[record] = DEFAULT_TACTIC
    if fresh and (was_busy() or is_busy(stream)):
        shapes = "".join(f", {dim} = {size}" for dim, size in program.dims.items())
        note(
            "build", f"not tuned{shapes}: other work is using the GPU. To tune later, delete the bundle and rebuild it"
        )
        tactics |= dict.fromkeys(fresh, DEFAULT_TACTIC)
        return chosen()
    for record in fresh:
        write_json(record, tactics[record])
    return chosen()
