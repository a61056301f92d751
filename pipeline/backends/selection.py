"""Chooses the back end, and the GPU architectures to compile for."""

from dataclasses import dataclass, replace

from pipeline.checks.calibration import needs
from pipeline.config.domain import Domain
from pipeline.dims import Size, evaluate
from pipeline.errors import ConfigError, MachineError, Problem
from pipeline.graph.lowering import IMPLEMENTATIONS, conflicts, lower
from pipeline.graph.network import Network, Node
from pipeline.ops.custom import CustomOp
from pipeline.runtime import editions
from pipeline.runtime.gpu import Gpu

DEFAULT_ARCHITECTURE = 90


@dataclass(frozen=True)
class Selection:
    backend: str
    passed_over: dict[str, str]
    """The back ends before it, each with the reason."""


def cannot_build(backend: str, gpu: Gpu | str) -> str | None:
    if backend == "cuda":
        return None
    version = editions.installed_version(backend)
    if version is None:
        return f"it is not installed ({editions.INSTALL[backend]})"
    if backend == "tensorrt" and tuple(map(int, version.split(".")[:2])) < (10, 13):
        return f"version {version} is older than 10.13"
    return f"it builds only on a GPU, and there is {gpu}" if backend == "tensorrt" and isinstance(gpu, str) else None


def cannot_run(backend: str, gpu: Gpu | str) -> str | None:
    if isinstance(gpu, str):
        return gpu
    if backend == "tensorrt-rtx" and gpu.architecture not in editions.RTX_ARCHITECTURES:
        return f"TensorRT-RTX does not run on the {gpu.name}"
    return None


def _peaks_between_corners(size: Size, domain: Domain) -> bool:
    for profile in (Domain([one]) for one in domain.profiles):
        if profile.values(size).max() > max(evaluate(size, case.dims) for case in profile.cases()):
            return True
    return False


def tensorrt_refusal(network: Network, node: Node) -> str | None:
    """Why standard TensorRT cannot run the node as a plugin, if it cannot."""
    if any(network.tensors[name].dtype in ("bool", "uint8") for name in [*node.inputs.values(), *node.outputs]):
        return "TensorRT's plugins cannot have bool or uint8 tensors; use int8, impl: native or backend: cuda"
    size = node.op.kernel(network.site(node)).workspace if isinstance(node.op, CustomOp) else None
    if size and _peaks_between_corners(size, network.domain):
        return (
            f"TensorRT sizes a workspace at min, opt and max, but {size} is larger between them; "
            "declare one that grows with the dims, or use backend: cuda"
        )
    return None


def _refused_plugins(network: Network, backend: str) -> list[tuple[Node, str]]:
    if backend != "tensorrt":
        return []
    return [(node, reason) for node in network.nodes if (reason := tensorrt_refusal(network, node))]


def _barred_plugins(network: Network, refused: list[tuple[Node, str]]) -> list[tuple[Node, str]]:
    """Those that cannot go native."""
    return [
        (node, reason)
        for node, reason in refused
        if not node.op.has_native or (node.impl == "plugin" and node.op.kernel(network.site(node)))
    ]


def within_limits(network: Network, backend: str) -> Network:
    """With `impl: auto` made native wherever the back end could not take the plugin."""
    if not (refused := _refused_plugins(network, backend)):
        return network
    if barred := _barred_plugins(network, refused):
        raise ConfigError(*(Problem(node.where, reason, node.name) for node, reason in barred))
    native = {node.name: replace(node, impl="native") for node, _ in refused}
    return replace(network, nodes=[native.get(node.name, node) for node in network.nodes])


def select(network: Network, asked: str, gpu: Gpu | str, calibrates: bool = True) -> Selection:
    """`gpu` is the local GPU, or why there is none. A back end that was asked for by name has no conflicts."""
    if asked != "auto":
        if reason := cannot_build(asked, gpu):
            hint = "" if conflicts(network, "cuda") else ". The cuda back end can build this config: set backend=cuda"
            raise MachineError(f"cannot use the {asked} back end: {reason}{hint}")
        return Selection(asked, {})
    reasons: dict[str, str] = {}
    only_builds = None
    for backend in IMPLEMENTATIONS:
        clashes = conflicts(network, backend) or _barred_plugins(network, _refused_plugins(network, backend))
        reason = f"op {clashes[0][0].name}: {clashes[0][1]}" if clashes else cannot_build(backend, gpu)
        if not reason and not calibrates and (wanted := needs(lower(network, backend, fusion=False))):
            reason = (
                f"op {next(iter(wanted.values()))[0].name} would be a native 8-bit layer, which needs calibration.data"
            )
        if not reason and isinstance(gpu, Gpu) and (reason := cannot_run(backend, gpu)):
            only_builds = backend
        if not reason:
            return Selection(backend, reasons)
        reasons[backend] = reason
    if only_builds:  # a portable engine for other GPUs is better than none
        return Selection(only_builds, {name: reason for name, reason in reasons.items() if name != only_builds})
    raise MachineError(
        "\n  ".join(["no back end here can build this config:", *(f"{b}: {r}" for b, r in reasons.items())])
    )
