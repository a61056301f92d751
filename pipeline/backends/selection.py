"""Lists the back ends, and chooses one for a network."""

from dataclasses import dataclass, replace

from pipeline.backends.backend import Backend, LocalGpu
from pipeline.backends.cuda import Cuda
from pipeline.backends.tensorrt import TensorRT
from pipeline.backends.tensorrt_rtx import TensorRTRTX
from pipeline.base.errors import ConfigError, MachineError, Problem
from pipeline.ir.network import Network, Node
from pipeline.ops.onnx.base import OnnxOp
from pipeline.passes.lowering import conflicts, lower, needs

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (TensorRT(), TensorRTRTX(), Cuda())}
"""The back ends by name, in the order that `backend: auto` tries them."""


@dataclass(frozen=True)
class Selection:
    backend: Backend
    passed_over: dict[str, str]
    """The back ends that `auto` tried first, each with the reason why it was not chosen."""


def cuda_hint(network: Network, separator: str) -> str:
    """Returns the advice that ends the message of a back end that failed, if the cuda back end would do."""
    fits = not conflicts(network, Cuda.capabilities)
    return f"{separator}The cuda back end can build this config: set backend=cuda" if fits else ""


def _impl_within_limits(network: Network, node: Node, backend: Backend) -> tuple[str, str | None]:
    """Returns the node's `impl`, changed if the back end can take only the other form, and why it fails if it does."""
    no_plugin, no_native = backend.cannot_plug_in(network, node), backend.cannot_be_native(network, node)
    if not (no_plugin or no_native):
        return node.impl, None
    has_kernel = bool(network.has_kernel(node))
    # A model-wide `impl` is only a default for the standard ONNX ops, which the config need not even name.
    bound = "impl" in node.pinned or not isinstance(node.op, OnnxOp)
    if not no_native:
        barred = not node.op.has_native or (node.impl == "plugin" and has_kernel and bound)
        return "native", no_plugin if barred else None
    if not has_kernel:
        return node.impl, no_native
    if no_plugin or "plugin" not in backend.capabilities.implementations:
        return node.impl, f"{no_native}. The cuda back end has a kernel for it"
    if node.impl == "native" and bound:
        return node.impl, f"{no_native}. It has a kernel, which impl: auto would use"
    return "plugin", None


def refusals(network: Network, backend: Backend) -> list[tuple[Node, str]]:
    """Returns the ops that the back end cannot build as the config asks, each with the reason."""
    found = {node.name: (node, reason) for node, reason in conflicts(network, backend.capabilities)}
    for node in network.nodes:
        if node.name not in found and (reason := _impl_within_limits(network, node, backend)[1]):
            found[node.name] = node, reason
    return list(found.values())


def with_possible_impls(network: Network, backend: Backend) -> Network:
    """Returns the network with each op in the form that the back end can take, where it can take only one."""
    impls = [_impl_within_limits(network, node, backend)[0] for node in network.nodes]
    nodes = [n if impl == n.impl else replace(n, impl=impl) for n, impl in zip(network.nodes, impls, strict=True)]
    return backend.adapted(replace(network, nodes=nodes))


def within_limits(network: Network, backend: Backend) -> Network:
    """Does what `with_possible_impls` does, and raises ConfigError if the back end can take neither form of an op."""
    reasons = [(node, _impl_within_limits(network, node, backend)[1]) for node in network.nodes]
    if problems := [Problem(node.where, reason, node.name) for node, reason in reasons if reason]:
        raise ConfigError(*problems)
    return with_possible_impls(network, backend)


def select(network: Network, asked: str, gpu: LocalGpu, calibrates: bool = True) -> Selection:
    """Returns the back end that `asked` names or, for `auto`, the first that suits the network and this machine.

    A back end that is asked for by name must already have been checked for conflicts with the network.
    """
    if asked != "auto":
        if reason := BACKENDS[asked].cannot_build(gpu):
            raise MachineError(f"cannot use the {asked} back end: {reason}{cuda_hint(network, '. ')}")
        return Selection(BACKENDS[asked], {})
    reasons: dict[str, str] = {}
    only_builds = None
    for name, backend in BACKENDS.items():
        able = backend.capabilities
        clashes = refusals(network, backend)
        reason = f"op {clashes[0][0].name}: {clashes[0][1]}" if clashes else backend.cannot_build(gpu)
        if not reason and not calibrates and (wanted := needs(lower(network, able, fusion=False))):
            node, _ = next(iter(wanted.values()))
            reason = f"op {node.name} would be a native 8-bit layer, which needs calibration.data"
        if not reason and not isinstance(gpu, str) and (reason := backend.cannot_run(gpu)):
            only_builds = name
        if not reason:
            return Selection(backend, reasons)
        reasons[name] = reason
    if only_builds:  # a portable engine for other GPUs is better than none
        del reasons[only_builds]
        return Selection(BACKENDS[only_builds], reasons)
    raise MachineError(
        "\n  ".join(["no back end here can build this config:", *(f"{b}: {r}" for b, r in reasons.items())])
    )
