"""Places tensors in one buffer, so that those not alive at the same time share memory."""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterable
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


def place(lifetimes: Iterable[Lifetime]) -> tuple[dict[Hashable, int], int]:
    """Returns each tensor's offset, and the size of the buffer. A tensor takes the first gap that fits."""
    offsets: dict[Hashable, int] = {}
    taken: list[tuple[int, int]] = []
    ending: dict[int, list[tuple[int, int]]] = defaultdict(list)
    total = step = 0
    for key, nbytes, first, last in sorted(lifetimes, key=lambda life: (life.first, -life.last)):
        for over in range(step, first):
            for span in ending.pop(over, ()):
                del taken[bisect.bisect_left(taken, span)]
        step, start, size = first, 0, padded(nbytes)
        for begin, end in taken:
            if begin - start >= size:
                break
            start = end
        offsets[key] = start
        if size:
            bisect.insort(taken, (start, start + size))
            ending[last].append((start, start + size))
            total = max(total, start + size)
    return offsets, total
