"""What the engine needs from a back end."""

from collections.abc import Mapping
from typing import Protocol

from pipeline.base.targets import Target
from pipeline.bundle.bundle import Bundle
from pipeline.bundle.manifest import Manifest
from pipeline.runtime.gpu import Gpu, Stream


class Program(Protocol):
    """The network at one set of shapes."""

    scratch_bytes: int

    def enqueue(self, pointers: Mapping[str, int], scratch: int, stream: Stream) -> None:
        """Enqueues one run, which does not modify the inputs. `pointers` has the address of each input and output."""

    def time_ops(self, pointers: Mapping[str, int], scratch: int, stream: Stream, runs: int) -> dict[str, float]:
        """Returns the milliseconds of each op as built."""


class Executor(Protocol):
    weight_bytes: int

    def __init__(self, bundle: Bundle, gpu: Gpu, stream: Stream) -> None: ...

    @classmethod
    def check_machine(cls, manifest: Manifest, gpu: Gpu) -> None:
        """Raises MachineError unless this machine can run the bundle. It loads none of the bundle's code."""

    def program(self, dims: Mapping[str, int], profile: int, stream: Stream) -> Program: ...


def mismatch(manifest: Manifest, gpu: Gpu) -> str:
    """Returns the part of an error message that sets the bundle's architectures against this GPU's."""
    return f"for {Target(manifest.architectures)}, but the {gpu.name} is sm_{gpu.architecture}"
