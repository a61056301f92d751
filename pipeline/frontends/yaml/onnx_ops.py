"""Standard ONNX ops as a config writes them: by their ONNX name, with ONNX's attributes and input names."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, create_model

from pipeline.base.dtypes import DTYPES
from pipeline.config.fields import Integer, Many
from pipeline.ir import Dim, Node, ShapeError, Tensor, literal
from pipeline.ir.op import OPSET, Op
from pipeline.ops.onnx.base import onnx_node, schema_of, takes

_ATTRIBUTES = {"FLOAT": float, "INT": Integer, "STRING": str}
_ATTRIBUTES |= {"FLOATS": Many[float], "INTS": Many[Integer], "STRINGS": Many[str]}


def onnx_names(near: str) -> list[str]:
    """Returns the names of ONNX's ops, if `near` starts with a capital as they do. ONNX is slow to import."""
    if not near[:1].isupper():
        return []
    import onnx

    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    return sorted(name for name in names if onnx.defs.has(name, OPSET))


@functools.cache
def onnx_entry(name: str) -> type["OnnxEntry"] | None:
    """Returns the class that checks the `attrs` of this ONNX op, or None if ONNX has no such op."""
    if name not in onnx_names(name):
        return None
    schema = schema_of(name)
    # An input after the first, such as Slice's `starts`, may be written as an attribute.
    fields: dict[str, Any] = {formal.name: (Any, None) for formal in schema.inputs[1:]}
    for key, attr in schema.attributes.items():
        if attr.type.name in _ATTRIBUTES:
            fields[key] = (_ATTRIBUTES[attr.type.name], ... if attr.required else None)
    aliased: dict[str, Any] = {
        f"key_{key}": (kind, Field(default, alias=key)) for key, (kind, default) in fields.items()
    }
    entry = create_model(name, __base__=OnnxEntry, **aliased)
    entry.op, entry.inputs = name, tuple(formal.name for formal in schema.inputs)
    entry.weights, entry.optional = entry.inputs, entry.inputs[1:]
    return entry


class OnnxEntry(Op):
    """The `attrs` and the slots of an entry in `ops`. It is no op of the graph: `node` makes that."""

    any_dtype: ClassVar[bool] = True

    @property
    def _given(self) -> dict[str, Any]:
        return {key.removeprefix("key_"): value for key, value in vars(self).items() if value is not None}

    def input_slots(self, count: int) -> tuple[str, ...]:
        formals = [formal for formal in schema_of(self.op).inputs if formal.name not in self._given]
        repeats = range(1, count - len(formals) + 1) if formals and formals[-1].option.name == "Variadic" else ()
        return (*(formal.name for formal in formals), *(f"{formals[-1].name}{index}" for index in repeats))

    def _constant(self, position: int, operands: Mapping[str, Tensor]) -> Tensor:
        """Returns an input that is written as an attribute. It takes the type of an operand that must be alike."""
        formals, slot = schema_of(self.op).inputs, self.inputs[position]
        twins = [operands[f.name] for f in formals if f.name in operands and f.type_str == formals[position].type_str]
        dtypes = (dtype for dtype in ("int64", "float32", *DTYPES) if takes(self.op, position, dtype))
        dtype = twins[0].spec.dtype if twins else next(dtypes)
        try:
            items = np.array(self._given[slot], object)
            sizes = dtype in ("int32", "int64") and all(isinstance(item, int | Dim) for item in items.flat)
            return literal(items if sizes else np.array(self._given[slot], dtype), dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise ShapeError(f"{slot} must be numbers: {error}", "attrs", slot) from None

    def node(self, entry: Node) -> Node:
        """Returns the graph's node for an entry whose operands go by ONNX's input names."""
        given = self._given
        operands = [
            self._constant(position, entry.inputs) if slot in given else entry.inputs.get(slot)
            for position, slot in enumerate(self.inputs)
        ]
        operands += [tensor for slot, tensor in entry.inputs.items() if slot not in self.inputs]
        attrs = {key: list(v) if isinstance(v, tuple) else v for key, v in given.items() if key not in self.inputs}
        return onnx_node(entry, self.op, operands, **attrs)
