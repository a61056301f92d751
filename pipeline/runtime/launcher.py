"""The `cuda` back end at run time: launches the plan's plugins in order."""

import itertools
import statistics
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

import numpy as np

from pipeline.base.errors import MachineError
from pipeline.base.specs import Spec
from pipeline.base.targets import Target
from pipeline.bundle.bundle import WEIGHTS_FILE, Bundle
from pipeline.bundle.manifest import Manifest
from pipeline.bundle.plan import Step
from pipeline.runtime.executor import mismatch
from pipeline.runtime.gpu import DeviceBuffer, Event, Gpu, Stream
from pipeline.runtime.memory import Lifetime, place
from pipeline.runtime.plugins import Call, Plugin


def share_buffers(
    steps: Sequence[Step], outputs: Collection[str]
) -> tuple[dict[str, tuple[Spec, int, int]], dict[str, str]]:
    """Returns the buffers, each with its first and last step, and the home of each tensor between the steps.

    A home is a buffer, or the name of an input, an output or a weight. A view shares the home of its operand. So does a
    result that is computed in place, if that is a buffer which nothing else needs. If either is an output, the buffer
    becomes that output.
    """
    last_use = {name: index for index, step in enumerate(steps) for name in step.tensors}
    buffers: dict[str, tuple[Spec, int, int]] = {}
    homes: dict[str, str] = {}
    for index, step in enumerate(steps):
        plugin, places = step.plugin, [homes.get(name, name) for name in step.tensors]
        sources = {output: places[sum(map(bool, plugin.inputs[:operand]))] for output, operand in plugin.aliases}
        for number, (name, spec) in enumerate(zip(step.tensors[-len(plugin.outputs) :], plugin.outputs, strict=True)):
            home = sources.get(number, name)
            free = home in buffers and buffers[home][2] == index and places.count(home) == 1
            home = home if step.view or free else name
            if name in outputs:
                if buffers.pop(home, None):
                    homes |= {tensor: name for tensor, place in homes.items() if place == home}
                continue
            homes[name] = home
            if home == name:
                buffers[name] = (spec, index, last_use[name])
            elif home in buffers:
                buffers[home] = (spec, buffers[home][1], max(buffers[home][2], last_use[name]))
    return buffers, homes


class Launcher:
    def __init__(self, bundle: Bundle, gpu: Gpu, stream: Stream) -> None:
        plan = bundle.plan
        self.steps, self.plugins = plan.steps, [Plugin(step.plugin) for step in plan.steps]
        self.tuned = [entry for entry in plan.tuned if entry.gpu == gpu.name]
        weights = np.fromfile(bundle.path / WEIGHTS_FILE, np.uint8)
        self.weight_bytes = weights.nbytes
        self._memory = DeviceBuffer(gpu, weights.nbytes)
        if weights.nbytes:
            stream.copy(self._memory.pointer, weights.ctypes.data, weights.nbytes)
            stream.synchronize()
        self.weights = {weight.name: self._memory.pointer + weight.offset for weight in plan.weights}
        self.buffers, self.homes = share_buffers(plan.steps, bundle.manifest.outputs)

    @classmethod
    def check_machine(cls, manifest: Manifest, gpu: Gpu) -> None:
        if manifest.plugins and not Target(manifest.architectures).runs_on(gpu.architecture):
            advice = "Rebuild it here, or list this GPU in builder.architectures"
            raise MachineError(f"the bundle's plugins are {mismatch(manifest, gpu)}. {advice}")

    def program(self, dims: Mapping[str, int], profile: int, stream: Stream) -> "Launches":
        return Launches(self, dims, next((entry.tactics for entry in self.tuned if entry.covers(dims)), {}))


class Launches:
    def __init__(self, launcher: Launcher, dims: Mapping[str, int], tactics: Mapping[str, str]) -> None:
        self.launcher = launcher
        self.dims = dims
        self.calls = [Call(plugin, dims) for plugin in launcher.plugins]
        for call in self.calls:
            if tactic := tactics.get(call.plugin.spec.name):
                call.use_tactic(tactic)
        lifetimes = [Lifetime(index, call.workspace_bytes(), index, index) for index, call in enumerate(self.calls)]
        lifetimes += [
            Lifetime(name, spec.nbytes(dims), first, last) for name, (spec, first, last) in launcher.buffers.items()
        ]
        self.offsets, self.scratch_bytes = place(lifetimes)

    def addresses(self, pointers: Mapping[str, int], scratch: int) -> dict[Hashable, int]:
        """Returns the address of each tensor by name, and of each step's workspace by index."""
        placed = {key: scratch + offset for key, offset in self.offsets.items()}
        placed.update([*self.launcher.weights.items(), *pointers.items()])
        return placed | {name: placed[home] for name, home in self.launcher.homes.items() if name not in pointers}

    def enqueue(
        self, pointers: Mapping[str, int], scratch: int, stream: Stream, after: Callable[[int], object] | None = None
    ) -> None:
        where = self.addresses(pointers, scratch)
        for index, (step, call) in enumerate(zip(self.launcher.steps, self.calls, strict=True)):
            call.launch([where[name] for name in step.tensors], where[index], stream.address)
            if after:
                after(index)

    def time_ops(self, pointers: Mapping[str, int], scratch: int, stream: Stream, runs: int) -> dict[str, float]:
        """Times the ops with events between the launches of one graph. They stop overlap, so times read high."""
        events = [Event(stream.gpu, timed=True) for _ in range(len(self.calls) + 1)]

        def mark(index: int) -> None:
            stream.record_in_graph(events[index + 1])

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
        return {step.plugin.name: median for step, median in zip(self.launcher.steps, medians, strict=True)}
