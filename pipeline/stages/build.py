"""Stage 3: writes the network, and has the back end make the engine."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline import __version__
from pipeline.backends.tuning import tune
from pipeline.compiler.scratch import scratch_folder
from pipeline.compiler.toolchain import find_toolchain
from pipeline.compiler.units import unit_of
from pipeline.errors import PipelineError
from pipeline.files import digest, file_digest, write_json
from pipeline.graph.batching import batching
from pipeline.graph.lowering import conflicts
from pipeline.graph.network import Network
from pipeline.runtime import editions
from pipeline.runtime.bundle import ADAPTER_FILE, CALIBRATION_FILE, FORMAT_VERSION, PLUGINS_FOLDER, Bundle, seal
from pipeline.runtime.engine import Engine
from pipeline.runtime.gpu import Gpu
from pipeline.runtime.signature import Signature
from pipeline.stages.compile import Compiled, calibrated


def signature_of(network: Network) -> Signature:
    profiles = [{name: span.model_dump() for name, span in profile.items()} for profile in network.domain.profiles]
    return Signature(network.inputs, network.outputs, profiles)


def _tools(compiled: Compiled) -> dict[str, Any]:
    tools: dict[str, Any] = {"trt-pipeline": __version__}
    if compiled.libraries:
        tools["nvcc"] = find_toolchain().version
    if compiled.backend != "cuda":
        tools[compiled.backend] = editions.installed_version(compiled.backend)
    return tools


def fingerprint(compiled: Compiled) -> str:
    """Changes whenever anything that goes into the engine does."""
    network, package = compiled.network, Path(__file__).parents[1]
    return digest(
        [file_digest(path) for path in sorted(package.rglob("*.py"))],
        network.weights.digest,
        calibrated(compiled.validated, network)[1],
        [
            (
                n.name,
                n.op.op,
                n.op,
                getattr(n.op, "declared", None),
                n.inputs,
                n.outputs,
                n.precision,
                n.impl,
                n.kernel and n.kernel.attrs,
            )
            for net in (compiled.validated.network, network)
            for n in net.nodes
        ],
        sorted(path.name for path in compiled.libraries.values()),
        compiled.adapter and compiled.adapter.name,
        compiled.impl_search,
        signature_of(network).dump(),
        (network.name, compiled.backend, compiled.target, compiled.validated.config.settings.builder, _tools(compiled)),
        compiled.gpu if compiled.backend != "tensorrt-rtx" else None,
    )


def _ops(compiled: Compiled) -> list[dict[str, Any]]:
    """The config's ops, then the casts that were placed between them."""
    built = {name: node for node in compiled.network.nodes for name in node.covers}
    casts = [node for node in compiled.network.nodes if not node.covers]
    ops = []
    for node in [*compiled.validated.network.nodes, *casts]:
        host = built.get(node.name, node)
        operands = [compiled.network.tensors[name] for name in [*node.inputs.values(), *node.outputs]]
        precision = (
            node.precision if node.op.eight_bit or any(spec.floating for spec in operands) else operands[0].dtype
        )
        fusion = {"fused_into": host.name} if host.name != node.name else {}
        ops.append({"name": node.name, "op": node.op.op, "precision": precision, "impl": host.impl, **fusion})
    return ops


def _architectures(compiled: Compiled) -> tuple[int, ...]:
    """A standard TensorRT engine is for the GPU that built it, whatever its plugins were compiled for."""
    if compiled.backend == "tensorrt" and isinstance(compiled.gpu, Gpu):
        return (compiled.gpu.architecture,)
    return editions.RTX_ARCHITECTURES if compiled.backend == "tensorrt-rtx" else compiled.target.architectures


def _tuned(compiled: Compiled, engine: Engine) -> Iterator[dict[str, Any]]:
    samples = compiled.validated.samples()
    for case in compiled.network.domain.cases():
        yield {"gpu": engine.gpu.name, "dims": case.dims, "tactics": tune(engine, samples.draw(case.dims))}


def start_engine(compiled: Compiled, network: Network | None = None) -> Engine:
    """An engine that is built to be looked at, and not kept."""
    with scratch_folder() as folder:
        return Engine(build_bundle(compiled, folder, network))


def build_bundle(compiled: Compiled, folder: Path, network: Network | None = None) -> Bundle:
    """Fills the empty `folder`, except for the manifest and report. `network` stands in for the compiled one."""
    # ONNX is slow to import, and a rerun does not need it.
    from pipeline.backends.cuda import write_plan
    from pipeline.backends.network_file import write_network
    from pipeline.backends.tensorrt import build_engine

    network, scales = calibrated(compiled.validated, network or compiled.network)
    if scales:
        write_json(folder / CALIBRATION_FILE, scales)
    (folder / PLUGINS_FOLDER).mkdir()
    plugins = {}
    for unit in {unit_of(node.kernel): None for node in network.nodes if node.kernel}:
        shutil.copy(compiled.libraries[unit], folder / PLUGINS_FOLDER)
        plugins[compiled.libraries[unit].name] = list(unit.needs)
    if plugins and compiled.adapter:
        shutil.copy(compiled.adapter, folder / ADAPTER_FILE)
    written = write_network(network, compiled.libraries, folder)
    if compiled.backend == "cuda":
        write_plan(written, folder)
    else:
        try:
            build_engine(compiled.backend, network, compiled.validated.config.settings.builder, plugins, folder)
        except PipelineError as error:
            hint = (
                ""
                if conflicts(compiled.validated.network, "cuda")
                else "\nThe cuda back end can build this config: set backend=cuda"
            )
            raise type(error)(f"{error}{hint}") from None
    manifest = {
        "format_version": FORMAT_VERSION,
        "name": network.name,
        "backend": compiled.backend,
        "verified": "no",
        "tools": _tools(compiled),
        "architectures": list(_architectures(compiled)),
        **signature_of(network).dump(),
        "batching": batching(compiled.validated.network),
        "ops": _ops(compiled),
        **({"impl_search": compiled.impl_search} if compiled.impl_search else {}),
        "plugins": plugins,
    }
    bundle = Bundle(folder, manifest)
    if compiled.backend == "cuda" and isinstance(compiled.gpu, Gpu) and compiled.validated.config.settings.builder.tune:
        write_plan(written, folder, list(_tuned(compiled, Engine(bundle))))
    manifest["files"] = {
        str(path.relative_to(folder)): file_digest(path) for path in sorted(folder.rglob("*")) if path.is_file()
    }
    manifest["checksum"] = seal(manifest)
    return bundle
