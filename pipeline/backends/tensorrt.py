"""The `tensorrt` back end, and what it shares with TensorRT-RTX."""

import contextlib

from pipeline.backends.backend import Backend, LocalGpu
from pipeline.backends.tensorrt_limits import LIMITS, exceeded_limit
from pipeline.base.dims import Size, evaluate
from pipeline.base.targets import Target
from pipeline.bundle.bundle import ENGINE_FILE, NETWORK_FILE, Bundle
from pipeline.bundle.plan import Plan
from pipeline.config.schema import Builder
from pipeline.ir.domain import Domain
from pipeline.ir.network import Network, Node
from pipeline.ops.custom import CustomOp
from pipeline.passes.lowering import Capabilities
from pipeline.passes.uint8 import widen_uint8
from pipeline.runtime import editions


class Edition(Backend):
    """The base of the back ends for standard TensorRT and TensorRT-RTX."""

    engine_file = ENGINE_FILE
    limits = LIMITS

    def version(self) -> str | None:
        return editions.installed_version(self.name)

    def cannot_build(self, gpu: LocalGpu) -> str | None:
        return None if self.version() else f"it is not installed ({editions.INSTALL[self.name]})"

    def cannot_be_native(self, network: Network, node: Node) -> str | None:
        return exceeded_limit(network, node, self.limits)

    def adapted(self, network: Network) -> Network:
        return widen_uint8(network)

    def build(self, bundle: Bundle, network: Network, plan: Plan, options: Builder) -> None:
        from pipeline.backends.tensorrt_builder import build_engine
        from pipeline.backends.tensorrt_tuning import tuned_network

        plain = contextlib.nullcontext(bundle.path / NETWORK_FILE)
        with tuned_network(bundle, network, plan, options.tune) if plan.steps else plain as file:
            build_engine(self, network, options, bundle.manifest.plugins, file)


class TensorRT(Edition):
    name = "tensorrt"
    capabilities = Capabilities()
    requires = ("TensorRT",)
    builds_on_gpu = True
    triton_backend = "tensorrt"

    def cannot_build(self, gpu: LocalGpu) -> str | None:
        if not (version := self.version()):
            return super().cannot_build(gpu)
        if tuple(map(int, version.split(".")[:2])) < (10, 13):
            return f"version {version} is older than 10.13"
        return f"it builds only on a GPU, and there is {gpu}" if isinstance(gpu, str) else None

    def cannot_plug_in(self, network: Network, node: Node) -> str | None:
        if any(tensor.spec.dtype in ("bool", "uint8") for tensor in node.tensors):
            return "TensorRT's plugins cannot have bool or uint8 tensors; use int8, impl: native or backend: cuda"
        size = node.op.kernel(network.context(node)).workspace if isinstance(node.op, CustomOp) else None
        if size and _peaks_between_corners(size, network.domain):
            return (
                f"TensorRT sizes a workspace at min, opt and max, but {size} is larger between them; "
                "declare one that grows with the dims, or use backend: cuda"
            )
        return None

    def architectures(self, target: Target, gpu: LocalGpu) -> tuple[int, ...]:
        """Returns the local GPU's architecture: an engine is for the GPU that built it, whatever its plugins target."""
        return target.architectures if isinstance(gpu, str) else (gpu.architecture,)


def _peaks_between_corners(size: Size, domain: Domain) -> bool:
    for profile in (Domain([one]) for one in domain.profiles):
        if profile.values(size).max() > max(evaluate(size, case.dims) for case in profile.cases()):
            return True
    return False
