"""Tunes the plugins of a TensorRT network before it is built, and stores the results in their descriptions.

TensorRT's own tuning keeps one tactic for a whole profile. So the plugins are timed outside it, by the `cuda` back
end's tuner. The results hold only for this GPU, so they go into the engine and not into `network.onnx`.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from pipeline.backends.network_file import Layers
from pipeline.backends.tuning import tune_launches
from pipeline.base.dtypes import DTYPES, numpy_dtype
from pipeline.base.files import write_json
from pipeline.base.specs import Spec
from pipeline.bundle.bundle import NETWORK_FILE, PLAN_FILE, PLUGINS_FOLDER, Bundle
from pipeline.bundle.plan import Plan, PluginSpec, Step, Tuned
from pipeline.bundle.records import dump
from pipeline.ir import Domain, Network
from pipeline.ir.sweep import tuning_shapes
from pipeline.runtime import adapter
from pipeline.runtime.description import Description
from pipeline.runtime.gpu import DeviceBuffer, Gpu, Stream, find_gpu
from pipeline.runtime.launcher import Launcher, Launches
from pipeline.runtime.plugins import Call, Plugin, load_library

TUNED_FILE = "tuned.onnx"
MAX_SHAPES = 10_000
"""A layer with more shapes than this is not measured, and its workspace covers every tactic."""


@contextlib.contextmanager
def tuned_network(bundle: Bundle, network: Network, plan: Plan, tune: bool) -> Iterator[Path]:
    """Yields a copy of the bundle's network whose plugins hold their workspace size and, with `tune`, their tactics."""
    for name, needs in bundle.manifest.plugins.items():
        load_library(bundle.path / PLUGINS_FOLDER / name, needs)
    steps = [step for step in plan.steps if _has_tactics(step.plugin, network.domain)]
    choices = time_tactics(bundle, replace(plan, steps=steps), tuning_shapes(network)) if tune and steps else []

    layers, texts, peaks = Layers(network), {}, DefaultWorkspaces(network.domain)
    names = {step.plugin.name for step in steps}
    for step in plan.steps:
        layer, _ = layers.describe(step.plugin)
        if layer.plugin.name in names:
            texts[layer.dump().encode()] = with_tuning(layer, choices, peaks.largest(layer)).dump().encode()
    model = onnx.load(bundle.path / NETWORK_FILE, load_external_data=False)
    for attr in (attr for node in model.graph.node for attr in node.attribute if attr.name == adapter.FIELD):
        attr.s = texts.get(attr.s, attr.s)
    path = bundle.path / TUNED_FILE  # beside the weights, which it names by a relative path
    path.write_bytes(model.SerializeToString())
    try:
        yield path
    finally:
        path.unlink()


def _has_tactics(spec: PluginSpec, domain: Domain) -> bool:
    plugin = Plugin(spec)
    return any(len(Call(plugin, case.dims).tactics()) > 1 for case in domain.cases())


class DefaultWorkspaces:
    """Measures what kernels need when they choose for themselves. Layers that differ only in name are measured once."""

    def __init__(self, domain: Domain) -> None:
        self.domain = domain
        self._largest: dict[str, int] = {}

    def largest(self, layer: Description) -> int | None:
        """Returns the layer's largest workspace, or None if it has too many shapes to try.

        Every shape is tried, as a kernel may need the most just before it changes to a fused launch.
        """
        grid = self.domain.grid(set(layer.dims)) if layer.dims else {}
        if any(len(values) > MAX_SHAPES for values in grid.values()):
            return None
        if (key := replace(layer, plugin=replace(layer.plugin, name="")).dump()) not in self._largest:
            plugin, points = (
                Plugin(layer.plugin),
                list(zip(*(values.tolist() for values in grid.values()), strict=True)),
            )
            calls = (Call(plugin, dict(zip(grid, point, strict=True))) for point in points or [()])
            self._largest[key] = max(call.workspace_bytes() for call in calls)
        return self._largest[key]


def with_tuning(layer: Description, choices: Sequence[Tuned], default_workspace: int | None) -> Description:
    """Returns the layer with its tactics among `choices`, and a workspace for those and for the kernel's own choice.

    A tactic is stored by number, as an engine is bound to one kernel library and one architecture.
    """
    plugin, tactics, sizes = Plugin(layer.plugin), {}, []
    for choice in choices:
        if name := choice.tactics.get(layer.plugin.name):
            tactic = Call(plugin, choice.dims).tactic_names().index(name)
            tactics[tuple(choice.dims[dim] for dim in layer.dims)] = tactic
            sizes.append(Call(plugin, choice.dims, tactic).workspace_bytes())
    workspace = None if default_workspace is None else max([default_workspace, *sizes])
    return replace(layer, tactics=tactics, workspace_bytes=workspace)


def time_tactics(bundle: Bundle, plan: Plan, shapes: Sequence[Mapping[str, int]]) -> list[Tuned]:
    """Returns the tactics that beat the default at each of these dims, or none without a GPU."""
    if not isinstance(gpu := find_gpu(), Gpu):
        return []
    write_json(bundle.path / PLAN_FILE, dump(plan))
    with gpu:
        stream = Stream(gpu)
        # With no outputs, every result is placed in the scratch memory.
        launcher = Launcher(Bundle(bundle.path, replace(bundle.manifest, outputs={})), gpu, stream)
        (bundle.path / PLAN_FILE).unlink()
        operands = outside_operands(plan)
        return [Tuned(gpu.name, dims, _tune_at(launcher, operands, dims, stream)) for dims in shapes]


def outside_operands(plan: Plan) -> dict[str, Spec]:
    """Returns the tensors that the plan reads, but that are neither its weights nor its results."""

    def operands(step: Step) -> Iterator[tuple[str, Spec]]:
        return zip(step.tensors, filter(None, step.plugin.inputs), strict=False)

    inside = {weight.name for weight in plan.weights}
    inside.update(name for step in plan.steps for name in step.tensors[-len(step.plugin.outputs) :])
    return {name: spec for step in plan.steps for name, spec in operands(step) if name not in inside}


def _tune_at(
    launcher: Launcher, operands: Mapping[str, Spec], dims: Mapping[str, int], stream: Stream
) -> dict[str, str]:
    """Tunes the launches at these dims. Native layers cannot run yet, so all operands of a dtype share one stand-in.

    It holds random values from 0 to 1, which makes it zeros in an integer type, so that any index is in range.
    """
    stand_ins = {}
    for dtype in {spec.dtype for spec in operands.values()}:
        nbytes = max(spec.nbytes(dims) for spec in operands.values() if spec.dtype == dtype)
        pattern = np.random.default_rng(0).random(1 << 16).astype(numpy_dtype(dtype))
        values = np.resize(pattern, nbytes // DTYPES[dtype].size)
        stand_ins[dtype] = DeviceBuffer(stream.gpu, nbytes)
        stream.copy(stand_ins[dtype].pointer, values.ctypes.data, nbytes)
        stream.synchronize()
    program = Launches(launcher, dims, {})
    scratch = DeviceBuffer(stream.gpu, program.scratch_bytes)
    pointers = {name: stand_ins[spec.dtype].pointer for name, spec in operands.items()}
    try:
        return tune_launches(program, pointers, scratch.pointer, stream)
    finally:
        stream.synchronize()
