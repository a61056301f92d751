"""Writes a node of another domain as standard ONNX nodes, so that the passes see nothing new."""

import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from pipeline.base.dtypes import DTYPES
from pipeline.ir import Builder, Node, Size, Tensor, Unsupported, literal, supported
from pipeline.ir.op import OPSET
from pipeline.ops.onnx.base import sizes

Operands: TypeAlias = Sequence[Tensor | None]
Expander: TypeAlias = Callable[..., Tensor | Operands | None]
"""Takes an `Expansion`, the node's inputs by position and its attributes by keyword, and returns its results.

An input or attribute without a default is required, and an attribute has the type of its default.
"""


class Expansion:
    """Adds the nodes that stand for one node of the file: `g.Add(a, b)` adds an Add, and a float is a constant."""

    def __init__(
        self,
        source: ir.Node,
        builder: Builder,
        read: Callable[[ir.Node, list[Tensor | None]], Operands],
        shared: dict[Hashable, Tensor],
    ) -> None:
        self.source, self.builder, self._read = source, builder, read
        self.shared = shared
        """What the expansions of a file's nodes have in common, such as the mask of every attention layer."""
        self._counter = itertools.count()

    def node(self, kind: str, /, *inputs: Tensor | float | None, opset: int = OPSET, **attrs: Any) -> Tensor:
        operands = [literal(value, "float32") if isinstance(value, float) else value for value in inputs]
        while operands[-1] is None:
            operands.pop()
        values = [ir.Value(name=f"x{index}") if operand else None for index, operand in enumerate(operands)]
        name = f"{self.source.name}/{kind}_{next(self._counter)}"
        node = ir.node(kind, values, attrs, outputs=[ir.Value(name="y")], version=opset, name=name)
        node.meta["source"] = self.source.name, self.source.op_type
        if (result := self._read(node, operands)[0]) is None:
            raise Unsupported(f"{self.source.op_type} cannot be written as ONNX's {kind}")
        return result

    def __getattr__(self, kind: str) -> Callable[..., Tensor]:
        if not kind[0].isupper():
            raise AttributeError(kind)
        return lambda *inputs, **attrs: self.node(kind, *inputs, **attrs)

    def reshape(self, x: Tensor, *shape: Size) -> Tensor:
        return self.Reshape(x, sizes(shape))

    def floats(self, x: Tensor) -> Tensor:
        return self.Cast(x, to=DTYPES["float32"].onnx)

    def arange(self, count: Size) -> Tensor:
        return self.Range(literal(0), literal(np.array(count, object)), literal(1))

    def sum(self, first: Tensor, *others: Tensor | None) -> Tensor:
        """Returns the sum of the tensors that are not None."""
        for other in filter(None, others):
            first = self.Add(first, other)
        return first

    def made_by(self, tensor: Tensor | None, *kinds: str) -> Node | None:
        """Returns the node that makes a tensor, if it is one of these ONNX ops."""
        node = tensor and self.builder.producers.get(tensor)
        return node if node and node.is_a(*kinds) else None

    def expand(self, expander: Expander, operands: Operands, attrs: Mapping[str, Any]) -> Operands | None:
        """Checks the node against the expander's signature, and returns the results, or None if it declines."""
        kind, signature = self.source.op_type, inspect.signature(expander)
        operands = operands[: max((index + 1 for index, tensor in enumerate(operands) if tensor), default=0)]
        try:
            arguments = signature.bind(self, *operands, **attrs).arguments
        except TypeError as error:
            raise Unsupported(f"this {kind} has inputs or attributes that cannot be imported: {error}") from None
        for name, value in arguments.items():
            default = signature.parameters[name].default
            supported(value is not None or default is None, f"{kind} needs the input '{name}'")
            wanted = list if isinstance(default, tuple) else type(default)
            typed = default is None or default is inspect.Parameter.empty or isinstance(value, wanted)
            supported(typed, f"the attribute '{name}' of {kind} must be of the type {wanted.__name__}")
        found = expander(self, *operands, **attrs)
        results = [found] if isinstance(found, Tensor) else found
        for index, (value, result) in enumerate(zip(self.source.outputs, results or (), strict=False)):
            used = value.uses() or value.is_graph_output()
            supported(result or not used, f"output {index + 1} of {kind} cannot be imported")
        return results
