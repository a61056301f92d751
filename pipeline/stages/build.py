"""Stage 3: writes the network, and has the back end make the engine."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pipeline import __version__
from pipeline.backends.selection import cuda_hint
from pipeline.base.errors import PipelineError
from pipeline.base.files import digest, file_digest, write_json
from pipeline.bundle.bundle import ADAPTER_FILE, CALIBRATION_FILE, PLUGINS_FOLDER, Bundle
from pipeline.bundle.manifest import BuiltOp, Manifest
from pipeline.bundle.records import dump
from pipeline.compiler.scratch import scratch_folder
from pipeline.compiler.toolchain import find_toolchain
from pipeline.compiler.units import units_of
from pipeline.ir import Arrays, Network
from pipeline.ir.sweep import tuning_shapes
from pipeline.passes.batching import batching
from pipeline.runtime.engine import Engine
from pipeline.runtime.gpu import Gpu
from pipeline.stages.compile import Compiled, calibrated


def _tools(compiled: Compiled) -> dict[str, str]:
    tools = {"trt-pipeline": __version__}
    if compiled.libraries:
        tools["nvcc"] = find_toolchain().version
    if version := compiled.backend.version():
        tools[compiled.backend.name] = version
    return tools


def _choices(network: Network) -> tuple[str, list[tuple]]:
    """Returns the digest of what a network computes, with what that digest leaves out: how each op is built."""
    ops = [(getattr(n.op, "declared", None), n.precision, n.impl, n.kernel and n.kernel.attrs) for n in network.nodes]
    return network.digest(), ops


def fingerprint(compiled: Compiled) -> str:
    """Returns a digest that changes whenever anything that goes into the engine does."""
    network, package = compiled.network, Path(__file__).parents[1]
    return digest(
        [file_digest(path) for path in sorted(package.rglob("*.py"))],
        calibrated(compiled.validated, network)[1],
        [_choices(compiled.validated.network), _choices(network)],
        sorted(path.name for path in compiled.libraries.values()),
        compiled.adapter and compiled.adapter.name,
        dump([compiled.impl_search, network.signature, compiled.validated.preprocessing, compiled.validated.classes]),
        (network.name, compiled.backend.name, compiled.target, compiled.validated.config.settings.builder),
        _tools(compiled),
        compiled.gpu if compiled.backend.times_kernels else None,
    )


def _ops(compiled: Compiled) -> list[BuiltOp]:
    """Returns the config's ops, then the casts that were placed between them."""
    built = {name: node for node in compiled.network.nodes for name in node.covers}
    casts = [node for node in compiled.network.nodes if not node.covers]
    ops = []
    for node in [*compiled.validated.network.nodes, *casts]:
        host = built.get(node.name, node)
        fused_into = host.name if host.name != node.name else None
        ops.append(BuiltOp(node.name, node.op.op, node.shown_precision, host.impl, fused_into))
    return ops


def _tuning_cases(compiled: Compiled) -> Iterator[tuple[dict[str, int], Arrays]]:
    samples = compiled.validated.samples()
    for dims in tuning_shapes(compiled.network):
        yield dims, samples.draw(dims)


def start_engine(compiled: Compiled, network: Network | None = None, trims: bool = False) -> Engine:
    """Builds and loads a temporary engine, whose bundle is deleted at once. By default its outputs stay padded."""
    with scratch_folder() as folder:
        return Engine(build_bundle(compiled, folder, network), trims=trims)


def build_bundle(compiled: Compiled, folder: Path, network: Network | None = None) -> Bundle:
    """Fills the empty `folder`, except for the manifest and report. `network` replaces the compiled one."""
    from pipeline.backends.network_file import write_network  # ONNX is slow to import, and a rerun does not need it

    backend, source, options = compiled.backend, compiled.validated.network, compiled.validated.config.settings.builder
    network, scales = calibrated(compiled.validated, network or compiled.network)
    if scales:
        write_json(folder / CALIBRATION_FILE, scales)
    (folder / PLUGINS_FOLDER).mkdir()
    plugins = {}
    for unit in units_of(network):
        shutil.copy(compiled.libraries[unit], folder / PLUGINS_FOLDER)
        plugins[compiled.libraries[unit].name] = list(unit.needs)
    if plugins and compiled.adapter:
        shutil.copy(compiled.adapter, folder / ADAPTER_FILE)
    plan = write_network(network, compiled.libraries, folder)
    manifest = Manifest(
        **vars(network.signature),
        name=network.name,
        backend=backend.name,
        verified="no",
        tools=_tools(compiled),
        architectures=backend.architectures(compiled.target, compiled.gpu),
        batching=batching(source),
        ops=_ops(compiled),
        impl_search=compiled.impl_search,
        plugins=plugins,
        files={},
        preprocessing=compiled.validated.preprocessing,
        classes=compiled.validated.classes,
        synchronizing_op=next((n.name for n in network.nodes if n.op.native_synchronizes and not n.kernel), None),
    )
    try:
        backend.build(Bundle(folder, manifest), network, plan, options)
    except PipelineError as error:
        raise type(error)(str(error) + cuda_hint(source, "\n")) from None
    if isinstance(compiled.gpu, Gpu) and options.tune:
        backend.tune(Bundle(folder, manifest), _tuning_cases(compiled))
    files = {str(path.relative_to(folder)): file_digest(path) for path in sorted(folder.rglob("*")) if path.is_file()}
    return Bundle(folder, replace(manifest, files=files))
