"""Writes ONNX nodes for the ops' definitions: `g.Add(a, b)` adds an Add."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.base.dims import Dim, Size, axis_name, evaluate, names, solve
from pipeline.base.dtypes import DTYPES, numpy_dtype
from pipeline.base.specs import Spec
from pipeline.ir.op import OpContext, size_arithmetic
from pipeline.ir.tensor import Tensor

SCOPE = "|"
"""Separates an op's name from the rest of the name of each of its ONNX nodes."""


class Emitter:
    context: OpContext
    """The types and the precision of the op that is being defined."""
    weight: Callable[[str], np.ndarray]
    """Returns the weight in a slot of the op that is being defined."""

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
        attrs = {key: ir.tensor(value) if isinstance(value, np.ndarray) else value for key, value in attrs.items()}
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
        array = np.asarray(values, numpy_dtype(dtype) if isinstance(dtype, str) else dtype)
        value = ir.Value(name=name, const_value=ir.tensor(array, name=name))
        self.graph.register_initializer(value)
        return value

    def literal(self, tensor: Tensor) -> ir.Value:
        """Returns a small tensor whose values, numbers or dynamic sizes, are known."""
        assert tensor.values is not None
        if not tensor.sizes:
            return self.constant(tensor.values, tensor.values.dtype)
        sizes = self.sizes(tensor.sizes)
        sizes = sizes if tensor.spec.rank == 1 else self.reshape(sizes, *tensor.shape)
        return sizes if tensor.spec.dtype == "int64" else self.cast(sizes, tensor.spec.dtype)

    def scalar(self, number: float) -> ir.Value:
        """Returns a number in the op's floating type."""
        return self.constant(number, self.context.dtype)

    def cast(self, value: ir.Value, dtype: str) -> ir.Value:
        return self.Cast(value, to=DTYPES[dtype].onnx)

    def size(self, size: Size) -> ir.Value:
        """Returns a size as an int64 tensor of one element."""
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
        return size_arithmetic(lambda kind, *inputs: self.node(kind, inputs, {}, 1)[0], operation, left, right)

    def sizes(self, sizes: Iterable[Size]) -> ir.Value:
        sizes = list(sizes)
        return self.Concat(*map(self.size, sizes), axis=0) if names(*sizes) else self.constant(sizes)

    def reshape(self, value: ir.Value, *shape: Size) -> ir.Value:
        if not shape:  # TensorRT's parser warns about an empty constant
            return self.Squeeze(self.reshape(value, 1))
        return self.Reshape(value, self.sizes(shape))

    def arange(self, count: Size) -> ir.Value:
        if isinstance(count, int):
            return self.constant(np.arange(count))
        return self.Range(self.constant(0), self.reshape(self.size(count)), self.constant(1))

    def loop(
        self, turns: Size, step: Callable[..., Sequence[ir.Value]], state: Mapping[ir.Value, str]
    ) -> list[ir.Value]:
        """Writes a loop of at most `turns` turns, and returns its last state. `state` maps each part to its dtype.

        `step` takes the turn's number and the state. It returns whether to go on, and then the next state.
        """

        def typed(value: ir.Value, dtype: str) -> ir.Value:
            value.dtype = ir.DataType(DTYPES[dtype].onnx)
            return value

        dtypes = ["bool", *state.values()]
        turn, going, *parts = (typed(ir.Value(name=self._name("state")), dtype) for dtype in ("int64", *dtypes))
        turn.shape = going.shape = ir.Shape([])
        outer, known = self.graph, dict(self._sizes)
        self.graph = body = ir.Graph([turn, going, *parts], [], nodes=[], name=self._name("body"))
        body.outputs.extend(map(typed, step(turn, *parts), dtypes))
        self.graph, self._sizes = outer, known
        start = [self.reshape(self.size(turns)), self.constant(True, "bool"), *state]
        return self.node("Loop", start, {"body": body}, len(state))

    def sum(self, *values: ir.Value | None) -> ir.Value:
        """Returns the sum of the values that are not None."""
        return functools.reduce(self.Add, [value for value in values if value is not None])
