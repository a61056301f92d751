"""The values that the dynamic dims can take, and checks that must hold for all of them."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from pipeline.base.dims import Dim, Size, SizeError, arithmetic, evaluate, factors_of, names, reduced, volume
from pipeline.config.schema import Range

MAX_POINTS = 1 << 18
LONG_FORMULA = 120
MAX_FACTORS = 6


@dataclass(frozen=True)
class Condition:
    """A test that a size must pass at every value of its dims."""

    size: Size
    test: Callable[[np.ndarray], np.ndarray]


class ShapeError(Exception):
    """An op's operands or attributes do not fit. `key` is the path, inside the op's entry, to blame."""

    def __init__(self, message: str, *key: str | int, condition: Condition | None = None) -> None:
        super().__init__(message)
        self.key = key
        self.condition = condition
        """What the dims fail to meet, where that is known. `init` uses it to rule out other ranges untried."""


class Unsupported(ShapeError):
    """An op cannot be built, whatever the sizes."""


@dataclass(frozen=True)
class Case:
    """A case is one point that a profile names: its min, its opt or its max."""

    label: str
    dims: dict[str, int]


class Domain:
    """The set of values that the profiles allow for the dynamic dims. A size is checked at all of them at once."""

    def __init__(self, profiles: Sequence[Mapping[str, Range]]) -> None:
        self.profiles = profiles
        self.lengths: dict[str, Size] = {}
        """The upper bound of each dim that stands for a length that depends on data. Only front ends see any."""
        self._grids: dict[tuple[str, ...], dict[str, np.ndarray]] = {}
        self._simplified: dict[Size, Size] = {}
        self._values: dict[Size, np.ndarray] = {}

    def add_length(self, name: str, bound: Size) -> Dim:
        """Adds a dim for a length that depends on data, which is anything from 0 to `bound`."""
        span = Range.model_construct(min=0, opt=1, max=max(int(self.values(bound).max()), 1))
        self.profiles = [{**profile, name: span} for profile in self.profiles]
        self.lengths[name] = bound
        return Dim.named(name)

    def substituted(self, size: Size, values: Mapping[str, Size]) -> Size:
        """Returns a size with some of its dims replaced, and without the minima and maxima that this settles."""

        def apply(operation: str, left: Size, right: Size) -> Size:
            extreme = {"min": self.least, "max": self.most}.get(operation)
            return extreme(left, right) if extreme else arithmetic(operation, left, right)

        return evaluate(size, {name: values.get(name, Dim.named(name)) for name in names(size)}, apply)

    def grows_with_lengths(self, size: Size) -> bool:
        """Tells whether a size never shrinks as a length that depends on data grows."""
        dims = {name: Dim.named(name) for name in names(size)}
        steps = (evaluate(size, {**dims, name: dims[name] + 1}) - size for name in dims.keys() & self.lengths.keys())
        return all((self.values(step) >= 0).all() for step in steps)

    def cases(self, points: Sequence[str] = ("min", "opt", "max")) -> Iterator[Case]:
        seen = []
        for number, profile in enumerate(self.profiles):
            for point in points:
                if (dims := {name: getattr(span, point) for name, span in profile.items()}) not in seen:
                    seen.append(dims)
                    label = f"profile {number} {point}" if len(self.profiles) > 1 else point
                    yield Case(label if dims else "static", dims)

    def grid(self, dims: set[str]) -> dict[str, np.ndarray]:
        """Returns every combination of these dims; past MAX_POINTS, the corners and a seeded sample."""
        key = tuple(sorted(dims))
        if key not in self._grids:
            points = np.concatenate([_points([profile[name] for name in key]) for profile in self.profiles], axis=1)
            self._grids[key] = dict(zip(key, points, strict=True))
        return self._grids[key]

    def values(self, size: Size) -> np.ndarray:
        """Returns `size` at each point of the grid of its dims."""
        if isinstance(size, int):
            return np.array([size])
        if size not in self._values:
            try:
                with np.errstate(all="ignore"):
                    self._values[size] = evaluate(size, self.grid(names(size)))
            except OverflowError:
                raise ShapeError(f"the size {size} does not fit in 64 bits") from None
        return self._values[size]

    def same(self, left: Size, right: Size) -> bool:
        return left == right or not self.values(left - right).any()

    def same_shape(self, left: Sequence[Size], right: Sequence[Size]) -> bool:
        return len(left) == len(right) and all(map(self.same, left, right))

    def least(self, left: Size, right: Size) -> Size:
        """Returns the smaller size: one of the two if it is never the larger, or else their `min`."""
        gap = self.values(left - right)
        return left if (gap <= 0).all() else right if (gap >= 0).all() else arithmetic("min", left, right)

    def most(self, left: Size, right: Size) -> Size:
        return -self.least(-left, -right)

    def formula(self, lengths: np.ndarray, dims: set[str], sizes: Iterable[Size]) -> Size | None:
        """Finds a formula that equals `lengths` all over the grid of `dims`, or returns None.

        It tries `(a * size + b) // c * d` for each of `sizes`, then the same between a lower and an upper bound.
        """
        low, high = int(lengths.min()), int(lengths.max())
        if low == high:
            return low
        grid = self.grid(dims)
        candidates = {size: evaluate(size, grid) for size in sizes if names(size)}
        for found in _linear_formulas(lengths, candidates):
            return found
        if (step := int(np.gcd.reduce(lengths))) > 1:
            for found in _linear_formulas(lengths // step, candidates):
                return found * step
        fitted = list(candidates)
        if (free := (low < lengths) & (lengths < high)).any():
            fitted += _linear_formulas(lengths[free], {size: values[free] for size, values in candidates.items()})
        for size in fitted:
            if np.array_equal(np.clip(evaluate(size, grid), low, high), lengths):
                return self.most(self.least(size, high), low)
        return None

    def simplified(self, size: Size) -> Size:
        """Returns a formula that is no longer, and is equal within the ranges.

        Only a long one is fitted to the ranges, as sizes cancel best while their factors are spelled alike.
        """
        if isinstance(size, int):
            return size
        if size not in self._simplified:
            found: Size = size
            with contextlib.suppress(SizeError):  # the reduced form may be the longer
                found = _shortest(reduced(size), size)
            if len(str(found)) >= LONG_FORMULA:
                dims = names(size)
                fitted = self.formula(self.values(size), dims, map(Dim.named, dims) if len(dims) == 1 else ())
                found = found if fitted is None else _shortest(found, fitted)
            self._simplified[size] = found
        return self._simplified[size]

    def small_points(self, dims: set[str]) -> Iterator[dict[str, int]]:
        """Yields small values of the dims that differ from dim to dim, and lie within a profile."""
        seen = []
        for profile, apart in itertools.product(self.profiles, (False, True)):
            point = {
                name: min(span.min + (2 + index) * span.multiple_of, span.max) if apart else span.min
                for index, (name, span) in enumerate(profile.items())
            }
            if (key := [point[name] for name in sorted(dims)]) not in seen:
                seen.append(key)
                yield point

    def _always(self, size: Size, test: Callable[[np.ndarray], np.ndarray], message: str, key: tuple) -> None:
        holds = test(self.values(size))
        if holds.all():
            return
        if lengths := sorted(names(size) & self.lengths.keys()):
            raise Unsupported(f"{message}. It must hold for any {' and '.join(lengths)}, as that depends on data", *key)
        if holds.any():
            at = ", ".join(f"{name} = {column[holds.argmin()]}" for name, column in self.grid(names(size)).items())
            message += f". It fails when {at}; narrow the range, or give the dim a `multiple_of`"
        raise ShapeError(message, *key, condition=Condition(size, test))

    def equal(self, left: Size, right: Size, message: str, *key: str | int) -> None:
        if left != right:
            self._always(left - right, lambda gap: gap == 0, message, key)

    def positive(self, size: Size, message: str, *key: str | int) -> None:
        if self.lengths:  # an axis of such a length is padded, so it is never empty
            size = self.substituted(size, {name: arithmetic("max", Dim.named(name), 1) for name in self.lengths})
        if not (isinstance(size, int) and size > 0):
            self._always(size, lambda value: value > 0, message, key)

    def quotient(self, size: Size, divisor: Size, message: str, *key: str | int) -> Size:
        """Returns `size / divisor`, which must be whole."""
        self.positive(divisor, message, *key)
        self.equal(size % divisor, 0, message, *key)
        found = size // divisor
        if isinstance(divisor, int) or found * divisor == size:
            return found
        return next(self._equal_products(found, size), found)

    def _equal_products(self, quotient: Size, dividend: Size) -> Iterator[Size]:
        """Yields the multiples of a dividend's factors that equal a quotient, in which the factors did not cancel."""
        grid = self.grid(names(quotient, dividend))
        wanted = evaluate(quotient, grid)
        for factors in factors_of(dividend):
            for count in range(min(len(factors), MAX_FACTORS) + 1):
                for product in map(volume, itertools.combinations(factors[:MAX_FACTORS], count)):
                    values = np.broadcast_to(evaluate(product, grid), wanted.shape)
                    ratio = Fraction(int(wanted.max()), int(values.max()) or 1)
                    if np.array_equal(wanted * ratio.denominator, values * ratio.numerator):
                        yield product * ratio.numerator // ratio.denominator


