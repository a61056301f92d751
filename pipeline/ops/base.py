"""What an op declares: its attributes, shape rule, ONNX definition and kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np

from pipeline.config.domain import Domain, require
from pipeline.config.fields import Model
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
    constants: Mapping[str, bool | int | str] = field(default_factory=dict)
    """Compile-time values. Text names a C++ type."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `Attrs`. A dynamic size is filled in at launch."""
    operands: Sequence[str | Packed] | None = None
    """Defaults to the op's slots, in order."""
    libraries: tuple[str, ...] = ()
    min_architecture: int = 75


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

    def input_slots(self, count: int) -> tuple[str, ...]:
        """The slots of its inputs, when `count` are given."""
        return self.inputs

    def infer(self, t: Specs, fit: Domain) -> Sequence[Spec]:
        """The results' types. Raises Misfit unless the operands fit at every size."""
        raise NotImplementedError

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


def expect_weight(t: Specs, fit: Domain, slot: str, *shape: Size) -> None:
    if slot in t:
        message = f"{slot} must be {list(shape)}, but is {t[slot]}"
        require(t[slot].rank == len(shape), message, "weights", slot)
        for found, wanted in zip(t[slot].shape, shape, strict=True):
            fit.equal(found, wanted, message, "weights", slot)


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
