"""The graph that the importer works on: an ONNX file's nodes, with a shape for every tensor."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from pipeline.config.domain import Domain, Misfit
from pipeline.dims import Shape
from pipeline.graph.network import NearMiss
from pipeline.ops.base import Op
from pipeline.specs import Spec

_serials = itertools.count()


class Depends(IntEnum):
    """What a tensor's values depend on."""

    NOTHING = 0
    DIMS = 1
    DATA = 2


@dataclass(eq=False, repr=False)
class Tensor:
    spec: Spec
    depends: Depends
    step: "Step | None" = None
    values: np.ndarray | None = None
    """Of a small tensor that does not depend on data. An array of objects holds dynamic sizes."""
    load: Callable[[], np.ndarray] | None = None
    """Reads a large constant. One with neither `values` nor `load` is computed by its step."""
    users: dict["Step", None] = field(default_factory=dict)
    public: bool = False
    """Whether it is an output of the model."""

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
        return (
            float(self.values.item()) if self.constant and self.values is not None and self.values.size == 1 else None
        )

    @property
    def user(self) -> "Step | None":
        """The step that reads it, if nothing else does."""
        return next(iter(self.users)) if len(self.users) == 1 and not self.public else None

    def made_by(self, *kinds: str) -> "Step | None":
        return self.step if self.step and not self.known and self.step.kind in kinds else None

    def read_by(self, *kinds: str) -> "Step | None":
        """Its only user, if that is one of these kinds."""
        return user if (user := self.user) and user.kind in kinds else None


def derived(shape: Shape, load: Callable[[], np.ndarray]) -> Tensor:
    """A floating constant that is computed when it is needed."""
    return Tensor(Spec("float32", shape), Depends.NOTHING, load=load)


@dataclass(eq=False, repr=False)
class Step:
    """A node in the emitter's opset. Every node that only changes a shape is a `Reshape` with one input."""

    name: str
    kind: str
    """An ONNX op type or, with `op`, that op's name."""
    operands: Sequence[Tensor | None]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    outputs: Sequence[Tensor] = ()
    sources: Sequence[tuple[str, str]] = ()
    """The name and type of each node of the file that it stands for, the main one first."""
    op: Op | None = None
    slots: Sequence[str] = ()
    """With `op`, the slot of each operand."""
    view: Shape | None = None
    """With `op`, the shape in which it reads its first operand. Its result is then reshaped to the output's."""
    order: tuple[int, ...] = field(default_factory=lambda: (next(_serials),))

    @property
    def inputs(self) -> list[Tensor]:
        """The operands that are not left out."""
        return [tensor for tensor in self.operands if tensor]

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    @property
    def result(self) -> Tensor:
        return self.outputs[0]

    def operand(self, position: int) -> Tensor | None:
        return self.operands[position] if position < len(self.operands) else None

    def other(self, tensor: Tensor) -> Tensor:
        """Of a step with two inputs."""
        return self.inputs[self.inputs[0] is tensor]


def upstream(tensors: Iterable[Tensor], stop: Callable[[Tensor], bool]) -> list[Step]:
    """The steps that make these tensors, in an order that can run."""
    found: set[Step] = set()
    pending = list(tensors)
    while pending:
        tensor = pending.pop()
        if tensor.step and tensor.step not in found and not stop(tensor):
            found.add(tensor.step)
            pending += tensor.step.inputs
    return sorted(found, key=lambda step: step.order)


class Graph:
    def __init__(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], domain: Domain) -> None:
        self.inputs, self.outputs, self.domain = inputs, outputs, domain
        self.near_misses: list[NearMiss] = []
        for tensor in outputs.values():
            tensor.public = True
        for step in self.steps():
            self._link(step)

    def steps(self) -> list[Step]:
        """Those that run."""
        return upstream(self.outputs.values(), lambda tensor: tensor.known)

    def each(self, *kinds: str) -> Iterator[Step]:
        """The steps of these kinds that work on data, except those that are replaced meanwhile."""
        steps = [step for step in self.steps() if step.kind in kinds and step.result.depends == Depends.DATA]
        return (step for step in steps if step in step.x.users)

    def same(self, left: Shape, right: Shape) -> bool:
        return len(left) == len(right) and all(map(self.domain.same, left, right))

    def _link(self, step: Step) -> None:
        for tensor in step.inputs:
            tensor.users[step] = None
        for tensor in step.outputs:
            tensor.step = step

    def replace(
        self,
        old: Sequence[Step],
        op: Op,
        operands: Mapping[str, Tensor | None],
        *results: Tensor,
        view: Shape | None = None,
    ) -> Step:
        """Has `op` make `results`. It is named after the first of the old steps."""
        for step in old:
            for tensor in step.inputs:
                tensor.users.pop(step, None)
        given = {slot: tensor for slot, tensor in operands.items() if tensor}
        sources = list(dict.fromkeys(source for step in old for source in step.sources))
        order = max(step.order for step in old)
        new = Step(old[0].name, op.op, [*given.values()], {}, results, sources, op, [*given], view, order)
        self._link(new)
        return new


class Unsupported(Misfit):
    """A node cannot be imported, whatever the sizes."""


def supported(condition: object, message: str) -> None:
    if not condition:
        raise Unsupported(message)


class Unlike(Exception):
    """Steps are almost a pattern. The message says how they differ."""


def expect(condition: object, reason: str) -> None:
    if not condition:
        raise Unlike(reason)


def expect_private(steps: Sequence[Step], *results: Tensor) -> None:
    """Nothing but these steps may read what they make, apart from `results`."""
    inside = set(steps)
    for step in steps:
        for tensor in step.outputs:
            others = [user.name for user in tensor.users if user not in inside]
            where = f"is also used by {others[0]}" if others else "is an output of the model"
            expect(tensor in results or not (others or tensor.public), f"the result of {step.name} {where}")