def _shortest(*sizes: Size) -> Size:
    return min(sizes, key=lambda size: len(str(size)))


def _linear_formulas(lengths: np.ndarray, candidates: Mapping[Size, np.ndarray]) -> Iterator[Size]:
    """Yields each `(a * size + b) // c` that gives `lengths`, where `candidates` holds the values of some sizes."""
    for divisor, (size, values) in itertools.product(range(1, 65), candidates.items()):
        slope = np.ptp(lengths) / max(np.ptp(values), 1)
        for scale in dict.fromkeys([round(slope * divisor), 1]):
            slack = lengths * divisor - scale * values
            if np.ptp(slack) < divisor:
                yield (scale * size + int(slack.max())) // divisor


def _points(spans: Sequence[Range]) -> np.ndarray:
    steps = [range(span.min, span.max + 1, span.multiple_of) for span in spans]
    if math.prod(map(len, steps)) <= MAX_POINTS:
        return np.stack(np.meshgrid(*map(np.array, steps), indexing="ij")).reshape(len(spans), -1)
    random = np.random.default_rng(0)
    columns = []
    for span, step in zip(spans, steps, strict=True):
        corners = [span.min, span.opt, span.max]
        mixed = random.choice(corners, MAX_POINTS // 4)
        between = span.min + span.multiple_of * random.integers(len(step), size=MAX_POINTS // 2)
        columns.append(np.concatenate([corners, mixed, between]))
    return np.array(columns)


def dims_in(values: Iterable[object]) -> set[str]:
    """Returns the names of the dims in an op's attributes, which may be nested lists of anything."""
    found: set[str] = set()
    for value in values:
        if isinstance(value, Dim):
            found |= names(value)
        elif isinstance(value, tuple | list):
            found |= dims_in(value)
    return found


def require(condition: object, message: str, *key: str | int) -> None:
    if not condition:
        raise ShapeError(message, *key)


def supported(condition: object, message: str) -> None:
    if not condition:
        raise Unsupported(message)
