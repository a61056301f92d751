"""The values that the dynamic dims can take, and checks that must hold for all of them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.config.schema import Range
from pipeline.dims import Size, evaluate, names

MAX_POINTS = 1 << 18


class Misfit(Exception):
    """An op's operands or attributes do not fit. `key` is the path, inside the op's entry, to blame."""

    def __init__(self, message: str, *key: str | int) -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class Case:
    """One of the shapes that a profile names."""

    label: str
    dims: dict[str, int]


class Domain:
    def __init__(self, profiles: Sequence[Mapping[str, Range]]) -> None:
        self.profiles = profiles
        self._grids: dict[tuple[str, ...], dict[str, np.ndarray]] = {}
        self._values: dict[Size, np.ndarray] = {}

    def cases(self, points: Sequence[str] = ("min", "opt", "max")) -> Iterator[Case]:
        seen = []
        for number, profile in enumerate(self.profiles):
            for point in points:
                if (dims := {name: getattr(span, point) for name, span in profile.items()}) not in seen:
                    seen.append(dims)
                    label = f"profile {number} {point}" if len(self.profiles) > 1 else point
                    yield Case(label if dims else "static", dims)

    def grid(self, dims: set[str]) -> dict[str, np.ndarray]:
        """Every combination of these dims; past MAX_POINTS, the corners and a seeded sample."""
        key = tuple(sorted(dims))
        if key not in self._grids:
            points = np.concatenate([_points([profile[name] for name in key]) for profile in self.profiles], axis=1)
            self._grids[key] = dict(zip(key, points, strict=True))
        return self._grids[key]

    def values(self, size: Size) -> np.ndarray:
        """`size` at each point of the grid of its dims."""
        if isinstance(size, int):
            return np.array([size])
        if size not in self._values:
            try:
                with np.errstate(all="ignore"):
                    self._values[size] = evaluate(size, self.grid(names(size)))
            except OverflowError:
                raise Misfit(f"the size {size} does not fit in 64 bits") from None
        return self._values[size]

    def same(self, left: Size, right: Size) -> bool:
        return left == right or not self.values(left - right).any()

    def _always(self, size: Size, test: Callable[[np.ndarray], np.ndarray], message: str, key: tuple) -> None:
        holds = test(self.values(size))
        if holds.all():
            return
        if holds.any():
            at = ", ".join(f"{name} = {column[holds.argmin()]}" for name, column in self.grid(names(size)).items())
            message += f". It fails when {at}; narrow the range, or give the dim a `multiple_of`"
        raise Misfit(message, *key)

    def equal(self, left: Size, right: Size, message: str, *key: str | int) -> None:
        if left != right:
            self._always(left - right, lambda gap: gap == 0, message, key)

    def positive(self, size: Size, message: str, *key: str | int) -> None:
        if not (isinstance(size, int) and size > 0):
            self._always(size, lambda value: value > 0, message, key)

    def quotient(self, size: Size, divisor: Size, message: str, *key: str | int) -> Size:
        """`size / divisor`, which must be whole."""
        self.positive(divisor, message, *key)
        self.equal(size % divisor, 0, message, *key)
        return size // divisor


def _points(spans: Sequence[Range]) -> np.ndarray:
    steps = [range(span.min, span.max + 1, span.multiple_of) for span in spans]
    if math.prod(map(len, steps)) <= MAX_POINTS:
        return np.stack(np.meshgrid(*map(np.array, steps), indexing="ij")).reshape(len(spans), -1)
    random = np.random.default_rng(0)
    return np.array(
        [
            np.concatenate(
                [
                    [span.min, span.opt, span.max],
                    random.choice([span.min, span.opt, span.max], MAX_POINTS // 4),
                    span.min + span.multiple_of * random.integers(len(step), size=MAX_POINTS // 2),
                ]
            )
            for span, step in zip(spans, steps, strict=True)
        ]
    )


def require(condition: object, message: str, *key: str | int) -> None:
    if not condition:
        raise Misfit(message, *key)
