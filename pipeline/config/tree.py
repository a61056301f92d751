"""Reads YAML into dicts and lists that remember where each entry was written.

Scalars follow YAML 1.2, so `1e-5` is a number and `on` and `no` are text.
"""

import contextlib
import gc
import re
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from pipeline.base.errors import ConfigError, Problem, Problems, Where, shortened

MAX_DEPTH = 40
MAX_WRITTEN = 250_000
MAX_VALUES = 1_000_000


class Map(dict[Any, Any]):
    """A dict whose `places` says where each entry was written."""

    __slots__ = ("places",)

    def __init__(self) -> None:
        self.places: dict[Any, Where] = {}

    def put(self, key: Any, value: Any, where: Where) -> None:
        self[key], self.places[key] = value, where

    def only(self, keys: Iterable[Any]) -> "Map":
        """Returns a new map of the entries that have these keys, with their places."""
        part = Map()
        for key in keys:
            part.put(key, self[key], self.places[key])
        return part


class Seq(list[Any]):
    """A list whose `places` says where each item was written."""

    __slots__ = ("places",)

    def __init__(self) -> None:
        self.places: dict[Any, Where] = {}

    def put(self, index: int, value: Any, where: Where) -> None:
        self[index : index + 1], self.places[index] = [value], where


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the garbage collector. Trees hold no cycles, and it would double the time to build a large one."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def value_count(scalar: Any) -> int:
    """Returns how many values a scalar counts as against MAX_VALUES. Long text counts as several."""
    return 1 + len(scalar) // 32 if isinstance(scalar, str) else 1


def locate(tree: Any, path: Iterable[Any], where: Where) -> Where:
    """Returns the place of `path` in `tree`, or of its deepest part that exists. `where` is the place of `tree`."""
    for key in path:
        if isinstance(tree, Map | Seq) and key in tree.places:
            tree, where = tree[key], tree.places[key]
    return where


# By what the line holds, or else by what the parser says.
_HINTS = {
    "\u00a0": "; this line or the one above holds a no-break space, as pasted text can: retype its spaces",
    "```": "; remove the Markdown fences",
    "cannot start any token": "; indent with spaces, not tabs, and quote text that starts with a symbol",
    "expected ','": "; inside [...] or {...}, quote text that holds a bracket or a comma",
}
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_VALUE_EVENTS = (yaml.ScalarEvent, yaml.CollectionStartEvent)
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


def plain_scalar(text: str) -> Any:
    """Returns the value of an unquoted YAML scalar: None, a bool, a number, or else the text itself."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


class _Reader:
    def __init__(self, events: Iterator[yaml.Event], file: str, numbered: bool) -> None:
        self.events, self.file, self.numbered = events, file, numbered
        self.anchors: dict[str, tuple[Any, int, int]] = {}
        self.written = self.count = self.deepest = 0
        self.problems = Problems()

    def place(self, event: yaml.Event, key: str) -> Where:
        line = event.start_mark.line + 1 if self.numbered and event.start_mark else 0
        return Where(self.file, line, shortened(key))

    def grow(self, values: int, depth: int, where: Where) -> None:
        self.written += 1
        self.count += values
        self.deepest = max(self.deepest, depth)
        if self.written > MAX_WRITTEN:
            raise ConfigError(Problem(where, f"more than {MAX_WRITTEN:,} values; write what repeats as a block"))
        if depth > MAX_DEPTH:
            raise ConfigError(Problem(where, f"nested more than {MAX_DEPTH} deep"))
        if self.count > MAX_VALUES:
            raise ConfigError(Problem(where, f"more than {MAX_VALUES:,} values once aliases are expanded"))

    def value(self, event: yaml.Event, where: Where, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise ConfigError(
                    Problem(where, f"*{event.anchor} has no finished anchor; quote text that starts with *")
                )
            value, size, height = self.anchors[event.anchor]
            self.grow(size, depth + height, where)
            return value
        assert isinstance(event, _VALUE_EVENTS)
        if event.tag:
            raise ConfigError(Problem(where, f"YAML tags such as {event.tag} are not supported; quote text instead"))
        before, outer_deepest, self.deepest = self.count, self.deepest, 0
        if isinstance(event, yaml.ScalarEvent):
            self.grow(value_count(event.value), depth, where)
            value = event.value if event.style else plain_scalar(event.value)
        else:
            self.grow(1, depth, where)
            value = (self.sequence if isinstance(event, yaml.SequenceStartEvent) else self.mapping)(where, depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = (value, self.count - before, self.deepest - depth)
        self.deepest = max(self.deepest, outer_deepest)
        return value

    def sequence(self, where: Where, depth: int) -> Seq:
        items = Seq()
        while not isinstance(event := next(self.events), yaml.SequenceEndEvent):
            place = self.place(event, f"{where.key}[{len(items)}]")
            items.put(len(items), self.value(event, place, depth), place)
        return items

    def mapping(self, where: Where, depth: int) -> Map:
        entries = Map()
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise ConfigError(Problem(self.place(event, where.key), "a key must be plain text"))
            key, place = event.value, self.place(event, f"{where.key}.{event.value}" if where.key else event.value)
            self.count += value_count(key) - 1
            if key in entries:
                self.problems.append(Problem(place, f"duplicate key; it is also on line {entries.places[key].line}"))
            entries.put(key, self.value(next(self.events), place, depth), place)
        merged = entries.pop("<<", [])
        for source in merged if isinstance(merged, list) else [merged]:
            if not isinstance(source, Map):
                raise ConfigError(Problem(entries.places["<<"], "<< takes a mapping or a list of mappings"))
            for key in source:
                if key not in entries:
                    entries.put(key, source[key], source.places[key])
        return entries


@gc_paused()
def read_yaml(text: bytes | str, where: Where) -> Any:
    """Parses the single YAML document in `text`. Places have line numbers unless `where` is on line 0."""
    reader = _Reader(yaml.parse(text, Loader=yaml.CSafeLoader), where.file, where.line > 0)
    documents = []
    try:
        for event in reader.events:
            if isinstance(event, yaml.NodeEvent):
                documents.append(reader.value(event, where, 0))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark and where.line else 0
        lines = (text.decode(errors="replace") if isinstance(text, bytes) else text).split("\n", line + 1)
        signs = "".join(lines[max(line - 2, 0) : line or 1]) + str(error.problem)
        hint = next((hint for symptom, hint in _HINTS.items() if symptom in signs), "")
        message = f"not valid YAML: {error.problem} {error.context or ''}".strip() + hint
        raise ConfigError(Problem(Where(where.file, line, where.key), message)) from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise ConfigError(Problem(where, f"not UTF-8 text: {str(error).splitlines()[0]}")) from None
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        reader.problems.append(Problem(where, "holds several YAML documents; remove the '---' between them"))
    if reader.problems:
        raise ConfigError(*reader.problems)
    return documents[0] if documents else None
