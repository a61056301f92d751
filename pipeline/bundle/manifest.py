"""`manifest.json`: what a bundle is, what it needs, and which files it has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from pipeline.bundle.migrations import FORMAT_VERSION
from pipeline.bundle.records import Malformed
from pipeline.bundle.signature import Signature

Verdict = Literal["failed", "no", "simulated", "gpu"]
TRUST: tuple[Verdict, ...] = get_args(Verdict)
"""The values of `verified`, the weakest first."""
Fit = Literal["crop", "squash"]
Interpolation = Literal["bicubic", "bilinear", "lanczos", "nearest"]
CropOffset = Literal["round", "floor"]
Activation = Literal["softmax", "sigmoid", "none"]


@dataclass(frozen=True)
class Preprocessing:
    """How a photo becomes a sample of `input`. The fields after `layout` are the config's `images`."""

    input: str
    layout: Literal["NCHW", "NHWC"]
    resize: int | None
    fit: Fit
    interpolation: Interpolation
    crop_offset: CropOffset
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class Classes:
    """Says that `output` holds a score for each class, which `activation` turns into a probability."""

    output: str
    activation: Activation
    labels: Sequence[str] | None = None


@dataclass(frozen=True)
class BuiltOp:
    name: str
    op: str
    precision: str
    impl: str
    fused_into: str | None = None


@dataclass(frozen=True)
class Batching:
    """The largest batch that a server may form from requests. If it may not batch, the size is 0, with a `reason`."""

    max_batch_size: int
    reason: str | None = None
    max_batch_size_if_independent: int | None = None


@dataclass(frozen=True)
class ImplTrial:
    label: str
    families: Mapping[str, str]
    ms: float | None
    outcome: str


@dataclass(frozen=True)
class ImplSearch:
    """How measurement settled `impl: auto`. `kept` is the label of the trial that won, if any verified."""

    plugins: Sequence[str]
    kept: str | None
    trials: Sequence[ImplTrial]


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What a manifest and a report both say about a build."""

    format_version: int = FORMAT_VERSION
    name: str
    backend: str
    verified: Verdict
    failure: str | None = None
    tools: Mapping[str, str]
    ops: Sequence[BuiltOp]
    impl_search: ImplSearch | None

    def summary(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Summary)}


@dataclass(frozen=True, kw_only=True)
class Manifest(Signature, Summary):
    architectures: tuple[int, ...]
    batching: Batching
    plugins: Mapping[str, Sequence[str]]
    """For each kernel library, the NVIDIA libraries that it links to."""
    files: Mapping[str, str]
    """The checksum of each file."""
    synchronizing_op: str | None = None
    """An op for which the engine waits on the host, so that it cannot be captured as a CUDA graph."""
    preprocessing: Preprocessing | None = None
    classes: Classes | None = None
    fingerprint: str | None = None
    """A digest of all that went into the engine."""

    def __post_init__(self) -> None:
        if not self.architectures:
            raise Malformed("architectures")
