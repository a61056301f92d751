"""Any standard ONNX op, by its ONNX name. It runs native.

ONNX infers shapes only for fixed sizes, so dynamic ones are probed at many sizes and fitted with a formula.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field, create_model

from pipeline.config.domain import Domain, Misfit, require
from pipeline.config.fields import Integer, Many
from pipeline.config.schema import PRECISION_DTYPES
from pipeline.dims import Size, concrete, evaluate, names, volume
from pipeline.dtypes import DTYPES, widened
from pipeline.ops.base import Op, Results, Specs, Values
from pipeline.specs import Spec

if TYPE_CHECKING:
    from pipeline.ops.emitter import Emitter

PROBES = 96
_ATTRIBUTES = {
    "FLOAT": float,
    "INT": Integer,
    "STRING": str,
    "FLOATS": Many[float],
    "INTS": Many[Integer],
    "STRINGS": Many[str],
}
_TYPE_NAMES = {dtype: f"tensor({'float' if dtype == 'float32' else dtype})" for dtype in DTYPES}
_DTYPE_OF = {traits.onnx: dtype for dtype, traits in DTYPES.items()}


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

    def _allowed(self, position: int) -> set[str]:
        return self.definition.inputs[min(position, len(self.inputs) - 1)].types

    def _constant_dtype(self, slot: str, t: Specs) -> str:
        formals = {formal.name: formal for formal in self.definition.inputs}
        twins = [
            spec.dtype
            for other, spec in t.items()
            if other in formals and formals[other].type_str == formals[slot].type_str
        ]
        return (*twins, *(d for d in ("int64", "float32", *DTYPES) if _TYPE_NAMES[d] in formals[slot].types))[0]

    def _probe(self, t: Specs, dims: dict[str, int], count: int) -> list[tuple[int, list[int]]]:
        import onnx

        helper, outputs = onnx.helper, [f"result {index}" for index in range(count)]
        try:
            data = {
                slot: onnx.numpy_helper.from_array(np.array(value, self._constant_dtype(slot, t)))
                for slot, value in self._given("input_").items()
            }
            types = {
                slot: helper.make_tensor_type_proto(tensor.data_type, tensor.dims) for slot, tensor in data.items()
            }
            types |= {
                slot: helper.make_tensor_type_proto(DTYPES[s.dtype].onnx, concrete(s.shape, dims))
                for slot, s in t.items()
            }
            node = helper.make_node(self.op, self._order(t), outputs, **self._given("attr_"))
            found = onnx.shape_inference.infer_node_outputs(self.definition, node, types, data)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, TypeError, OverflowError) as error:
            shapes = ", ".join(str(list(concrete(spec.shape, dims))) for spec in t.values())
            raise Misfit(f"ONNX refuses {self.op} on {shapes}: {str(error).strip()}", "inputs") from None
        tensors = [found[name].tensor_type for name in outputs if name in found]
        sized = len(tensors) == count and all(
            t.HasField("shape") and all(d.dim_value > 0 for d in t.shape.dim) for t in tensors
        )
        message = f"{self.op}'s result is empty, or its shape depends on data; give inputs such as axes under attrs"
        require(sized, message, "op")
        return [(tensor.elem_type, [axis.dim_value for axis in tensor.shape.dim]) for tensor in tensors]

    def results(self, t: Specs, fit: Domain, named: int) -> Sequence[Spec]:
        grid = fit.grid(dims) if (dims := names(*(size for spec in t.values() for size in spec.shape))) else {}
        total = max(map(len, grid.values()), default=1)
        rows = np.unique(
            [*range(min(total, PROBES // 3)), total - 1, *np.random.default_rng(0).integers(total, size=PROBES)]
        )
        points = {name: column[rows] for name, column in grid.items()}
        probes = [
            self._probe(t, {name: int(column[i]) for name, column in points.items()}, named) for i in range(len(rows))
        ]
        results = []
        for index, (code, shape) in enumerate(probes[0]):
            require(code in _DTYPE_OF, f"{self.op} gives a type that is not one of {', '.join(DTYPES)}", "op")
            require(
                all(len(probe[index][1]) == len(shape) for probe in probes),
                f"the rank of {self.op}'s result varies",
                "op",
            )
            lengths = np.array([probe[index][1] for probe in probes]).T
            results.append(Spec(widened(_DTYPE_OF[code]), tuple(self._fit(axis, t, points) for axis in lengths)))
        return results

    def _fit(self, lengths: np.ndarray, t: Specs, points: dict[str, np.ndarray]) -> Size:
        """A formula `(a * size + b) // c` that gives these lengths at the points."""
        if (lengths == lengths[0]).all():
            return int(lengths[0])
        candidates = [(size, evaluate(size, points)) for size in dict.fromkeys(_candidates(t)) if names(size)]
        for divisor, (size, values) in itertools.product(range(1, 65), candidates):
            slope = np.ptp(lengths) / max(np.ptp(values), 1)
            for scale in dict.fromkeys([round(slope * divisor), 1]):
                slack = lengths * divisor - scale * values
                if np.ptp(slack) < divisor:
                    return (scale * size + int(slack.max())) // divisor
        raise Misfit(f"cannot tell how {self.op}'s result depends on the dynamic dims; fix them", "op")

    def precision_for(self, t: Specs, asked: str, pinned: bool) -> str:
        asked = super().precision_for(t, asked, pinned)
        floating = [position for position, slot in enumerate(self._order(t)) if slot in t and t[slot].floating]
        if all(_TYPE_NAMES[PRECISION_DTYPES[asked]] in self._allowed(position) for position in floating):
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


def _candidates(t: Specs) -> Iterator[Size]:
    shapes = [spec.shape for spec in t.values()]
    for length in range(1, 9):
        yield from (volume(shape[start : start + length]) for shape in shapes for start in range(len(shape)))
    yield from map(sum, zip(*shapes, strict=False))
