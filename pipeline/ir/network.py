"""The graph of ops. A pass returns a new network and leaves the old one as it is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline.base.dims import Shape, names
from pipeline.base.errors import Where
from pipeline.base.files import digest, file_digest
from pipeline.base.specs import Spec
from pipeline.bundle.signature import Signature
from pipeline.config.schema import PRECISION_DTYPES, Choice
from pipeline.ir.domain import Domain
from pipeline.ir.kernel import Kernel
from pipeline.ir.op import Op, OpContext
from pipeline.ir.tensor import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A node is one use of an op. The front ends fill in the first group of fields, and the passes fill in the rest."""

    name: str
    op: Op
    inputs: Mapping[str, Tensor]
    """The operands by slot, weights included."""
    outputs: tuple[Tensor, ...]
    at: Callable[..., Where]
    """Gives the place in the config of the node, or of a key inside its entry."""
    sources: tuple[str, ...] = ()
    """The names of the config's or the ONNX file's nodes that it was made from."""
    onnx_type: str = ""
    """For a node from an ONNX file, this is the op type of its main source."""
    asked: tuple[Choice | None, Choice | None] = (None, None)
    """The precision and impl that the node's own entry in the config asks for, then those of the blocks around it."""

    precision: str = "fp32"
    impl: str = "auto"
    pinned: frozenset[str] = frozenset()
    """Which of `precision` and `impl` were set for this op, and not for the whole model."""
    remark: str = ""
    """The reason why the node's precision differs from the model's."""

    kernel: Kernel | None = None
    """The kernel, once the op is known to run as a plugin."""
    parts: tuple[Node, ...] = ()
    """For a fused node, these are the nodes whose definitions, run in order, make up its own."""
    covers: tuple[str, ...] = ()
    """The names of the ops, before lowering, whose work this node does."""
    serves: str = ""
    """For a cast or a reformat, this is the name of the op that needs it."""
    thresholds: Mapping[str, float] = field(default_factory=dict)

    @property
    def where(self) -> Where:
        return self.at()

    @property
    def kind(self) -> str:
        """The name that reports give the node's kind: that of its op or, if it is fused, that of its kernel."""
        return str(self.kernel.source) if len(self.parts) > 1 and self.kernel else self.op.op

    def is_a(self, *kinds: str) -> bool:
        """Tells whether it is one of these built-in or ONNX ops. A custom op is none, whatever its name."""
        return self.op.op in kinds and not self.op.custom

    def attr(self, name: str, default: Any = None) -> Any:
        """Returns an attribute of an ONNX node. Those of a built-in op are its fields."""
        return vars(self.op)["attrs"].get(name, default)

    @property
    def slots(self) -> list[str]:
        """Every slot of the op, filled or not."""
        return self.op.slots(self.inputs)

    @property
    def operands(self) -> list[Tensor | None]:
        """The operand in each slot, or None where it is left out."""
        return [self.inputs.get(slot) for slot in self.slots]

    def operand(self, position: int) -> Tensor | None:
        return next(iter(self.operands[position:]), None)

    @property
    def x(self) -> Tensor:
        """The first operand."""
        return next(iter(self.inputs.values()))

    @property
    def y(self) -> Tensor:
        """The second operand."""
        return list(self.inputs.values())[1]

    @property
    def result(self) -> Tensor:
        return self.outputs[0]

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs.values(), *self.outputs]

    @property
    def input_names(self) -> list[str]:
        """The names of its operands that are inputs of the network, or results of other nodes."""
        return [tensor.name for tensor in self.inputs.values() if not tensor.known]

    @property
    def result_names(self) -> list[str]:
        return [tensor.name for tensor in self.outputs]

    @property
    def specs(self) -> dict[str, Spec]:
        return {slot: tensor.spec for slot, tensor in self.inputs.items()}

    @property
    def floating(self) -> bool:
        """Whether it has a floating tensor, and so a precision that matters."""
        return any(tensor.spec.floating for tensor in self.tensors)

    @property
    def shown_precision(self) -> str:
        """Its precision in reports, which for an op on integers is their type."""
        return self.precision if self.floating or self.op.eight_bit else self.x.spec.dtype

    def other(self, tensor: Tensor) -> Tensor:
        """Of two operands, returns the one that is not `tensor`."""
        return self.y if self.x is tensor else self.x


