"""The graph of ops. Passes return a new network and leave the old one as it is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pipeline.config.domain import Domain
from pipeline.config.schema import PRECISION_DTYPES
from pipeline.dims import names
from pipeline.errors import Where
from pipeline.graph.weights import Weights
from pipeline.ops.base import Kernel, Op, Site
from pipeline.specs import Spec

WEIGHT = "weights/"
"""A weight's tensor is named `weights/NAME:DTYPE`. No name in a config can hold a slash."""


@dataclass(frozen=True)
class Node:
    name: str
    op: Op
    inputs: Mapping[str, str]
    """Tensor names by slot, weights included."""
    outputs: tuple[str, ...]
    precision: str
    impl: str
    where: Where
    pinned: frozenset[str] = frozenset()
    """Which of `precision` and `impl` were set for this op, and not for the whole model."""
    kernel: Kernel | None = None
    """Set once the op is known to run as a plugin."""
    parts: tuple["Node", ...] = ()
    """If fused, the ops whose definitions, in order, make up its own."""
    covers: tuple[str, ...] = ()
    """The names of the config's ops whose work it does."""
    serves: str = ""
    """For a conversion, the op that it was placed for."""
    thresholds: Mapping[str, float] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        """What it is in reports: its op or, if it is fused, its kernel."""
        return str(self.kernel.source) if self.parts and self.kernel else self.op.op

    @property
    def slots(self) -> list[str]:
        """Every slot of the op, filled or not."""
        given = [slot for slot in self.inputs if slot not in self.op.weights]
        return list(dict.fromkeys([*self.op.input_slots(len(given)), *self.op.weights]))


@dataclass(frozen=True)
class Network:
    name: str
    domain: Domain
    inputs: Mapping[str, Spec]
    outputs: Mapping[str, Spec]
    nodes: Sequence[Node]
    """In an order that can run."""
    tensors: Mapping[str, Spec]
    weights: Weights
    tf32: bool = False

    def site(self, node: Node) -> Site:
        dtype = PRECISION_DTYPES[node.precision]
        operands = {slot: self.tensors[name] for slot, name in node.inputs.items()}
        results = [self.tensors[name] for name in node.outputs]
        constants = frozenset(slot for slot, name in node.inputs.items() if name.startswith(WEIGHT))
        tf32 = self.tf32 and dtype == "float32"
        return Site(operands, results, node.precision, dtype, tf32, node.impl, constants, node.thresholds)

    def read_weight(self, tensor: str) -> np.ndarray:
        """As it is stored, with floats as float32."""
        return self.weights.read(tensor.removeprefix(WEIGHT).rpartition(":")[0])

    def small_batch(self, size: int) -> dict[str, int]:
        """The opt dims, with those of the first input's leading axis as near to `size` as their range allows."""
        leading = names(*next(iter(self.inputs.values())).shape[:1])
        return {
            name: min(max(size - size % span.multiple_of, span.min), span.max) if name in leading else span.opt
            for name, span in self.domain.profiles[0].items()
        }

    def yielding(self, outputs: Mapping[str, Spec]) -> "Network":
        """The part of the network that these outputs need."""
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs.values())
                nodes.append(node)
        return replace(self, outputs=outputs, nodes=nodes[::-1])
