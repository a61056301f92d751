"""Stage 2: chooses the back end, lowers the graph for it, and compiles the plugins that it needs."""

import os
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.accuracy.calibration import calibrate, stored_keys
from pipeline.backends.backend import Backend
from pipeline.backends.selection import select, within_limits
from pipeline.base.errors import MachineError
from pipeline.base.logging import note, progress, quiet
from pipeline.base.targets import DEFAULT_TARGET, Target
from pipeline.bundle.manifest import ImplSearch
from pipeline.compiler.adapter import compile_adapter, find_headers
from pipeline.compiler.cache import PluginCache
from pipeline.compiler.toolchain import find_toolchain
from pipeline.compiler.units import Unit, units_of
from pipeline.config.schema import Settings
from pipeline.ir.network import Network
from pipeline.passes.lowering import architecture_conflicts, lower, needs, with_runnable_precisions
from pipeline.runtime.gpu import Gpu, find_gpu
from pipeline.stages.validate import Validated


@dataclass(frozen=True)
class Compiled:
    validated: Validated
    backend: Backend
    network: Network
    """The network as it was lowered."""
    target: Target
    libraries: dict[Unit, Path]
    gpu: Gpu | str
    """The GPU that can run it here, or why none can."""
    adapter: Path | None = None
    """The C++ adapter, if there are plugins and TensorRT's headers were found."""
    impl_search: ImplSearch | None = None
    """How `impl: auto` was settled, if it was by measurement."""

    def variant(self, network: Network) -> "Compiled":
        """Compiles another form of the config's network, for the same back end."""
        with quiet():
            other = _compile(replace(self.validated, network=network), self.backend)
        return replace(other, impl_search=self.impl_search)


def calibrated(validated: Validated, lowered: Network) -> tuple[Network, dict[str, Any] | None]:
    """Returns the network with the thresholds that it needs, if any, and the content of their file."""
    if not needs(lowered):
        return lowered, None
    return calibrate(validated.network, lowered, validated.calibration_samples(), validated.calibration_file())


def choose_backend(validated: Validated) -> Backend:
    settings = validated.config.settings
    calibrates = bool(settings.calibration.data or settings.calibration.file)
    selection = select(validated.network, settings.backend, find_gpu(), calibrates)
    for backend, reason in selection.passed_over.items():
        note("compile", f"passed over {backend}: {reason}")
    return selection.backend


def target_for(settings: Settings) -> Target:
    gpu = find_gpu()
    local = (gpu.architecture,) if isinstance(gpu, Gpu) else DEFAULT_TARGET.architectures
    return Target(settings.builder.numbers or local, settings.builder.portable)


def lowered_for(validated: Validated, backend: Backend) -> Network:
    settings = validated.config.settings
    network = within_limits(validated.network, backend)
    return lower(network, backend.capabilities, target_for(settings), settings.builder.fuse)


def runnable(validated: Validated, backend: Backend) -> Network:
    """Returns the config's network, with each op in a precision that the back end has for it. It calibrates nothing."""
    settings = validated.config.settings
    if settings.builder.fuse and (settings.calibration.data or settings.calibration.file):
        network = with_runnable_precisions(validated.network, backend.capabilities, target_for(settings))
        if settings.calibration.data or needs(network).keys() <= stored_keys(validated.calibration_file()):
            return network
    return with_runnable_precisions(validated.network, backend.capabilities)


def compile_plugins(validated: Validated, backend: Backend | None = None) -> Compiled:
    backend = backend or choose_backend(validated)
    network = runnable(validated, backend)
    if any(node.thresholds for node in network.nodes):  # the plugins' attributes hold their scales
        network, _ = calibrated(validated, network)
    return _compile(replace(validated, network=network), backend)


def _compile(validated: Validated, backend: Backend) -> Compiled:
    gpu, target, network = find_gpu(), target_for(validated.config.settings), lowered_for(validated, backend)
    if problems := architecture_conflicts(network, target):
        raise MachineError(f"op {problems[0].op}: {problems[0].message}")

    # The slowest start first.
    units = sorted(units_of(network), key=lambda unit: -len(unit.libraries))
    libraries, fresh = {}, 0
    if units:
        cache = PluginCache(find_toolchain(), target)
        with (
            progress("compiling plugins", len(units)) as advance,
            ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
        ):
            jobs = {pool.submit(cache.get, unit): unit for unit in units}
            try:
                for job in as_completed(jobs):
                    libraries[jobs[job]] = job.result().path
                    fresh += not job.result().cached
                    advance()
            finally:
                pool.shutdown(cancel_futures=True)
    plugins = f"{len(units)} plugins for {target} ({len(units) - fresh} from the cache)" if units else "no plugins"
    note("compile", f"back end {backend.name}; {len(network.nodes)} ops after fusion; {plugins}")

    if units and isinstance(gpu, Gpu) and not target.runs_on(gpu.architecture):
        gpu = f"the plugins are for {target}, not for the {gpu.name}"
        if backend.builds_on_gpu:
            advice = "List this GPU in builder.architectures, or set backend=cuda"
            raise MachineError(f"TensorRT runs the plugins while it builds, but {gpu}. {advice}")
    adapter = _adapter(backend) if units else None
    return Compiled(validated, backend, network, target, libraries, backend.cannot_run(gpu) or gpu, adapter)


def _adapter(backend: Backend) -> Path | None:
    """Compiles the C++ adapter. A `cuda` bundle gets it too, so that TensorRT can build its network elsewhere."""
    headers = find_headers(backend.version())
    if isinstance(headers, str):
        note("compile", f"no C++ adapter, which only TensorRT without Python needs: {headers}")
        return None
    adapter = compile_adapter(headers)
    note("compile", f"C++ adapter for TensorRT {headers.version[0]}")
    return adapter
