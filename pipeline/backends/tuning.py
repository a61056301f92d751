"""Chooses each plugin's tactic by timing it on the GPU, at the shapes that the profiles name.

The choices are cached by GPU, library and shape. At any other shape, the kernel chooses for itself.
"""

import contextlib
import functools
import json
import statistics
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from pipeline.files import cache_dir, digest, write_json
from pipeline.runtime.engine import Engine
from pipeline.runtime.gpu import DeviceBuffer, Stream
from pipeline.runtime.launcher import Launches
from pipeline.runtime.plugins import Call

GAIN = 0.97
"""A tactic must take less than this share of the default's time, or it may only be noise."""
REPEATS, ROUNDS = 4, 3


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


def tune(engine: Engine, inputs: Mapping[str, np.ndarray]) -> dict[str, int]:
    """The tactics, by op name, that beat the default at the shapes of these inputs."""
    chosen: dict[str, int] = {}
    with engine.prepared(inputs) as (program, pointers, scratch, stream):
        assert isinstance(program, Launches)
        where = program.addresses(pointers, scratch)

        def choose(index: int) -> None:  # right after the op has run, so that its operands are real
            call = program.calls[index]
            if len(call.tactics()) == 1 or call.plugin.spec.aliases:
                return
            record = cache_dir("tactics") / digest(engine.gpu.name, call.identity())[:32]
            tactic = None
            with contextlib.suppress(OSError, ValueError):
                tactic = json.loads(record.read_bytes())
            if tactic not in call.tactics():
                operands = [where[name] for name in program.launcher.steps[index].tensors]
                write_json(record, tactic := _fastest(call, program.dims, operands, stream))
            if tactic:
                chosen[call.plugin.spec.name] = tactic

        program.enqueue(pointers, scratch, stream, choose)
        stream.synchronize()
    return chosen
