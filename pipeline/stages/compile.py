"""Stage 2: chooses the back end, lowers the graph for it, and compiles the plugins that it needs."""

import os
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.backends.selection import DEFAULT_ARCHITECTURE, cannot_run, select, within_limits
from pipeline.checks.calibration import calibrate, needs
from pipeline.compiler.adapter import compile_adapter, find_headers
from pipeline.compiler.cache import PluginCache
from pipeline.compiler.toolchain import Target, find_toolchain
from pipeline.compiler.units import Unit, unit_of
from pipeline.config.schema import Settings
from pipeline.errors import MachineError
from pipeline.graph.lowering import architecture_conflicts, lower
from pipeline.graph.network import Network
from pipeline.report.progress import note, progress, quiet
from pipeline.runtime import editions
from pipeline.runtime.compatibility import runs_on
from pipeline.runtime.gpu import Gpu, find_gpu
from pipeline.stages.validate import Validated


@dataclass(frozen=True)
class Compiled:
    validated: Validated
    backend: str
    network: Network
    """Lowered."""
    target: Target
    libraries: dict[Unit, Path]
    gpu: Gpu | str
    """The GPU that can run it here, or why none can."""
    adapter: Path | None = None
    """The C++ adapter, if there are plugins and TensorRT's headers were found."""
    impl_search: dict[str, Any] | None = None
    """How `impl: auto` was settled, if it was by measurement."""

    def variant(self, network: Network) -> "Compiled":
        """Another form of the config's network, for the same back end."""
        with quiet():
            other = _compile(replace(self.validated, network=network), self.backend)
        return replace(other, impl_search=self.impl_search)


def calibrated(validated: Validated, lowered: Network) -> tuple[Network, dict[str, Any] | None]:
    """The network with the thresholds that it needs, if any, and the content of their file."""
    if not needs(lowered):
        return lowered, None
    config = validated.config
    file = config.settings.calibration.file
    return calibrate(
        validated.network,
        lowered,
        validated.samples("calibration"),
        config.file(file, "calibration", "file") if file else None,
    )


def choose_backend(validated: Validated) -> str:
    settings = validated.config.settings
    calibrates = bool(settings.calibration.data or settings.calibration.file)
    selection = select(validated.network, settings.backend, find_gpu(), calibrates)
    for backend, reason in selection.passed_over.items():
        note("compile", f"passed over {backend}: {reason}")
    return selection.backend


def target_for(settings: Settings) -> Target:
    gpu = find_gpu()
    local = gpu.architecture if isinstance(gpu, Gpu) else DEFAULT_ARCHITECTURE
    return Target(settings.builder.numbers or (local,), settings.builder.portable)


def lowered_for(validated: Validated, backend: str) -> Network:
    settings = validated.config.settings
    return lower(within_limits(validated.network, backend), backend, settings.builder.fuse, target_for(settings).hopper)


def compile_plugins(validated: Validated) -> Compiled:
    return _compile(validated, choose_backend(validated))


def _compile(validated: Validated, backend: str) -> Compiled:
    gpu, target, network = find_gpu(), target_for(validated.config.settings), lowered_for(validated, backend)
    if problems := architecture_conflicts(network, min(target.architectures)):
        raise MachineError(f"op {problems[0].op}: {problems[0].message}")

    # The slowest start first.
    units = sorted(
        {unit_of(node.kernel): None for node in network.nodes if node.kernel}, key=lambda u: -len(u.libraries)
    )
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
    architectures = ", ".join(f"sm_{number}" for number in target.architectures)
    plugins = (
        f"{len(units)} plugins for {architectures} ({len(units) - fresh} from the cache)" if units else "no plugins"
    )
    note("compile", f"back end {backend}; {len(network.nodes)} ops after fusion; {plugins}")

    if units and isinstance(gpu, Gpu) and not runs_on(target.architectures, gpu):
        gpu = f"the plugins are for {architectures}, not for the {gpu.name}"
        if backend == "tensorrt":
            advice = "List this GPU in builder.architectures, or set backend=cuda"
            raise MachineError(f"TensorRT runs the plugins while it builds, but {gpu}. {advice}")
    adapter = _adapter(backend) if units else None
    return Compiled(validated, backend, network, target, libraries, cannot_run(backend, gpu) or gpu, adapter)


def _adapter(backend: str) -> Path | None:
    """A `cuda` bundle gets one too, with which TensorRT can build its network.onnx elsewhere."""
    headers = find_headers(editions.installed_version(backend) if backend == "tensorrt" else None)
    if isinstance(headers, str):
        note("compile", f"no C++ adapter, which only TensorRT without Python needs: {headers}")
        return None
    adapter = compile_adapter(headers)
    note("compile", f"C++ adapter for TensorRT {headers.version[0]}")
    return adapter
