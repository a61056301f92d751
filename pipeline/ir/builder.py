"""Adds nodes to a graph for either front end: gives each result its shape, and folds what is known at build time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pipeline.base.dims import concrete, names, volume
from pipeline.base.dtypes import widened
from pipeline.base.specs import Spec
from pipeline.ir.domain import Domain, require
from pipeline.ir.network import Namer, Node
from pipeline.ir.tensor import Depends, Tensor, literal

SMALL = 1024
"""A constant of up to this many elements is kept in memory. A larger one is read or computed when it is needed."""
MAX_FOLDED = 2**31


class Builder:
    def __init__(self, domain: Domain, inputs: Mapping[str, Spec], reserved: Iterable[str]) -> None:
        """Starts a graph. `reserved` holds the names that the front end will give to tensors itself."""
        self.domain = domain
        self.inputs = {name: Tensor(name, spec.typed(widened(spec.dtype))) for name, spec in inputs.items()}
        self.nodes: list[Node] = []
        self.producers: dict[Tensor, Node] = {}
        self.fresh = Namer([*inputs, *reserved])

    def append(self, node: Node, specs: Sequence[Spec], depends: Depends = Depends.DATA) -> Node:
        """Adds a node that has no results yet, and returns it with results of these types."""
        node = replace(node, outputs=tuple(Tensor(self.fresh(node.name), spec, depends) for spec in specs))
        self.nodes.append(node)
        self.producers |= dict.fromkeys(node.outputs, node)
        return node

    def add(self, node: Node, count: int = 1) -> Sequence[Tensor]:
        """Adds a node with `count` results, and returns them, or their values if these are known. Raises ShapeError."""
        specs = node.op.results(node, self.domain, count)
        depends = max((tensor.depends for tensor in node.inputs.values()), default=Depends.NOTHING)
        node = self.append(node, specs, depends if node.op.foldable else Depends.DATA)
        return node.outputs if node.result.depends == Depends.DATA else self._folded(node)

    def _folded(self, node: Node) -> Sequence[Tensor]:
        for tensor in node.outputs:
            tensor.recipe = node
        sizes = [volume(tensor.shape) for tensor in node.outputs]
        if names(*sizes):
            return node.outputs
        largest = max(concrete(sizes, {}))
        require(largest <= MAX_FOLDED, f"{node.op.op} would make a constant of {largest:,} elements")
        if largest > SMALL or (found := node.op.fold(node, self.domain)) is None:
            return node.outputs
        simplified = np.vectorize(self.domain.simplified, [object])
        return [
            literal(simplified(array) if array.dtype == object else array, tensor.spec.dtype)
            for array, tensor in zip(found, node.outputs, strict=True)
        ]
