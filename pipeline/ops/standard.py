"""Any standard ONNX op, by its ONNX name. It runs native."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field, create_model

from pipeline.config.domain import Domain, Misfit, require
from pipeline.config.fields import Integer, Many
from pipeline.config.schema import PRECISION_DTYPES
from pipeline.dtypes import DTYPES
from pipeline.ops.base import Op, Results, Specs, Values
from pipeline.specs import Spec

if TYPE_CHECKING:
    from pipeline.ops.emitter import Emitter

_ATTRIBUTES = {
    "FLOAT": float,
    "INT": Integer,
    "STRING": str,
    "FLOATS": Many[float],
    "INTS": Many[Integer],
    "STRINGS": Many[str],
}
_TYPE_NAMES = {dtype: f"tensor({'float' if dtype == 'float32' else dtype})" for dtype in DTYPES}


def onnx_names(near: str) -> list[str]:
    """ONNX's names start with a capital, and it is slow to import, so other words get none."""
    if not near[:1].isupper():
        return []
    import onnx

    return [schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain]


@functools.cache
def onnx_op(name: str) -> type[StandardOp] | None:
    if name not in onnx_names(name):
        return None
    import onnx

    from pipeline.ops.emitter import OPSET

    try:
        schema: Any = onnx.defs.get_schema(name, OPSET)
    except onnx.defs.SchemaError:
        return None
    # An input after the first, such as Slice's `starts`, may be written as an attribute.
    fields: dict[str, Any] = {
        f"input_{formal.name}": (Any, Field(None, alias=formal.name)) for formal in schema.inputs[1:]
    }
    for key, attr in schema.attributes.items():
        if attr.type.name in _ATTRIBUTES:
            fields[f"attr_{key}"] = (_ATTRIBUTES[attr.type.name], Field(... if attr.required else None, alias=key))
    kind = create_model(name, __base__=StandardOp, **fields)
    kind.op, kind.definition = name, schema
    kind.inputs = tuple(formal.name for formal in schema.inputs)
    kind.weights = kind.optional = kind.inputs[1:]
    return kind


def takes(schema: Any, position: int, dtype: str) -> bool:
    """Whether an ONNX op's input can have this type."""
    return _TYPE_NAMES[dtype] in schema.inputs[min(position, len(schema.inputs) - 1)].types


class StandardOp(Op):
    definition: ClassVar[Any]
    any_dtype = True

    def _given(self, prefix: str) -> dict[str, Any]:
        return {
            key.removeprefix(prefix): value
            for key, value in vars(self).items()
            if key.startswith(prefix) and value is not None
        }

    def input_slots(self, count: int) -> tuple[str, ...]:
        formals = [formal for formal in self.definition.inputs if formal.name not in self._given("input_")]
        repeats = range(1, count - len(formals) + 1) if formals and formals[-1].option.name == "Variadic" else ()
        return (*(formal.name for formal in formals), *(f"{formals[-1].name}{index}" for index in repeats))

    def _order(self, t: Specs) -> list[str]:
        """The node's inputs, with "" for one that is left out."""
        order = [slot if slot in t or slot in self._given("input_") else "" for slot in self.inputs]
        order += [slot for slot in t if slot not in order]
        while order and not order[-1]:
            order.pop()
        return order

    def _constant_dtype(self, slot: str, t: Specs) -> str:
        formals = {formal.name: formal for formal in self.definition.inputs}
        twins = [
            spec.dtype
            for other, spec in t.items()
            if other in formals and formals[other].type_str == formals[slot].type_str
        ]
        return (*twins, *(d for d in ("int64", "float32", *DTYPES) if _TYPE_NAMES[d] in formals[slot].types))[0]

    def results(self, t: Specs, fit: Domain, named: int) -> Sequence[Spec]:
        from pipeline.ops.inference import Operand, infer

        operands = {slot: Operand(spec) for slot, spec in t.items()}
        for slot, given in self._given("input_").items():
            try:
                values = np.array(given, self._constant_dtype(slot, t))
            except (TypeError, OverflowError) as error:
                raise Misfit(f"{slot} must be numbers: {error}", "attrs", slot) from None
            operands[slot] = Operand(Spec(values.dtype.name, values.shape), values)
        results = infer(self.definition, self._given("attr_"), [operands.get(s) for s in self._order(t)], named, fit)
        for spec in results:
            require(spec.dtype in DTYPES, f"{self.op} gives a type that is not one of {', '.join(DTYPES)}", "op")
            for size in spec.shape:
                fit.positive(size, f"{self.op}'s result is empty: {spec}", "op")
        return results

    def precision_for(self, t: Specs, asked: str, pinned: bool) -> str:
        asked = super().precision_for(t, asked, pinned)
        floating = [position for position, slot in enumerate(self._order(t)) if slot in t and t[slot].floating]
        if all(takes(self.definition, position, PRECISION_DTYPES[asked]) for position in floating):
            return asked
        require(not pinned, f"ONNX has no {self.op} in {asked}", "precision")
        return "fp32"

    def define(self, g: Emitter, v: Values) -> Results:
        t = g.site.operands
        values = {
            slot: g.constant(value, self._constant_dtype(slot, t)) for slot, value in self._given("input_").items()
        } | dict(v)
        results = g.node(
            self.op, [values.get(slot) for slot in self._order(t)], self._given("attr_"), len(g.site.results)
        )
        return [
            g.cast(value, spec.dtype) if spec.floating else value
            for value, spec in zip(results, g.site.results, strict=True)
        ]
