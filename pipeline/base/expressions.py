"""The expression language of configs and bundles: a small, bounded subset of Python that never reaches `eval`."""

import ast
import functools
import operator
import reprlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from pipeline.base.dims import MAX_TEXT, Dim, Size, SizeError, arithmetic, volume
from pipeline.base.errors import suggest

MAX_DEPTH = 100
MAX_NUMBER = 2**63


class ExpressionError(SizeError):
    pass


def _divide(left: Any, right: Any) -> Any:
    if isinstance(left, float) or isinstance(right, float):
        return left / right
    return left // right if isinstance(left, Dim) or isinstance(right, Dim) or left % right == 0 else left / right


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, Dim) or abs(exponent) > 64:
        raise ExpressionError("an exponent must be a number from -64 to 64")
    if isinstance(base, Dim) and not (isinstance(exponent, int) and exponent >= 0):
        raise ExpressionError(f"the dynamic size {base} takes only a whole exponent that is not negative")
    return volume([base] * exponent) if isinstance(base, Dim) else base**exponent


_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
_COMPARE: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Any] = {
    "min": lambda *values: functools.reduce(functools.partial(arithmetic, "min"), _numbers(*values)),
    "max": lambda *values: functools.reduce(functools.partial(arithmetic, "max"), _numbers(*values)),
    "ceil_div": lambda a, b: (sum(_numbers(a, b)) - 1) // b,
    "len": len,
}


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> ast.expr:
    if len(text) > MAX_TEXT:
        raise ExpressionError(f"it is longer than {MAX_TEXT} characters")
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text.strip(), mode="eval").body


def compute(text: str, scope: Mapping[str, Any]) -> Any:
    """Returns the value of the expression `text`. Names come from `scope`, whose values may be dims."""
    try:
        return _value(_parse(text), scope, 0)
    except (SyntaxError, RecursionError, MemoryError):
        reason = "it is not a valid expression"
    except KeyError as error:
        reason = f"the mapping has no key {error}"
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        reason = str(error)
    raise ExpressionError(f"cannot compute '{text[:80]}': {reason}")


def _number(value: Any) -> Any:
    if not isinstance(value, (int, float, Dim)):
        raise ExpressionError(f"{reprlib.repr(value)} is not a number")
    if isinstance(value, int) and abs(value) >= MAX_NUMBER:
        raise ExpressionError("a number does not fit in 64 bits")
    return value


def _numbers(*values: Any) -> list[Any]:
    kinds = {type(_number(value)) for value in values}
    if Dim in kinds and float in kinds:
        raise ExpressionError("a dynamic size goes only with whole numbers; write n // 2, not n * 0.5")
    return list(values)


def _static(value: Any) -> Any:
    if isinstance(value, Dim):
        raise ExpressionError(f"a condition cannot depend on the dynamic size {value}")
    return value


def single(value: Any) -> Any:
    """Returns `value`, or raises ExpressionError if it is a list or a mapping."""
    if isinstance(value, (list, tuple, dict)):
        raise ExpressionError(f"expected a number or text, found {reprlib.repr(value)[:80]}")
    return value


def _value(node: ast.expr, scope: Mapping[str, Any], depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ExpressionError(f"it nests more than {MAX_DEPTH} deep")

    def of(child: ast.expr) -> Any:
        return _value(child, scope, depth + 1)

    match node:
        case ast.Constant(value=str() as text):
            return text
        case ast.Constant(value=value):
            return _number(value)
        case ast.Name(id=name):
            try:
                return scope[name]
            except KeyError:
                raise ExpressionError(f"unknown name '{name}'; {suggest(name, scope)}") from None
        case ast.BinOp(left, op, right) if type(op) in _BINARY:
            return _number(_BINARY[type(op)](*_numbers(of(left), of(right))))
        case ast.UnaryOp(ast.USub(), operand):
            return -_number(of(operand))
        case ast.UnaryOp(ast.Not(), operand):
            return not _static(of(operand))
        case ast.Compare(left, [op], [right]) if type(op) in _COMPARE:
            return _COMPARE[type(op)](single(_static(of(left))), single(_static(of(right))))
        case ast.BoolOp(op, values):
            return (all if isinstance(op, ast.And) else any)(_static(of(value)) for value in values)
        case ast.IfExp(test, body, orelse):
            return of(body if _static(of(test)) else orelse)
        case ast.Subscript(value, index):
            return of(value)[of(index)]
        case ast.Call(ast.Name(id=name), arguments, []) if name in _FUNCTIONS:
            return _number(_FUNCTIONS[name](*map(of, arguments)))
    raise ExpressionError(f"only arithmetic, comparisons, indexing and {', '.join(_FUNCTIONS)} are allowed")


class _EveryNameIsADim(dict[str, Dim]):
    def __missing__(self, name: str) -> Dim:
        return Dim.named(name)


def dump_size(size: Size) -> int | str:
    """Returns a size as JSON stores it: an int, or the text of its expression."""
    return size if isinstance(size, int) else str(size)


@functools.lru_cache(maxsize=4096)
def load_size(stored: int | str) -> Size:
    """Returns the size that `dump_size` stored."""
    return stored if isinstance(stored, int) else compute(stored, _EveryNameIsADim())
