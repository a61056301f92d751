"""Fills in `$(expression)` wherever it stands in a value."""

from collections.abc import Mapping
from typing import Any

from pipeline.config.tree import MAX_DEPTH, MAX_VALUES, Map, Seq, plain_scalar
from pipeline.dims import MAX_TEXT, Dim
from pipeline.errors import ConfigError, Problem, Where
from pipeline.expressions import ExpressionError, compute

MAX_FILLED = MAX_VALUES


class Filler:
    """Counts what it makes, so that params and repeats cannot multiply without bound."""

    def __init__(self, problems: list[Problem]) -> None:
        self.problems = problems
        self.count = 0

    def fill(self, tree: Any, scope: Mapping[str, Any], where: Where, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise ConfigError(Problem(where, f"nested more than {MAX_DEPTH} deep once params are filled in"))
        self.count += 1
        if self.count > MAX_FILLED:
            raise ConfigError(Problem(where, f"the config expands to more than {MAX_FILLED:,} values"))
        if isinstance(tree, Map | Seq):
            filled = type(tree)()
            for key, value in tree.items() if isinstance(tree, Map) else enumerate(tree):
                filled.put(key, self.fill(value, scope, tree.places[key], depth + 1), tree.places[key])
            return filled
        if not isinstance(tree, str) or "$(" not in tree:
            return tree
        try:
            value = _fill_text(tree, scope)
        except ExpressionError as error:
            self.problems.append(Problem(where, str(error)))
            return None
        return self.fill(value, scope, where, depth) if isinstance(value, Map | Seq) else value

    def params(self, tree: Any, scope: Mapping[str, Any]) -> dict[str, Any]:
        """Fills a mapping of params in order, so that each can use those before it."""
        values = dict(scope)
        for name, value in tree.items() if isinstance(tree, Map) else ():
            values[name] = unquoted(self.fill(value, values, tree.places[name]))
        return values


def unquoted(value: Any) -> Any:
    """A param that is a quoted number is that number."""
    if isinstance(value, Seq):
        value[:] = map(unquoted, value)
    number = plain_scalar(value) if isinstance(value, str) else None
    return number if isinstance(number, int | float) else value


def _fill_text(text: str, scope: Mapping[str, Any]) -> Any:
    """Text that is one expression keeps the expression's type."""
    result = ""
    rest = text
    while (start := rest.find("$(")) >= 0:
        end = _closing(rest, start + 1)
        value = compute(rest[start + 2 : end], scope)
        if end - start + 1 == len(text):
            return value
        result += rest[:start] + (f"({value})" if isinstance(value, Dim) else str(value))
        rest = rest[end + 1 :]
        if len(result) + len(rest) > MAX_TEXT:
            raise ExpressionError(f"the text grows past {MAX_TEXT} characters")
    return result + rest


def _closing(text: str, opening: int) -> int:
    depth = 0
    for position in range(opening, len(text)):
        depth += {"(": 1, ")": -1}.get(text[position], 0)
        if depth == 0:
            return position
    raise ExpressionError(f"'{text[:80]}' lacks a ')'; inside [...] or {{...}}, quote an expression that has a comma")
