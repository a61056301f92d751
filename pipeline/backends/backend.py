"""What the stages need from a back end. Importing one loads neither ONNX nor CUDA, as `validate` needs neither."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Protocol, TypeAlias

from pipeline.base.targets import Target
from pipeline.bundle.bundle import Bundle
from pipeline.bundle.plan import Plan
from pipeline.config.schema import Builder
from pipeline.ir.kernel import Arrays
from pipeline.ir.network import Network, Node
from pipeline.passes.lowering import Capabilities

if TYPE_CHECKING:
    from pipeline.runtime.gpu import Gpu

LocalGpu: TypeAlias = "Gpu | str"
"""The GPU of this machine, or the reason why there is none."""


class Backend(Protocol):
    """The build-time interface of a back end. Each back end subclasses it, and so inherits the defaults."""

    name: str
    capabilities: Capabilities
    requires: tuple[str, ...]
    """The checks of `doctor` that must pass for it to build."""
    engine_file: str
    """The file whose size is reported as the engine's."""
    times_kernels: bool = True
    """Whether it times kernels while building, so that its engine depends on the local GPU."""
    builds_on_gpu: bool = False
    """Whether it cannot build without running the plugins."""
    keeps_fusions: bool = False
    """Whether every result can be read out of an engine without changing how its ops run."""
    triton_backend: str = "python"
    """The back end of Triton that serves its bundles best."""

    def version(self) -> str | None:
        """Returns the installed version of its library, if it has one."""
        return None

    def cannot_build(self, gpu: LocalGpu) -> str | None:
        """Returns why it cannot build on this machine, if it cannot."""
        return None

    def cannot_run(self, gpu: LocalGpu) -> str | None:
        """Returns why its engines cannot run on this machine, if they cannot."""
        return gpu if isinstance(gpu, str) else None

    def cannot_plug_in(self, network: Network, node: Node) -> str | None:
        """Returns why it cannot run this node as a plugin, if it cannot."""
        return None

    def cannot_be_native(self, network: Network, node: Node) -> str | None:
        """Returns why it cannot run this node's ONNX definition as its own layers, if it cannot."""
        return None

    def adapted(self, network: Network) -> Network:
        """Returns a network that computes the same, without what the back end lacks and can do without."""
        return network

    def architectures(self, target: Target, gpu: LocalGpu) -> tuple[int, ...]:
        """Returns the architectures that an engine built here is for."""
        return target.architectures

    def build(self, bundle: Bundle, network: Network, plan: Plan, options: Builder) -> None:
        """Adds the engine to a bundle that has its network and plugins. `plan` lists the plugins' launches."""

    def tune(self, bundle: Bundle, cases: Iterable[tuple[Mapping[str, int], Arrays]]) -> None:
        """Times a built bundle on the GPU at these dims and inputs, and keeps the best tactics in it.

        A back end whose engine cannot be changed afterwards tunes in `build`.
        """
        return None
