"""Fills in `$(expression)` wherever it stands in a value."""

import functools
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

from pipeline.base.dims import MAX_TEXT, Dim
from pipeline.base.errors import ConfigError, Problem, Where
from pipeline.base.expressions import ExpressionError, compute, single
from pipeline.config.tree import MAX_DEPTH, MAX_VALUES, Map, Seq, plain_scalar, value_count


class _Extent(NamedTuple):
    values: int
    height: int
    fixed: bool
    """Whether it holds no expression."""


class Filler:
    """Evaluates the expressions in a tree. It counts the values that it makes, to bound params and repeats.

    A subtree with no expression is shared and not copied, so a result must not be changed in place.
    """

    def __init__(self, problems: list[Problem]) -> None:
        self.problems = problems
        self.count = 0
        self._extents: dict[int, tuple[Any, _Extent]] = {}
        """The extent of each tree, by its `id`. The tree is kept alive, so that no other gets the same `id`."""

    def spend(self, values: int, where: Where, depth: int = 0) -> None:
        """Counts `values` more values. Raises ConfigError if the config has grown too large or too deep."""
        self.count += values
        if depth > MAX_DEPTH:
            raise ConfigError(Problem(where, f"nested more than {MAX_DEPTH} deep once params are filled in"))
        if self.count > MAX_VALUES:
            raise ConfigError(Problem(where, f"the config expands to more than {MAX_VALUES:,} values"))

    def _extent(self, tree: Any) -> _Extent:
        if not isinstance(tree, (Map, Seq)):
            return _Extent(value_count(tree), 0, not (isinstance(tree, str) and "$(" in tree))
        if id(tree) not in self._extents:
            values, height, fixed = 1, 0, True
            for part in map(self._extent, tree.values() if isinstance(tree, Map) else tree):
                values, height, fixed = values + part.values, max(height, part.height + 1), fixed and part.fixed
            self._extents[id(tree)] = tree, _Extent(values, height, fixed)
        return self._extents[id(tree)][1]

    def fill(self, tree: Any, scope: Mapping[str, Any], where: Where, depth: int = 0) -> Any:
        """Returns `tree` with its expressions evaluated. One that fails becomes None, and adds a problem."""
        extent = self._extent(tree)
        if not extent.fixed and isinstance(tree, (Map, Seq)):
            self.spend(1, where, depth)
            filled = type(tree)()
            for key, value in tree.items() if isinstance(tree, Map) else enumerate(tree):
                filled.put(key, self.fill(value, scope, tree.places[key], depth + 1), tree.places[key])
            return filled
        if not extent.fixed:
            self.spend(min(len(tree), MAX_TEXT), where)
            try:
                tree = _fill_text(tree, scope)
            except ExpressionError as error:
                self.problems.append(Problem(where, str(error)))
                return None
            extent = self._extent(tree)
        self.spend(extent.values, where, depth + extent.height)
        return tree

    def params(self, tree: Any, scope: Mapping[str, Any]) -> Mapping[str, Any]:
        """Fills a mapping of params in order, so that each can use those before it."""
        values = layered({}, scope)
        for name, value in tree.items() if isinstance(tree, Map) else ():
            values[name] = unquoted(self.fill(value, values, tree.places[name]))
        return values


def layered(top: dict[str, Any], scope: Mapping[str, Any]) -> ChainMap[str, Any]:
    """Returns a scope in which the names in `top` hide those in `scope`. Neither is copied."""
    return ChainMap(top, scope)  # type: ignore[arg-type]


def unquoted(value: Any) -> Any:
    """Returns a param's value with quoted numbers turned into numbers, inside lists too."""
    if isinstance(value, Seq):
        items = [unquoted(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        changed = Seq()
        changed[:], changed.places = items, value.places
        return changed
    number = plain_scalar(value) if isinstance(value, str) else None
    return number if isinstance(number, (int, float)) else value


def _fill_text(text: str, scope: Mapping[str, Any]) -> Any:
    """Evaluates the expressions in `text`. If it is exactly one expression, the result keeps its type."""
    if len(text) > MAX_TEXT:
        raise ExpressionError(f"text that holds an expression is longer than {MAX_TEXT} characters")
    result, *pieces = _pieces(text)
    if not result and pieces[1:] == [""]:
        return compute(pieces[0], scope)
    for expression, literal in zip(pieces[::2], pieces[1::2], strict=True):
        value = single(compute(expression, scope))
        result += (f"({value})" if isinstance(value, Dim) else str(value)) + literal
        if len(result) > MAX_TEXT:
            raise ExpressionError(f"the text grows past {MAX_TEXT} characters")
    return result


@functools.lru_cache(maxsize=4096)
def _pieces(text: str) -> tuple[str, ...]:
    """Splits `text` into alternating literal text and expressions, starting and ending with literal text."""
    pieces = []
    while (start := text.find("$(")) >= 0:
        end = _closing(text, start + 1)
        pieces += [text[:start], text[start + 2 : end]]
        text = text[end + 1 :]
    return (*pieces, text)


def _closing(text: str, opening: int) -> int:
    depth = 0
    for position in range(opening, len(text)):
        depth += {"(": 1, ")": -1}.get(text[position], 0)
        if depth == 0:
            return position
    raise ExpressionError(f"'{text[:80]}' lacks a ')'; inside [...] or {{...}}, quote an expression that has a comma")
