"""The tensors of a graph, and the values of those that do not depend on the inputs' data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.base.dims import Dim, Shape, Size, concrete
from pipeline.base.specs import Spec

if TYPE_CHECKING:
    from pipeline.ir.network import Node

SENTINEL = 1e9
"""A constant this large stands for infinity, as in an attention mask."""
_LARGEST = {"float16": 65504.0, "bfloat16": 2.0**127 * (2 - 2.0**-7)}


class Depends(IntEnum):
    """What a tensor's values depend on."""

    NOTHING = 0
    DIMS = 1
    DATA = 2


@dataclass(eq=False, repr=False)
class Tensor:
    """An input, a constant or an op's result. The name of an input or a result is unique in its network."""

    name: str
    spec: Spec
    depends: Depends = Depends.DATA
    values: np.ndarray | None = None
    """The content of a small tensor that does not depend on data. An array of objects holds dynamic sizes."""
    load: Callable[[], np.ndarray] | None = None
    """Returns the content of a large constant, which is not kept in memory."""
    recipe: Node | None = None
    """The node that computes it, if it does not depend on data and has neither `values` nor `load`."""
    source: Tensor | None = None
    """The tensor of which it is a copy in another dtype, format or order of axes."""
    axes: tuple[int, ...] | None = None
    """If that order differs, this gives the source's axis for each of its own."""

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def constant(self) -> bool:
        return self.depends == Depends.NOTHING

    @property
    def known(self) -> bool:
        """Whether no op needs to compute it at run time."""
        return self.constant or self.values is not None

    @property
    def number(self) -> float | None:
        """Its value, if it is a constant of one element."""
        single = self.constant and self.values is not None and self.values.size == 1
        return float(self.read().item()) if single else None

    @property
    def sizes(self) -> list[Size]:
        """Its values, if some of them are dynamic sizes."""
        return list(self.values.flat) if self.values is not None and self.values.dtype == object else []

    @property
    def original(self) -> Tensor:
        return self.source or self

    def converted(self, name: str, spec: Spec) -> Tensor:
        return replace(self, name=name, spec=spec, source=self.original)

    def transposed(self, name: str, axes: Sequence[int]) -> Tensor:
        """Returns a copy of a result with its axes in this order."""
        copy = self.converted(name, self.spec.shaped(*(self.shape[axis] for axis in axes)))
        return replace(copy, axes=tuple(self.axes[axis] if self.axes else axis for axis in axes))

    def read(self, dims: Mapping[str, int] | None = None) -> np.ndarray:
        """Returns the content at these dims, with floats as float32. It must not depend on data."""
        dims = dims or {}

        def leaf(tensor: Tensor) -> Any:
            if tensor.sizes:
                return np.array(concrete(tensor.sizes, dims), tensor.spec.dtype).reshape(concrete(tensor.shape, {}))
            return tensor.load() if tensor.load else tensor.values

        return evaluate_recipes(self.original, leaf, lambda node, arrays: node.op.compute(arrays, len(node.outputs)))

    def stored(self) -> np.ndarray:
        """Returns a constant as it goes into an engine. A sentinel stays finite in 16 bits, so 0 times it is 0."""
        array, largest = self.read(), _LARGEST.get(self.spec.dtype)
        if largest and array.size and max(array.max(), -array.min()) >= SENTINEL:
            return np.where(np.isfinite(array) & (np.abs(array) >= SENTINEL), array.clip(-largest, largest), array)
        return array


def literal(values: Any, dtype: str = "int64") -> Tensor:
    """Returns a tensor that holds these numbers or dynamic sizes."""
    array = np.asarray(values)
    if array.dtype == object and any(isinstance(size, Dim) for size in array.flat):
        return Tensor("sizes", Spec(dtype, array.shape), Depends.DIMS, array)
    return Tensor("constant", Spec(dtype, array.shape), Depends.NOTHING, array.astype(dtype, copy=False))


def weight(name: str, spec: Spec, load: Callable[[], np.ndarray]) -> Tensor:
    """Returns a constant that is read or computed only when it is needed."""
    return Tensor(name, spec, Depends.NOTHING, load=load)


def recipes(tensor: Tensor) -> list[Node]:
    """Returns the nodes that compute a tensor which does not depend on data, in an order that can run."""
    ordered: dict[Node, None] = {}
    pending = [(tensor.recipe, False)]
    while pending:
        node, ready = pending.pop()
        if node and ready:
            ordered[node] = None
        elif node and node not in ordered:
            pending += [(node, True), *((operand.recipe, False) for operand in node.inputs.values())]
    return list(ordered)


def evaluate_recipes(
    tensor: Tensor, leaf: Callable[[Tensor], Any], apply: Callable[[Node, list[Any]], Iterable[Any]]
) -> Any:
    """Computes a tensor from its recipes. `apply` runs a node on its operands, with None for one that is left out."""
    nodes, found = recipes(tensor), dict[Tensor, Any]()
    last_use = {operand: node for node in nodes for operand in node.inputs.values()}

    def value(other: Tensor) -> Any:
        return found[other] if other in found else leaf(other)

    for node in nodes:
        found |= zip(node.outputs, apply(node, [operand and value(operand) for operand in node.operands]), strict=True)
        for operand in node.inputs.values():
            if last_use[operand] is node:
                found.pop(operand, None)
    return value(tensor)
