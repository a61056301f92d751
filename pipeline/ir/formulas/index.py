"""Indices into tensors, as linear forms over a kernel's variables.

A remainder is written as `n - (n / d) * d`. So splitting an offset into coordinates and joining them again cancels,
and a kernel divides only where a broadcast or a change of layout needs it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pipeline.base.dims import Size

CONSTANT = ""
"""The constant term of an index is listed under this name."""


@dataclass(frozen=True)
class Index:
    terms: tuple[tuple[str, Size], ...] = ()
    """Each variable's name with its coefficient. No variable is ever negative."""

    @staticmethod
    def of(terms: Iterable[tuple[str, Size]]) -> Index:
        total: dict[str, Size] = {}
        for name, coefficient in terms:
            total[name] = total.get(name, 0) + coefficient
        in_order = sorted(total, key=lambda name: (len(name), name))
        return Index(tuple((name, total[name]) for name in in_order if total[name] != 0))

    @staticmethod
    def variable(name: str) -> Index:
        return Index(((name, 1),))

    def __add__(self, other: Index | Size) -> Index:
        return Index.of([*self.terms, *(other.terms if isinstance(other, Index) else [(CONSTANT, other)])])

    def __sub__(self, other: Index | Size) -> Index:
        return self + other * -1

    def __mul__(self, factor: Size) -> Index:
        return Index.of((name, coefficient * factor) for name, coefficient in self.terms)


Position: TypeAlias = Sequence[Index]
"""A position holds one index for each axis of a tensor."""


def flatten(at: Position, shape: Sequence[Size]) -> Index:
    """Returns the offset of a position in a contiguous tensor."""
    offset = Index()
    for index, size in zip(at, shape, strict=True):
        offset = offset * size + index
    return offset