@dataclass(frozen=True)
class NearMatch:
    """A near match records ops that almost fit a rule's pattern, and why the rule left them as they are."""

    pattern: str
    at: str
    reason: str


@dataclass(frozen=True)
class WeightFiles:
    """The files that the constants come from: a checkpoint, or an ONNX model and its external data."""

    paths: tuple[Path, ...] = ()

    @functools.cached_property
    def digest(self) -> str:
        return digest([file_digest(path) for path in self.paths])


@dataclass(frozen=True)
class Network:
    """A network's floating tensors are all float32 until it is lowered, whatever `inputs` and `outputs` declare."""

    name: str
    domain: Domain
    inputs: Mapping[str, Spec]
    outputs: Mapping[str, Spec]
    nodes: Sequence[Node]
    """The ops, in an order that can run."""
    weights: WeightFiles
    tf32: bool = False
    onnx: Path | None = None
    """The ONNX file that it was imported from."""
    literal: Callable[[], Network] | None = None
    """Returns the same network without pattern recognition. It is None for a network that had no ONNX nodes."""
    near_matches: Sequence[NearMatch] = ()
    trimmed: Mapping[str, Shape] = field(default_factory=dict)
    """The true shape of each output that is padded, as `Signature.trimmed` describes."""

    @property
    def signature(self) -> Signature:
        profiles = [{name: span.model_dump() for name, span in profile.items()} for profile in self.domain.profiles]
        return Signature(self.inputs, self.outputs, profiles, self.trimmed or None)

    @functools.cached_property
    def tensors(self) -> dict[str, Spec]:
        """The types of the inputs and of the ops' results, by name."""
        return {**self.inputs, **{tensor.name: tensor.spec for node in self.nodes for tensor in node.outputs}}

    def context(self, node: Node) -> OpContext:
        dtype = PRECISION_DTYPES[node.precision]
        constants = frozenset(slot for slot, tensor in node.inputs.items() if tensor.constant)
        results, tf32 = [tensor.spec for tensor in node.outputs], self.tf32 and dtype == "float32"
        return OpContext(node.specs, results, node.precision, dtype, tf32, node.impl, constants, node.thresholds)

    def has_kernel(self, node: Node) -> bool:
        """Tells whether a node can run as a plugin, with a kernel of its op's own or a generated one."""
        return node.op.has_formula(node) or node.op.kernel(self.context(node)) is not None

    def digest(self) -> str:
        """Returns a digest of what the network computes, which leaves out precisions and implementations."""

        def content(tensor: Tensor) -> Any:
            return tensor.name if tensor.values is None else tensor.values.tolist()

        nodes = [
            (node.name, node.op.op, node.op, {slot: content(tensor) for slot, tensor in node.inputs.items()})
            for node in self.nodes
        ]
        return digest(self.weights.digest, nodes, [node.result_names for node in self.nodes])

    def small_batch(self, size: int) -> dict[str, int]:
        """Returns the opt dims, with those of the first input's leading axis as near to `size` as they can be."""
        leading = names(*next(iter(self.inputs.values())).shape[:1])
        return {
            name: min(max(size - size % span.multiple_of, span.min), span.max) if name in leading else span.opt
            for name, span in self.domain.profiles[0].items()
        }

    def downstream(self, tensors: Iterable[str]) -> set[str]:
        """Returns the names of these tensors, and of all that are computed from them."""
        found = set(tensors)
        for node in self.nodes:
            if found.intersection(node.input_names):
                found.update(node.result_names)
        return found

    def yielding(self, outputs: Mapping[str, Spec]) -> Network:
        """Returns the part of the network that these outputs need."""
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.result_names):
                needed.update(node.input_names)
                nodes.append(node)
        return replace(self, outputs=outputs, nodes=nodes[::-1])


class Namer:
    """Hands out names that are all different."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)

    def __call__(self, wanted: str) -> str:
        name, number = wanted, len(self.taken)
        while name in self.taken:
            name, number = f"{wanted}_{number}", number + 1
        self.taken.add(name)
        return name
