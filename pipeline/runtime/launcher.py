"""The `cuda` back end at run time: launches the plan's plugins in order."""

import itertools
import json
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from cuda.bindings import driver as cu

from pipeline.runtime.bundle import PLAN_FILE, WEIGHTS_FILE, Bundle
from pipeline.runtime.gpu import DeviceBuffer, Event, Gpu, Stream, ok
from pipeline.runtime.memory import Lifetime, place
from pipeline.runtime.plugins import Call, Plugin, PluginSpec


@dataclass(frozen=True)
class Step:
    plugin: Plugin
    tensors: list[str]
    """The inputs that are present, then the outputs."""


class Launcher:
    def __init__(self, bundle: Bundle, gpu: Gpu, stream: Stream) -> None:
        plan = json.loads((bundle.path / PLAN_FILE).read_bytes())
        self.steps = [Step(Plugin(PluginSpec.load(step["plugin"])), step["tensors"]) for step in plan["steps"]]
        weights = np.fromfile(bundle.path / WEIGHTS_FILE, np.uint8)
        self.weight_bytes = weights.nbytes
        self._memory = DeviceBuffer(gpu, weights.nbytes)
        if weights.nbytes:
            stream.copy(self._memory.pointer, weights.ctypes.data, weights.nbytes)
            stream.synchronize()
        self.weights = {name: self._memory.pointer + offset for name, offset in plan["weights"].items()}
        self.external = {*self.weights, *bundle.manifest["inputs"], *bundle.manifest["outputs"]}

    def program(self, dims: Mapping[str, int], profile: int, stream: Stream) -> "Launches":
        return Launches(self, dims)


class Launches:
    def __init__(self, launcher: Launcher, dims: Mapping[str, int]) -> None:
        self.launcher = launcher
        self.calls = [Call(step.plugin, dims) for step in launcher.steps]
        last_use = {name: index for index, step in enumerate(launcher.steps) for name in step.tensors}
        lifetimes = [Lifetime(index, call.workspace_bytes(), index, index) for index, call in enumerate(self.calls)]
        for index, step in enumerate(launcher.steps):
            outputs = step.plugin.spec.outputs
            for name, spec in zip(step.tensors[-len(outputs) :], outputs, strict=True):
                if name not in launcher.external:
                    lifetimes.append(Lifetime(name, spec.nbytes(dims), index, last_use[name]))
        self.offsets, self.scratch_bytes = place(lifetimes)

    def enqueue(
        self, pointers: Mapping[str, int], scratch: int, stream: Stream, after: Callable[[int], object] | None = None
    ) -> None:
        where = {key: scratch + offset for key, offset in self.offsets.items()} | {**self.launcher.weights, **pointers}
        for index, (step, call) in enumerate(zip(self.launcher.steps, self.calls, strict=True)):
            call.launch([where[name] for name in step.tensors], where[index], stream.address)
            if after:
                after(index)

    def time_ops(self, pointers: Mapping[str, int], scratch: int, stream: Stream, runs: int) -> dict[str, float]:
        """From events between the launches of one graph. They stop launches overlapping, so times read high."""
        events = [Event(stream.gpu, timed=True) for _ in range(len(self.calls) + 1)]

        def mark(index: int) -> None:
            external = int(cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)
            ok(cu.cuEventRecordWithFlags(events[index + 1].handle, stream.handle, external))

        def marked() -> None:
            mark(-1)
            self.enqueue(pointers, scratch, stream, mark)

        graph = stream.capture(marked)
        samples = []
        for _ in range(runs):
            stream.launch(graph)
            stream.synchronize()
            samples.append([start.milliseconds_to(end) for start, end in itertools.pairwise(events)])
        medians = map(statistics.median, zip(*samples, strict=True))
        return {step.plugin.spec.name: median for step, median in zip(self.launcher.steps, medians, strict=True)}
