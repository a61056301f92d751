"""Lays a kernel's attributes out as a C++ struct, and as the bytes that fill it. Values never enter the source."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.dims import Dim, Size

_SCALARS = {"bool": ("bool", "?"), "int64": ("int64_t", "<i8"), "float": ("float", "<f4")}


@dataclass(frozen=True)
class Layout:
    declaration: str
    content: bytes
    patches: list[tuple[int, Size]]
    """The offsets of int64 fields that are filled in at launch."""


def _kind(value: Any) -> str:
    return "bool" if isinstance(value, bool) else "float" if isinstance(value, float) else "int64"


def lay_out(attrs: Mapping[str, Any]) -> Layout:
    types = {name: _SCALARS[_kind(value)] for name, value in attrs.items()}
    record = np.zeros((), np.dtype([(name, dtype) for name, (_, dtype) in types.items()], align=True))
    fields: Any = record.dtype.fields
    patches: list[tuple[int, Size]] = []
    for name, value in attrs.items():
        if isinstance(value, Dim):
            patches.append((fields[name][1], value))
        else:
            record[name] = value
    content = record.tobytes() or b"\0"
    members = "".join(f"  {cpp} {name};\n" for name, (cpp, _) in types.items())
    return Layout(f"struct Attrs {{\n{members}}};\nstatic_assert(sizeof(Attrs) == {len(content)});", content, patches)
