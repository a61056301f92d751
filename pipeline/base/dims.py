"""Sizes that depend on dynamic dims, as polynomials in a canonical form.

Arithmetic returns a plain int whenever the dims cancel, so static and dynamic shapes share all code.
"""

import functools
import operator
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
            raise ValueError(f"a size expands to more than {MAX_TEXT} characters; simplify it")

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


def _divide(left: Size, right: Size) -> Size:
    if isinstance(right, int):
        if right < 0:
            return -left // -right
        whole = _sum((factors, scale // right) for factors, scale in _terms(left))
        rest = left - whole * right
        return whole if isinstance(rest, int) else whole + Dim({(_Opaque("//", rest, right),): 1})
    # Guess the quotient from the divisor's first term, and keep it if it is exact.
    lead, lead_scale = next(iter(right.terms.items()))
    guess = []
    for factors, scale in _terms(left):
        if all(factors.count(f) >= lead.count(f) for f in lead):
            rest_factors = list(factors)
            for factor in lead:
                rest_factors.remove(factor)
            guess.append((tuple(rest_factors), scale // lead_scale))
    quotient = _sum(guess)
    return quotient if quotient * right == left else Dim({(_Opaque("//", left, right),): 1})


def _extreme(operation: str, left: Any, right: Any) -> Any:
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
        return (np.minimum if operation == "min" else np.maximum)(left, right)
    gap = left - right
    if isinstance(gap, Dim):
        return Dim({(_Opaque(operation, left, right),): 1})
    return left if (gap < 0) == (operation == "min") else right


def arithmetic(operation: str, left: Any, right: Any) -> Any:
    """The algebra of ints, NumPy arrays and dims."""
    return _NUMBERS[operation](left, right)


def evaluate(size: Size, values: Mapping[str, Any], apply: Algebra = arithmetic) -> Any:
    """`size` with its dims replaced by `values`, computed in the algebra `apply`."""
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


def concrete(shape: Iterable[Size], values: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate(size, values) for size in shape)


def names(*sizes: Size) -> set[str]:
    """The dims that `sizes` depend on."""
    found: set[str] = set()
    for size in sizes:
        for factors, _ in _terms(size):
            for item in factors:
                found |= {item} if isinstance(item, str) else names(item.left, item.right)
    return found


def volume(shape: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, shape, 1)


def axis_name(tensor: int, axis: int) -> str:
    return f"in{tensor}_{axis}"


def solve(shapes: Sequence[Shape]) -> dict[str, Size]:
    """Formulas over `axis_name`s for each dim that can be read from tensors of these shapes."""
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
    """The dims' values, given `solve`'s formulas and the actual shapes."""
    lengths = {axis_name(i, axis): length for i, shape in enumerate(shapes) for axis, length in enumerate(shape)}
    return {name: evaluate(formula, lengths, apply) for name, formula in formulas.items()}
