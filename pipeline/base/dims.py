"""Sizes that depend on dynamic dims, as polynomials in a canonical form.

Arithmetic returns a plain int whenever the dims cancel, so static and dynamic shapes share all code.
"""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

MAX_TEXT = 2000

# apply(operation, left, right), for "+", "*", "//", "min" and "max". Either side may be a plain int.
Algebra: TypeAlias = Callable[[str, Any, Any], Any]
_NUMBERS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": lambda a, b: _extreme("min", a, b),
    "max": lambda a, b: _extreme("max", a, b),
}


class SizeError(ValueError):
    """A size cannot be computed, or its formula is too long."""


@dataclass(frozen=True)
class _Opaque:
    """A factor that does not expand: a floor division, a minimum or a maximum."""

    operation: str
    left: "Size"
    right: "Size"

    def __str__(self) -> str:
        if self.operation != "//":
            return f"{self.operation}({self.left}, {self.right})"
        left, right = (text if text.isalnum() else f"({text})" for text in (str(self.left), str(self.right)))
        return f"({left} // {right})"


_Factors: TypeAlias = tuple[str | _Opaque, ...]


class Dim:
    """A size that is not known until run time."""

    def __init__(self, terms: Mapping[_Factors, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (not term[0], [str(f) for f in term[0]])))
        products = (
            " * ".join([*map(str, factors), *([str(scale)] if scale != 1 or not factors else [])])
            for factors, scale in self.terms.items()
        )
        self._text = " + ".join(products).replace("+ -", "- ")
        if len(self._text) > MAX_TEXT:
            raise SizeError(f"a size expands to more than {MAX_TEXT} characters; simplify it")

    @staticmethod
    def named(name: str) -> "Dim":
        return Dim({(name,): 1})

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and self._text == other._text

    def __add__(self, other: "Size") -> "Size":
        return _sum([*self.terms.items(), *_terms(other)])

    def __mul__(self, other: "Size") -> "Size":
        return _sum((tuple(sorted(f + g, key=str)), a * b) for f, a in self.terms.items() for g, b in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: int) -> "Size":
        return -self + other

    def __floordiv__(self, other: "Size") -> "Size":
        return _divide(self, other)

    def __rfloordiv__(self, other: int) -> "Size":
        return _divide(other, self)

    def __mod__(self, other: "Size") -> "Size":
        return self - self // other * other

    def __rmod__(self, other: int) -> "Size":
        return other - other // self * self


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]


def _terms(size: Size) -> Iterable[tuple[_Factors, int]]:
    return size.terms.items() if isinstance(size, Dim) else [((), operator.index(size))]


def _sum(terms: Iterable[tuple[_Factors, int]]) -> Size:
    total: dict[_Factors, int] = {}
    for factors, scale in terms:
        total[factors] = total.get(factors, 0) + scale
    total = {factors: scale for factors, scale in total.items() if scale}
    return Dim(total) if any(total) else total.get((), 0)


