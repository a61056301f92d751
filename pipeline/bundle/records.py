"""Converts frozen dataclasses to JSON and back. Their annotations say what a stored value must be.

A field whose default is None is left out while it is None. Keys that no field has are ignored. The annotations are
used as they stand, so a record's module must not postpone them.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

from pipeline.base.dims import Dim, Size
from pipeline.base.expressions import dump_size, load_size

Record = TypeVar("Record")


class Malformed(ValueError):
    """A stored value does not have its field's type. The arguments are the names of the fields that lead to it."""

    def __str__(self) -> str:
        return f"'{'.'.join(self.args)}' is missing or not valid" if self.args else "it is not a JSON object"


def dump(value: Any) -> Any:
    """Returns a record, or any value inside one, as JSON holds it."""
    if isinstance(value, Dim):
        return dump_size(value)
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: dump(item) for field, item in fields if item is not None or field.default is not None}
    if isinstance(value, Mapping):
        return {key: dump(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [dump(item) for item in value]
    return value.hex() if isinstance(value, bytes) else value


def load(kind: type[Record], stored: Any) -> Record:
    """Returns the record that `dump` stored. Raises Malformed."""
    values, stored = {}, _typed(stored, dict)
    for field in dataclasses.fields(cast(Any, kind)):
        try:
            if field.name in stored or field.default is dataclasses.MISSING:
                values[field.name] = _value(field.type, stored[field.name])
        except Malformed as error:
            raise Malformed(field.name, *error.args) from None
        except (KeyError, ValueError, ArithmeticError):
            raise Malformed(field.name) from None
    return kind(**values)


def _expect(stored: Any, valid: bool) -> Any:
    if not valid:
        raise Malformed
    return stored


def _typed(stored: Any, *kinds: type) -> Any:
    return _expect(stored, type(stored) in kinds)


_LEAVES: dict[Any, Callable[[Any], Any]] = {
    Any: lambda stored: stored,
    bool: lambda stored: _typed(stored, bool),
    int: lambda stored: _typed(stored, int),
    str: lambda stored: _typed(stored, str),
    float: lambda stored: _expect(stored, math.isfinite(_typed(stored, float, int))),
    bytes: lambda stored: bytes.fromhex(_typed(stored, str)),
    Size: lambda stored: load_size(_typed(stored, int, str)),
}


def _value(kind: Any, stored: Any) -> Any:
    """Checks a stored value against a type, and converts it."""
    if kind in _LEAVES:
        return _LEAVES[kind](stored)
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is None:
        return load(kind, stored)
    if origin is Literal:
        return _expect(stored, stored in arguments)
    if type(None) in arguments:
        return None if stored is None else _value(arguments[0], stored)
    if origin is Mapping:
        return {key: _value(arguments[1], item) for key, item in _typed(stored, dict).items()}
    if origin is tuple and ... not in arguments:
        return tuple(_value(one, item) for one, item in zip(arguments, _typed(stored, list), strict=True))
    items = [_value(arguments[0], item) for item in _typed(stored, list)]
    return tuple(items) if origin is tuple else items
