"""What the engine needs from a back end."""

from collections.abc import Mapping
from typing import Protocol

from pipeline.runtime.gpu import Stream


class Program(Protocol):
    """The network at one set of shapes."""

    scratch_bytes: int

    def enqueue(self, pointers: Mapping[str, int], scratch: int, stream: Stream) -> None:
        """`pointers` are those of the network's inputs and outputs. It leaves the inputs as they are."""

    def time_ops(self, pointers: Mapping[str, int], scratch: int, stream: Stream, runs: int) -> dict[str, float]:
        """Milliseconds for each op as built."""


class Executor(Protocol):
    weight_bytes: int

    def program(self, dims: Mapping[str, int], profile: int, stream: Stream) -> Program: ...