def _termwise_quotient(size: Size, divisor: int) -> Size:
    return _sum((factors, scale // divisor) for factors, scale in _terms(size))


def _divide(left: Size, right: Size) -> Size:
    if isinstance(right, int):
        if right < 0:
            return -left // -right
        whole = _termwise_quotient(left, right)
        rest = left - whole * right
        return whole if isinstance(rest, int) else whole + Dim({(_Opaque("//", rest, right),): 1})
    # Guess the quotient from the divisor's first term, and keep it if it is exact.
    lead, lead_scale = next(iter(right.terms.items()))
    quotient = _sum(
        (tuple((Counter(factors) - Counter(lead)).elements()), scale // lead_scale)
        for factors, scale in _terms(left)
        if Counter(factors) >= Counter(lead)
    )
    return quotient if quotient * right == left else Dim({(_Opaque("//", left, right),): 1})


def _extreme(operation: str, left: Any, right: Any) -> Any:
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
        return (np.minimum if operation == "min" else np.maximum)(left, right)
    gap = left - right
    if isinstance(gap, Dim):
        return Dim({(_Opaque(operation, left, right),): 1})
    return left if (gap < 0) == (operation == "min") else right


def arithmetic(operation: str, left: Any, right: Any) -> Any:
    """Applies one operation to ints, NumPy arrays or dims. This is the default `Algebra`."""
    return _NUMBERS[operation](left, right)


def evaluate(size: Size, values: Mapping[str, Any], apply: Algebra = arithmetic) -> Any:
    """Returns `size` with its dims replaced by `values`, computed with the operations of `apply`."""
    if isinstance(size, int):
        return size

    def factor(item: str | _Opaque) -> Any:
        if isinstance(item, str):
            return values[item]
        return apply(item.operation, evaluate(item.left, values, apply), evaluate(item.right, values, apply))

    def product(factors: _Factors, scale: int) -> Any:
        items = [*map(factor, factors), *([scale] if scale != 1 or not factors else [])]
        return functools.reduce(functools.partial(apply, "*"), items)

    return functools.reduce(functools.partial(apply, "+"), (product(*term) for term in size.terms.items()))


def reduced(size: Size) -> Size:
    """Returns an equal size with each division in lowest terms, and with nested divisions merged.

    Padding to whole windows, `n + (7 - n % 7) % 7`, becomes `(n + 6) // 7 * 7`. Arithmetic does not do this by itself,
    because stored calibration files hold a digest of how a config's sizes are spelled.
    """

    def apply(operation: str, left: Size, right: Size) -> Size:
        if operation == "//" and isinstance(right, int) and right > 0:
            return _reduced_quotient(left, right)
        return _with_halves_merged(arithmetic(operation, left, right))

    return evaluate(size, {name: Dim.named(name) for name in names(size)}, apply)


def _division_in(factors: _Factors) -> tuple[Size, int] | None:
    """Returns the dividend and the divisor, if the only factor is a division by a number."""
    match factors:
        case (_Opaque("//", dividend, int(divisor)),):
            return dividend, divisor
    return None


def _with_halves_merged(size: Size) -> Size:
    """Rewrites `n - n // 2` as `(n + 1) // 2`, wherever that leaves fewer terms."""
    for factors, scale in _terms(size):
        if (half := _division_in(factors)) and half[1] % 2 == 0:
            whole = _reduced_quotient(half[0], half[1] // 2)
            other = size + (whole - _reduced_quotient(whole + 1, 2) - Dim({factors: 1})) * scale
            if sum(map(bool, factors_of(other))) < sum(map(bool, factors_of(size))):
                return _with_halves_merged(other)
    return size


def _reduced_quotient(left: Size, right: int) -> Size:
    whole = _termwise_quotient(left, right)
    rest = left - whole * right
    if isinstance(rest, int):
        return whole
    (first, first_scale), *others = [(factors, scale) for factors, scale in rest.terms.items() if factors]
    if (common := math.gcd(right, first_scale, *(scale for _, scale in others))) > 1:
        return whole + _reduced_quotient(_termwise_quotient(rest, common), right // common)
    if 2 * first_scale > right:  # it is what a negative term leaves, so the division of its opposite rounds up
        return whole - _reduced_quotient(right - 1 - rest, right)
    if first_scale == 1 and not others and (inner := _division_in(first)):
        dividend, divisor = inner
        return whole + _reduced_quotient(dividend + rest.terms.get((), 0) * divisor, divisor * right)
    return whole + rest // right


def factors_of(size: Size) -> list[list[Dim]]:
    """Returns the dynamic factors of each term of a size."""
    return [[Dim({(factor,): 1}) for factor in factors] for factors, _ in _terms(size)]


def concrete(shape: Iterable[Size], values: Mapping[str, int]) -> tuple[int, ...]:
    """Returns the shape as plain ints, given the value of each dim."""
    return tuple(evaluate(size, values) for size in shape)


def names(*sizes: Size) -> set[str]:
    """Returns the names of the dims that `sizes` depend on."""
    found: set[str] = set()
    for size in sizes:
        for factors, _ in _terms(size):
            for item in factors:
                found |= {item} if isinstance(item, str) else names(item.left, item.right)
    return found


def volume(shape: Iterable[Size]) -> Size:
    """Returns the number of elements in a tensor of this shape."""
    return functools.reduce(operator.mul, shape, 1)


def axis_name(tensor: int, axis: int) -> str:
    """Returns the variable that stands for the length of an input's axis in the formulas of `solve`."""
    return f"in{tensor}_{axis}"


def solve(shapes: Sequence[Shape]) -> dict[str, Size]:
    """Returns a formula over `axis_name` variables for each dim that tensors of these shapes determine."""
    known: dict[str, Size] = {}
    axes = [
        (Dim.named(axis_name(tensor, axis)), size)
        for tensor, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
        if isinstance(size, Dim)
    ]
    axes.sort(key=lambda axis: len(str(axis[1])))
    for _ in names(*(size for _, size in axes)):
        for length, size in axes:
            if len(unknown := names(size) - known.keys()) != 1:
                continue
            name = unknown.pop()
            offset = _sum(term for term in size.terms.items() if name not in term[0])
            slope = (size - offset) // Dim.named(name)
            if name not in names(slope, offset):
                known[name] = (length - evaluate(offset, known)) // evaluate(slope, known)
    return known


def read(formulas: Mapping[str, Size], shapes: Iterable[Iterable[Any]], apply: Algebra = arithmetic) -> dict[str, Any]:
    """Returns the value of each dim, given the formulas from `solve` and the actual shapes."""
    lengths = {axis_name(i, axis): length for i, shape in enumerate(shapes) for axis, length in enumerate(shape)}
    return {name: evaluate(formula, lengths, apply) for name, formula in formulas.items()}
