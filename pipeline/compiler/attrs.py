"""Lays a kernel's attributes out as a C++ struct, and as the bytes that fill it. Values never enter the source."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.base.dims import Dim, Size
from pipeline.ir.kernel import Kernel, Typed

WORKSPACE = "workspace_bytes"
_SCALARS = {"bool": ("bool", "?"), "int": ("int32_t", "<i4"), "int64": ("int64_t", "<i8"), "float": ("float", "<f4")}


@dataclass(frozen=True)
class Layout:
    declaration: str
    content: bytes
    patches: Sequence[tuple[int, Size]]
    """The offsets of int64 fields that are filled in at launch."""


def _kind(value: Any) -> str:
    if isinstance(value, tuple | list):
        return "int64[]"
    return "bool" if isinstance(value, bool) else "float" if isinstance(value, float) else "int64"


def _capacity(needed: int, least: int) -> int:
    """Rounds a length up to a power of two, so that most values share one library."""
    return max(least, 1 << (needed - 1).bit_length())


def _field(kind: str, values: list[Any]) -> tuple[str, Any, list[Any]]:
    """Returns the C++ and NumPy types that hold any of `values`, and the values as NumPy takes them."""
    if kind.endswith("[]"):
        cpp, dtype, items = _field(kind[:-2], list(values[0]))
        size = _capacity(len(items), 8)
        padded = np.zeros(size, dtype)
        padded[: len(items)] = items
        record = np.dtype([("size", "<i4"), ("items", dtype, size)], align=True)
        return f"List<{cpp}, {size}>", record, [(len(items), padded)]
    if kind == "string":
        texts = [text.encode() for text in values]
        size = _capacity(max(map(len, texts), default=0) + 1, 32)
        return f"String<{size}>", f"S{size}", texts
    return *_SCALARS[kind], [0 if isinstance(value, Dim) else value for value in values]


def lay_out(kernel: Kernel) -> Layout:
    attrs = {**kernel.attrs, **({} if kernel.workspace is None else {WORKSPACE: kernel.workspace})}
    typed = {name: value if isinstance(value, Typed) else Typed(_kind(value), value) for name, value in attrs.items()}
    fields = {name: _field(attr.kind, [attr.value]) for name, attr in typed.items()}
    record = np.zeros((), np.dtype([(name, dtype) for name, (_, dtype, _) in fields.items()], align=True))
    for name, (_, _, (value,)) in fields.items():
        record[name] = value
    offsets: Any = record.dtype.fields
    patches = [(offsets[name][1], attr.value) for name, attr in typed.items() if isinstance(attr.value, Dim)]
    content = bytes(record.reshape(1).view(np.uint8)) if fields else b"\0"
    members = "".join(f"  {cpp} {name};\n" for name, (cpp, _, _) in fields.items())
    declaration = f"struct Attrs {{\n{members}}};\nstatic_assert(sizeof(Attrs) == {len(content)});"
    return Layout(declaration, content, patches)
