"""Field types shared by the config and the ops, and pydantic's errors as located problems."""

import re
import reprlib
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from pipeline.base.dims import Dim, Size
from pipeline.base.errors import Problem, Where, suggest
from pipeline.base.expressions import MAX_NUMBER, compute, dump_size
from pipeline.config.tree import locate

T = TypeVar("T")
# Keys that other tools have.
_ELSEWHERE = {"support_int8": "set `precision: int8` on the op instead"}


class Model(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        coerce_numbers_to_str=True,
    )


M = TypeVar("M", bound=BaseModel)


def choice(literal: Any, **synonyms: str) -> BeforeValidator:
    """Returns a validator that accepts the values of a Literal type, or their synonyms, in upper or lower case."""
    options = typing.get_args(literal)

    def check(value: Any) -> str:
        word = str(value).strip().lower()
        if (word := synonyms.get(word, word)) not in options:
            raise ValueError(f"{reprlib.repr(value)} is not one of {', '.join(options)}")
        return word

    check.spellings = (*options, *synonyms)  # type: ignore[attr-defined]  # for the JSON Schema
    return BeforeValidator(check)


def shorthand(*keys: str) -> Any:
    """Returns a model's validator that accepts a bare value in place of a mapping, and gives it to each of `keys`."""

    def expand(cls: type, value: Any) -> Any:
        return value if isinstance(value, dict | cls) else dict.fromkeys(keys, value)

    return model_validator(mode="before")(expand)


def _size(value: Any, info: ValidationInfo) -> Size:
    result = compute(value, info.context or {}) if isinstance(value, str) else value
    if isinstance(result, float) and result.is_integer():
        result = int(result)
    if isinstance(result, bool) or not isinstance(result, int | Dim):
        raise ValueError(f"expected a whole number, found {reprlib.repr(result)}")
    if isinstance(result, int) and abs(result) >= MAX_NUMBER:
        raise ValueError(f"{result} does not fit in 64 bits")
    return result


def _static(value: Any, info: ValidationInfo) -> int:
    if isinstance(size := _size(value, info), Dim):
        raise ValueError(f"must be fixed, but {size} is dynamic")
    return size


def _name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.\-]{0,199}", text):
        raise ValueError(f"{reprlib.repr(text)} is not a name; use up to 200 letters, digits, '_', '.' and '-'")
    return text


def identifier(text: str) -> str:
    """Returns `text`, or raises ValueError if an expression could not use it as a name."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", text):
        raise ValueError(f"{reprlib.repr(text)} cannot be used in expressions; use letters, digits and '_'")
    return text


def _pair(value: Any) -> Any:
    if isinstance(value, list | tuple) and len(value) != 2:
        raise ValueError(f"expected one number or [height, width], found {reprlib.repr(list(value))}")
    return value if isinstance(value, list | tuple) else (value, value)


SizeField = Annotated[Size, PlainValidator(_size, json_schema_input_type=int | str), PlainSerializer(dump_size)]
Integer = Annotated[int, BeforeValidator(_static)]
Positive = Annotated[int, Field(gt=0), BeforeValidator(_static)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_static)]
Name = Annotated[str, AfterValidator(_name)]
Identifier = Annotated[str, AfterValidator(identifier)]
Pair = Annotated[tuple[T, T], BeforeValidator(_pair)]
Many = Annotated[tuple[T, ...], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])]


def parse(
    model: type[M],
    tree: Any,
    where: Where,
    problems: list[Problem],
    scope: Mapping[str, Any] | None = None,
    op: str = "",
) -> M | None:
    """Returns `tree` validated as a `model`. If it is invalid, adds its mistakes to `problems` and returns None."""
    try:
        return model.model_validate(tree, context=scope)
    except ValidationError as failure:
        for error in failure.errors():
            place = locate(tree, error["loc"], where)
            if error["type"] == "extra_forbidden":
                key = str(error["loc"][-1])
                message = f"unknown key '{key}'; {_ELSEWHERE.get(key) or suggest(key, _keys(model, error['loc']))}"
            elif error["type"] == "missing":
                message = f"'{error['loc'][-1]}' is missing"
            elif error["type"] == "value_error":
                message = str(error["ctx"]["error"])
            elif error["type"] in ("model_type", "dict_type"):
                message = f"expected a mapping, found {reprlib.repr(error['input'])}"
            else:
                expected = error["msg"].replace("Input should", "should").replace("tuple", "list")
                message = f"{expected}; found {reprlib.repr(error['input'])}"
            problems.append(Problem(place, message, op))
    return None


def _keys(model: type[BaseModel], path: tuple[int | str, ...]) -> Iterable[str]:
    """Returns the keys that are allowed in the mapping that holds the last key of `path`."""
    for key in path[:-1]:
        if field := model.model_fields.get(str(key)):
            model = _inner_model(field.annotation) or model
    return [field.alias or name for name, field in model.model_fields.items()]


def _inner_model(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_inner_model, typing.get_args(annotation))), None)
