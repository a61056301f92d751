"""`report.json`: what verification and profiling found. A section's `key` is a digest of the settings behind it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pipeline.bundle.manifest import Summary
from pipeline.bundle.records import Malformed

Mode = Literal["simulated", "gpu"]


@dataclass(frozen=True)
class OutputError:
    relative_error: float
    limit: float
    cosine: float
    worst_slot_error: float
    centred_error: float | None = None
    element_error: float | None = None
    top1: float | None = None


@dataclass(frozen=True)
class CheckedCase:
    label: str
    dims: Mapping[str, int]
    outputs: Mapping[str, OutputError]


@dataclass(frozen=True)
class Verification:
    mode: Mode
    device: str
    data: str
    reference: str
    limits: Mapping[str, Any]
    cases: Sequence[CheckedCase]
    unverified_ops: Sequence[str]
    key: str = ""


@dataclass(frozen=True)
class OpError:
    name: str
    op: str
    precision: str
    relative_error: float | None
    """This is None if the error is not finite."""
    stage: str = ""


@dataclass(frozen=True)
class ErrorTrace:
    mode: Mode
    dims: Mapping[str, int]
    ops: Sequence[OpError]
    failure: str | None = None


@dataclass(frozen=True)
class Latency:
    dims: Mapping[str, int]
    batch: int
    median_ms: float
    p99_ms: float
    throughput_per_s: float
    device_memory_bytes: int
    fp16_median_ms: float | None = None
    label: str | None = None

    def __post_init__(self) -> None:
        if self.median_ms <= 0:
            raise Malformed("median_ms")


@dataclass(frozen=True)
class OpTime:
    """The time of one kernel. A layer that TensorRT named itself has only its name and time."""

    name: str
    ms: float
    op: str | None = None
    precision: str | None = None
    covers: Sequence[str] | None = None
    stage: str | None = None
    bytes: int | None = None
    flops: int | None = None
    memory_floor_ms: float | None = None
    arithmetic_floor_ms: float | None = None

    @property
    def floor_ms(self) -> float:
        return max(self.memory_floor_ms or 0, self.arithmetic_floor_ms or 0)


@dataclass(frozen=True)
class Profile:
    backend: str
    device: str
    runs: int
    shapes: Sequence[Latency]
    sweep: Sequence[Latency]
    ops_dims: Mapping[str, int]
    ops: Sequence[OpTime]
    key: str = ""

    @property
    def typical(self) -> Latency:
        """Returns the latency at the first profile's opt shapes, where the ops were timed."""
        return next(shape for shape in self.shapes if shape.dims == self.ops_dims)


@dataclass(frozen=True)
class BackendTrial:
    """One back end's latency at the opt shapes, or how it failed. A negative exit code is the signal that ended it."""

    backend: str
    ms: float | None
    failure: str | None = None
    exit_code: int | None = None


@dataclass(frozen=True)
class BackendChoice:
    """How trying two back ends settled `backend: auto`. `kept` is None if both failed."""

    kept: str | None
    trials: Sequence[BackendTrial]


@dataclass(frozen=True, kw_only=True)
class Report(Summary):
    size_bytes: int
    eight_bit_share: float
    raised: Mapping[str, str]
    """The precision of each op that was raised to meet the accuracy budget."""
    verification: Verification | None
    error_by_op: ErrorTrace | None
    profile: Profile | None
    not_run: Mapping[str, str]
    config: Mapping[str, Any]
    backend_choice: BackendChoice | None = None

    def errors(self) -> list[tuple[str, OutputError]]:
        """Returns each output's name and error, for every case that was checked."""
        return [item for case in self.verification.cases for item in case.outputs.items()] if self.verification else []
