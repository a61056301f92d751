"""What an op declares: its attributes, shape rule, ONNX definition and kernel."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np

from pipeline.config.domain import Domain, require
from pipeline.config.fields import Model
from pipeline.config.schema import EIGHT_BIT
from pipeline.dims import Size
from pipeline.dtypes import DTYPES
from pipeline.specs import Spec

if TYPE_CHECKING:
    from onnx_ir import Value

    from pipeline.ops.emitter import Emitter

Specs: TypeAlias = Mapping[str, Spec]
Values: TypeAlias = "Mapping[str, Value]"
Results: TypeAlias = "Sequence[Value]"
Arrays: TypeAlias = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Site:
    """One use of an op, with its types settled."""

    operands: Specs
    """By slot. Optional ones that were left out are absent."""
    results: Sequence[Spec]
    precision: str
    dtype: str
    """The floating type of its tensors."""
    tf32: bool = False
    impl: str = "native"
    constants: frozenset[str] = frozenset()
    """The slots that hold weights."""
    thresholds: Mapping[str, float] = field(default_factory=dict)
    """By slot, the calibrated magnitude that maps to the largest 8-bit value."""

    @property
    def quantized(self) -> bool:
        return self.precision in EIGHT_BIT

    @property
    def cpp(self) -> str:
        return DTYPES[self.dtype].cpp


@dataclass(frozen=True)
class Packed:
    """A kernel operand made at build time from the op's float32 weights, which `make` gets by slot."""

    dtype: str
    make: Callable[[Arrays], np.ndarray]


@dataclass(frozen=True)
class Kernel:
    source: str | Path
    """A folder in plugin_src, or a file."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """Compile-time bools and ints. Text names a C++ type."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `Attrs`. A dynamic size is filled in at launch."""
    operands: Sequence[str | Packed | None] | None = None
    """Defaults to the op's slots, in order."""
    libraries: tuple[str, ...] = ()
    min_architecture: int = 75
    aliases: Mapping[int, int] = field(default_factory=dict)
    """For each result that is computed in place, the index of its operand."""
    members: Mapping[str, str] = field(default_factory=dict)
    """More names in `Call`, each for a tensor such as `inputs[0]`."""
    workspace: Size | None = None
    """In bytes, for a source that has no `workspace_size`."""


@dataclass(frozen=True)
class Typed:
    """An attribute whose C++ type is declared, and not taken from its value."""

    kind: str
    value: Any


class Op(Model):
    """The fields of a subclass are the op's attributes, and its docstring is its manual."""

    op: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]] = ("x",)
    weights: ClassVar[tuple[str, ...]] = ()
    """A slot that is also an input can be filled either way."""
    optional: ClassVar[tuple[str, ...]] = ()
    any_dtype: ClassVar[bool] = False
    """Whether it takes integers too."""
    converts_input: ClassVar[bool] = False
    """Whether the kernel reads `x` in any floating type, so that no cast is needed before it."""
    beats_native: ClassVar[bool] = False
    """Whether `impl: auto` picks the plugin on TensorRT."""

    eight_bit: ClassVar[tuple[str, ...]] = ()
    """The 8-bit precisions that it has. Where another is asked for, it runs in fp16."""
    has_native: ClassVar[bool] = True
    has_reference: ClassVar[bool] = True

    def precision_for(self, t: Specs, asked: str, pinned: bool) -> str:
        """The precision that it runs in. `pinned` says that the op's own key asked. Raises Misfit."""
        if asked not in EIGHT_BIT or asked in self.eight_bit:
            return asked
        floating = any(spec.floating for spec in t.values())
        require(not (pinned and floating), f"{self.op} has no {asked} form; use fp16, bf16 or fp32", "precision")
        return "fp16"

    def types(self, site: Site, formats: Collection[str]) -> tuple[Specs, Sequence[Spec]]:
        """The types and formats that it needs its operands in, and gives its results in, using `formats` if it can."""

        def settle(spec: Spec) -> Spec:
            return spec.typed(site.dtype) if spec.floating else spec

        return {slot: settle(spec) for slot, spec in site.operands.items()}, list(map(settle, site.results))

    def calibrated(self, site: Site) -> tuple[str, ...]:
        """The slots whose range the native 8-bit form must know."""
        return ()

    def input_slots(self, count: int) -> tuple[str, ...]:
        """The slots of its inputs, when `count` are given."""
        return self.inputs

    def infer(self, t: Specs, fit: Domain) -> Sequence[Spec]:
        """The results' types. Raises Misfit unless the operands fit at every size."""
        raise NotImplementedError

    def results(self, t: Specs, fit: Domain, named: int) -> Sequence[Spec]:
        """`infer`, for an op whose number of results depends on how many the config names."""
        return self.infer(t, fit)

    def define(self, g: Emitter, v: Values) -> Results:
        """The op in plain ONNX: the reference, and the native implementation."""
        raise NotImplementedError

    def kernel(self, site: Site) -> Kernel | None:
        return None

    def flops(self, site: Site) -> Size:
        """The multiplications and additions of its matrix products."""
        return 0


def ranked(spec: Spec, layout: str, slot: str = "the input") -> tuple[Size, ...]:
    """The shape of `spec`, which must have the axes that `layout` lists."""
    require(spec.rank == layout.count(",") + 1, f"{slot} must be {layout}, but is {spec}", "inputs")
    return spec.shape


def expect_shape(t: Specs, fit: Domain, slot: str, shape: Sequence[Size], *key: str | int) -> None:
    """If the slot is filled."""
    if slot in t:
        message = f"{slot} must be {list(shape)}, but is {t[slot]}"
        require(t[slot].rank == len(shape), message, *key)
        for found, wanted in zip(t[slot].shape, shape, strict=True):
            fit.equal(found, wanted, message, *key)


def expect_weight(t: Specs, fit: Domain, slot: str, *shape: Size) -> None:
    expect_shape(t, fit, slot, shape, "weights", slot)


def axis_of(spec: Spec, axis: int, key: str = "axis") -> int:
    require(-spec.rank <= axis < spec.rank, f"axis {axis} is outside the input {spec}", "attrs", key)
    return axis % spec.rank


def broadcast(fit: Domain, left: Sequence[Size], right: Sequence[Size], message: str) -> tuple[Size, ...]:
    """NumPy's rule. Only a fixed 1 stretches."""
    rank = max(len(left), len(right))
    shape = []
    for a, b in zip([*[1] * (rank - len(left)), *left], [*[1] * (rank - len(right)), *right], strict=True):
        if 1 not in (a, b):
            fit.equal(a, b, message, "inputs")
        shape.append(b if a == 1 else a)
    return tuple(shape)
