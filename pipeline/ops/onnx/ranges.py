"""The ONNX op that counts."""

from collections.abc import Sequence

import numpy as np

from pipeline.base.dtypes import DTYPES
from pipeline.ir import (
    Builder,
    Depends,
    Dim,
    Domain,
    Node,
    SampleIndex,
    Shape,
    ShapeError,
    Size,
    Tensor,
    literal,
    names,
)
from pipeline.ir.formulas import Position, Tracer
from pipeline.ops.onnx.base import OnnxOp, Steps, listed
from pipeline.ops.onnx.float_sizes import tabulated


def _fitted_length(node: Node, domain: Domain) -> Size:
    """Finds the length of a Range whose operands follow from the dims. ONNX Runtime counts in float64 too."""
    length = None
    if table := tabulated(list(node.inputs.values()), domain):
        start, limit, step = (rows[0].astype(np.float64) for rows in table.values)
        length = table.formula(np.ceil((limit - start) / step).clip(0)) if step.all() else None
    if length is None:
        raise ShapeError("no formula was found for the length of the Range; fix the dims, or narrow them")
    return length


class Range(OnnxOp):
    kinds = "Range"
    shape_slot = "x1"
    counts = True

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        """Writes a Range in floats, or with a dynamic step, as `start + step * i` over a Range of integers."""
        start, _, step = operands = list(node.inputs.values())
        plain = not start.spec.floating and step.constant and all(tensor.known for tensor in operands)
        if plain or max(tensor.depends for tensor in operands) != Depends.DIMS:
            return builder.add(node, count)
        add = Steps(builder, node)
        length = literal(np.array(_fitted_length(node, builder.domain), object))
        values = add("Cast", add("Range", literal(0), length, literal(1)), to=DTYPES[start.spec.dtype].onnx)
        values = values if step.number == 1 else add("Mul", values, step)
        return [values if start.number == 0 else add("Add", values, start)]

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape] | None:
        (start,), (limit,), (step,) = (listed(node, position) or [0] for position in range(3))
        if not (names(*node.x.sizes, *node.y.sizes) and isinstance(step, int) and step):
            return None
        span = limit - start if step > 0 else start - limit
        return [(domain.most((span + abs(step) - 1) // abs(step), 0),)]

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        start, _, step = (f.read(tensor) for tensor in node.inputs.values())
        return f"{start} + {f.signed(at[0])} * {step}"

    def sample_index(self, node: Node, given: Sequence[SampleIndex | None], batch: Dim) -> SampleIndex | None:
        first, step, (length,) = given[0], given[2], node.result.shape
        if not (first and step and first.exact and step.exact):
            return None
        numbers_samples = bool(names(batch) & names(length))
        each = length // batch if numbers_samples else length
        if each != 1 and step.low != 1:
            return None
        return SampleIndex(each * step.low if numbers_samples else 0, first.low, first.low + each - 1)
