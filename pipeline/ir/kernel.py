"""How an op describes its CUDA kernel: the source, its compile-time constants, its attributes and its operands."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from pipeline.base.dims import Size

Arrays: TypeAlias = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Packed:
    """A kernel operand made at build time from the op's float32 weights, which `make` gets by slot."""

    dtype: str
    make: Callable[[Arrays], np.ndarray]


Operand: TypeAlias = str | Packed | None
"""A kernel's input is one of the op's slots, or packed weights. None and an unfilled slot give an absent tensor."""


@dataclass(frozen=True)
class Kernel:
    source: str | Path
    """The source is the name of a folder in plugin_src/ops, or the path of a file."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """These are known at compile time. A bool or an int becomes a constant, and a string names a C++ type."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """These become the fields of the kernel's `Attrs` struct. A dynamic size is filled in at launch."""
    operands: Mapping[str, Operand] = field(default_factory=lambda: {"x": "x"})
    """The kernel's inputs in order, by their names in `Call`. An op with more slots than `x` can pass `Op.by_slot`."""
    libraries: tuple[str, ...] = ()
    min_architecture: int = 75
    results: tuple[str, ...] = ("out",)
    """The names of its outputs in `Call`. A kernel with any number of them indexes `call.outputs` instead."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """For each result that is computed in place, the operand that it overwrites."""
    workspace: Size | None = None
    """The size of the workspace in bytes, for a source that does not define `workspace_size`."""
    code: str = ""
    """This generated C++ comes before the source."""
    open_epilogue: bool = False
    """Whether the element-wise ops after it can be fused in, through its constants `Epilogue` and `kResidual` and its
    operand `residual`. `Epilogue` is void until then."""

    @property
    def alias_indices(self) -> list[tuple[int, int]]:
        """The aliases as the C interface has them: pairs of an output's index and an input's."""
        return [(self.results.index(result), [*self.operands].index(name)) for result, name in self.aliases.items()]


@dataclass(frozen=True)
class Typed:
    """An attribute whose C++ type is declared, and not taken from its value."""

    kind: str
    value: Any
