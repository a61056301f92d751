"""`plan.json`: the `cuda` back end's launches. Memory is planned when the shapes are known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipeline.base.dims import Size
from pipeline.base.specs import Spec
from pipeline.bundle.migrations import FORMAT_VERSION


@dataclass(frozen=True)
class PluginSpec:
    """All that a launch needs besides pointers and the dims' values. Plans and TensorRT engines store it."""

    name: str
    library: str
    needs: Sequence[str]
    """The NVIDIA libraries that the kernel library links to."""
    attrs: bytes
    patches: Sequence[tuple[int, Size]]
    inputs: Sequence[Spec | None]
    outputs: Sequence[Spec]
    aliases: Sequence[tuple[int, int]]
    """Pairs of an output and the input whose memory it may take."""


@dataclass(frozen=True)
class Step:
    plugin: PluginSpec
    tensors: Sequence[str]
    """The names of the inputs that are present, then of the outputs."""
    view: bool | None = None
    """It is true if the result aliases the operand and leaves it as it is, as a reshape does."""


@dataclass(frozen=True)
class Weight:
    name: str
    spec: Spec
    offset: int
    """The position of the weight in the weights file, in bytes."""


@dataclass(frozen=True)
class Tuned:
    """The tactics, by op name, that beat the default on one model of GPU at one set of dims, or at a range of them."""

    gpu: str
    dims: Mapping[str, int]
    tactics: Mapping[str, str]
    up_to: Mapping[str, int] | None = None
    """The largest dims of the range, whose smallest are `dims`."""

    def covers(self, dims: Mapping[str, int]) -> bool:
        return all(size <= dims[name] <= (self.up_to or self.dims)[name] for name, size in self.dims.items())


@dataclass(frozen=True)
class Plan:
    steps: Sequence[Step]
    weights: Sequence[Weight]
    tuned: Sequence[Tuned] = ()
    """The first entry that covers a call's dims applies."""
    format_version: int = FORMAT_VERSION
