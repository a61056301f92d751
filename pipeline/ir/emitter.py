"""Writes ONNX nodes for the ops' definitions: `g.Add(a, b)` adds an Add."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.dims import Dim, Size, axis_name, evaluate, names, solve
from pipeline.dtypes import DTYPES, numpy_dtype
from pipeline.ops.base import Site
from pipeline.specs import Spec

OPSET = 22
SCOPE = "|"
"""Separates an op's name from the rest of the name of each of its ONNX nodes."""


class Emitter:
    site: Site
    """The op being defined."""
    weight: Callable[[str], np.ndarray]
    """Reads the weight in one of its slots."""

    def __init__(self, graph: ir.Graph, inputs: Mapping[str, Spec]) -> None:
        self.graph = graph
        self.scope = ""
        self._counter = itertools.count()
        self._formulas = solve([spec.shape for spec in inputs.values()])
        self._axes = {
            axis_name(index, axis): (value, axis)
            for index, (value, spec) in enumerate(zip(graph.inputs, inputs.values(), strict=True))
            for axis in range(spec.rank)
        }
        self._sizes: dict[Size, ir.Value] = {}

    def _name(self, kind: str) -> str:
        return f"{self.scope}{SCOPE}{kind}_{next(self._counter)}"

    def node(
        self, op_type: str, inputs: Sequence[ir.Value | None], attrs: Mapping[str, Any], outputs: int, domain: str = ""
    ) -> list[ir.Value]:
        name, inputs = self._name(op_type), list(inputs)
        while inputs and inputs[-1] is None:  # TensorRT's parser takes a trailing empty name for a tensor
            inputs.pop()
        results = [ir.Value(name=f"{name}_{index}") for index in range(outputs)]
        self.graph.append(ir.node(op_type, inputs, attrs, domain=domain, outputs=results, name=name))
        return results

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attrs: self.node(op_type, inputs, attrs, 1)[0]

    def constant(self, values: Any, dtype: str | np.dtype = "int64") -> ir.Value:
        name = self._name("constant")
        value = ir.Value(
            name=name,
            const_value=ir.tensor(
                np.asarray(values, numpy_dtype(dtype) if isinstance(dtype, str) else dtype), name=name
            ),
        )
        self.graph.register_initializer(value)
        return value

    def scalar(self, number: float) -> ir.Value:
        """A number in the op's floating type."""
        return self.constant(number, self.site.dtype)

    def cast(self, value: ir.Value, dtype: str) -> ir.Value:
        return self.Cast(value, to=DTYPES[dtype].onnx)

    def size(self, size: Size) -> ir.Value:
        """A size as an int64 tensor of one element."""
        if size not in self._sizes:
            dims = {name: self._dim(name) for name in sorted(names(size))}
            self._sizes[size] = self.constant([size]) if isinstance(size, int) else evaluate(size, dims, self._apply)
        return self._sizes[size]

    def _dim(self, name: str) -> ir.Value:
        if (dim := Dim.named(name)) not in self._sizes:
            formula = self._formulas[name]
            axes = {key: self._axes[key] for key in sorted(names(formula))}
            lengths = {key: self.Shape(value, start=axis, end=axis + 1) for key, (value, axis) in axes.items()}
            self._sizes[dim] = evaluate(formula, lengths, self._apply)
        return self._sizes[dim]

    def _apply(self, operation: str, left: Any, right: Any) -> ir.Value:
        left, right = (self.size(side) if isinstance(side, int) else side for side in (left, right))
        if operation == "//":  # ONNX's Div rounds towards zero
            left = self.Sub(left, self.Mod(left, right))
        return getattr(self, {"+": "Add", "*": "Mul", "//": "Div", "min": "Min", "max": "Max"}[operation])(left, right)

    def sizes(self, sizes: Iterable[Size]) -> ir.Value:
        sizes = list(sizes)
        return self.Concat(*map(self.size, sizes), axis=0) if names(*sizes) else self.constant(sizes)

    def reshape(self, value: ir.Value, *shape: Size) -> ir.Value:
        return self.Reshape(value, self.sizes(shape))

    def arange(self, count: Size) -> ir.Value:
        if isinstance(count, int):
            return self.constant(np.arange(count))
        return self.Range(self.constant(0), self.reshape(self.size(count)), self.constant(1))

    def sum(self, *values: ir.Value | None) -> ir.Value:
        """The sum of those that are present."""
        return functools.reduce(self.Add, [value for value in values if value is not None])
