"""Places tensors in one buffer, so that those not alive at the same time share memory."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

ALIGNMENT = 256


class Lifetime(NamedTuple):
    key: Hashable
    nbytes: int
    first: int
    last: int
    """The tensor is alive from step `first` to step `last`, both included."""


def padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def _neighbours(lives: Sequence[Lifetime]) -> list[list[int]]:
    """Returns, for each of these tensors, the indices of those that are alive along with it."""
    found: list[list[int]] = [[] for _ in lives]
    alive: list[int] = []
    for index in sorted(range(len(lives)), key=lambda index: lives[index].first):
        alive = [other for other in alive if lives[other].last >= lives[index].first]
        found[index] += alive
        for other in alive:
            found[other].append(index)
        alive.append(index)
    return found


def place(lifetimes: Iterable[Lifetime]) -> tuple[dict[Hashable, int], int]:
    """Returns each tensor's offset, and the size of the buffer.

    Each tensor takes the first gap that fits. The largest go first, so that small ones do not break up their room.
    """
    lives = sorted(lifetimes, key=lambda life: (-life.nbytes, life.first))
    spans: list[tuple[int, int]] = []
    for life, neighbours in zip(lives, _neighbours(lives), strict=True):
        start, size = 0, padded(life.nbytes)
        for begin, end in sorted(spans[other] for other in neighbours if other < len(spans)):
            if begin - start >= size:
                break
            start = max(start, end)
        spans.append((start, start + size))
    offsets = {life.key: start for life, (start, _) in zip(lives, spans, strict=True)}
    return offsets, max((end for _, end in spans), default=0)
