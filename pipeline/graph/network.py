"""The graph of ops. Passes return a new network and leave the old one as it is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pipeline.config.domain import Domain
from pipeline.config.schema import PRECISION_DTYPES
from pipeline.dims import names
from pipeline.errors import Where
from pipeline.graph.weights import Weights
from pipeline.ops.base import Kernel, Op, Site
from pipeline.specs import Spec

WEIGHT = "weights/"
"""A weight's tensor is named `weights/NAME:DTYPE`. No other tensor's name starts so."""
SENTINEL = 1e9
"""A constant this large stands for infinity, as in an attention mask."""
_LARGEST = {"float16": 65504.0, "bfloat16": 2.0**127 * (2 - 2.0**-7)}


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
    sources: tuple[str, ...] = ()
    """The nodes of an ONNX file that it was made from."""
    remark: str = ""
    """Why the import gave it another precision than the model's."""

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
class NearMiss:
    """Ops that are almost a pattern, and so stay as they are."""

    pattern: str
    at: str
    reason: str


@dataclass(frozen=True)
class Origin:
    """The ONNX file that a network was imported from."""

    path: Path
    near_misses: Sequence[NearMiss]
    literal: Callable[[], "Network"]
    """Imports it again node for node, with nothing recognised."""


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
    origin: Origin | None = None

    def site(self, node: Node) -> Site:
        dtype = PRECISION_DTYPES[node.precision]
        operands = {slot: self.tensors[name] for slot, name in node.inputs.items()}
        results = [self.tensors[name] for name in node.outputs]
        constants = frozenset(slot for slot, name in node.inputs.items() if name.startswith(WEIGHT))
        tf32 = self.tf32 and dtype == "float32"
        return Site(operands, results, node.precision, dtype, tf32, node.impl, constants, node.thresholds)

    def read_weight(self, tensor: str) -> np.ndarray:
        """As it is stored, with floats as float32. A sentinel stays finite in 16 bits, so that 0 times it is 0."""
        name, _, dtype = tensor.removeprefix(WEIGHT).rpartition(":")
        array = self.weights.read(name)
        if dtype in _LARGEST and array.size and max(array.max(), -array.min()) >= SENTINEL:
            sentinels = np.isfinite(array) & (np.abs(array) >= SENTINEL)
            return np.where(sentinels, array.clip(-_LARGEST[dtype], _LARGEST[dtype]), array)
        return array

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
