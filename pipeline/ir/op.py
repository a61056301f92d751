"""What an op declares: its attributes, shape rule, ONNX definition, kernel, and how it is read from ONNX."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

import numpy as np

from pipeline.base.dims import Size
from pipeline.base.dtypes import DTYPES
from pipeline.base.specs import Spec
from pipeline.base.targets import Target
from pipeline.config.fields import Model
from pipeline.config.schema import EIGHT_BIT
from pipeline.ir.domain import Domain, require
from pipeline.ir.kernel import Kernel
from pipeline.ir.traits import Traits

if TYPE_CHECKING:
    import onnx_ir

    from pipeline.ir import emitter
    from pipeline.ir.formulas import Position, Rows, Tracer
    from pipeline.ir.network import Node
    from pipeline.ir.rewriter import Rule
    from pipeline.ir.tensor import Tensor

OPSET = 22
"""The ONNX opset in which ops are defined."""

# Names in quotes spare `validate` the import of ONNX.
Emitter: TypeAlias = "emitter.Emitter"
Value: TypeAlias = "onnx_ir.Value"
Specs: TypeAlias = Mapping[str, Spec]
Values: TypeAlias = Mapping[str, Value]
Results: TypeAlias = Sequence[Value]
Reading: TypeAlias = "tuple[Op, Mapping[str, Tensor | None]] | None"
"""An op with its operands by slot, or None if the op does not do just what an ONNX node does."""
Integers = TypeVar("Integers")


@dataclass(frozen=True)
class OpContext:
    """The context describes one use of an op, after its types have been settled."""

    operands: Specs
    """The operands' types by slot. Optional ones that were left out are absent."""
    results: Sequence[Spec]
    precision: str
    dtype: str
    """The dtype of the op's floating tensors."""
    tf32: bool = False
    impl: str = "native"
    constants: frozenset[str] = frozenset()
    """The slots that hold weights."""
    thresholds: Mapping[str, float] = field(default_factory=dict)
    """By slot, the calibrated magnitude that maps to the largest 8-bit value."""

    @property
    def quantized(self) -> bool:
        return self.precision in EIGHT_BIT

    @property
    def cpp(self) -> str:
        return DTYPES[self.dtype].cpp


class Op(Traits, Model):
    """The fields of a subclass are the op's attributes, and its docstring is its manual."""

    op: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]] = ("x",)
    weights: ClassVar[tuple[str, ...]] = ()
    """The slots for constants. One that is also among `inputs` can be filled either way."""
    optional: ClassVar[tuple[str, ...]] = ()
    any_dtype: ClassVar[bool] = False
    """Whether the op takes integer tensors as well as floating ones."""
    internal: ClassVar[bool] = False
    """Whether only the pipeline places it, so that a config cannot name it."""
    custom: ClassVar[bool] = False
    """Whether a config declared it."""
    added_attrs: ClassVar[tuple[str, ...]] = ()
    """The attributes that it gained after its first release. Stored calibration files hold a digest of its `repr`, so
    these are left out of that while they have their defaults."""

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        for name, value in super().__repr_args__():
            if not (name and name in self.added_attrs and value == type(self).model_fields[name].default):
                yield name, value

    def input_slots(self, count: int) -> tuple[str, ...]:
        """Returns the slots of its inputs, when `count` are given."""
        return self.inputs

    def slots(self, filled: Collection[str]) -> list[str]:
        """Returns every slot in order, given those that are filled."""
        return list(dict.fromkeys([*self.input_slots(len({*filled} - {*self.weights})), *self.weights]))

    # The shape rule.

    def infer(self, specs: Specs, domain: Domain) -> Sequence[Spec]:
        """Returns the results' types. Raises ShapeError unless the operands fit at every size."""
        raise NotImplementedError

    def results(self, node: Node, domain: Domain, count: int) -> Sequence[Spec]:
        """Does what `infer` does, for an op that also needs its operands' values, or the number of its results."""
        return self.infer(node.specs, domain)

    # The definition, in plain ONNX.

    has_native: ClassVar[bool] = True
    has_reference: ClassVar[bool] = True
    foldable: ClassVar[bool] = False
    """Whether it has `compute`, so that it is evaluated at build time when its operands do not depend on data."""

    def define(self, g: Emitter, operands: Values) -> Results:
        """Writes the op in plain ONNX. That is its reference, its calibration graph and its native form."""
        raise NotImplementedError

    def inlines(self, slot: str, tensor: Tensor) -> bool:
        """Tells whether an operand's values are written into the ONNX node, and not stored as a weight."""
        return False

    def compute(self, arrays: Sequence[np.ndarray | None], count: int) -> Sequence[np.ndarray]:
        """Returns the results for these operands, in the order of the slots. Raises ShapeError."""
        raise NotImplementedError

    def fold(self, node: Node, domain: Domain) -> Sequence[np.ndarray] | None:
        """Returns the values of small results that do not depend on data, or None if they have no formula."""
        return None

    # How it is read from ONNX.

    onnx: ClassVar[tuple[str, ...]] = ()
    """The ONNX ops that `from_onnx` is offered, one node at a time."""
    rules: ClassVar[tuple[Rule, ...]] = ()
    """The rules that recognise it in several ONNX nodes. They run before `from_onnx`."""
    late_rules: ClassVar[tuple[Rule, ...]] = ()
    """These rules run after every op's `rules`, so they can match the built-in ops that those have recognised."""

    @classmethod
    def from_onnx(cls, node: Node) -> Reading:
        """Reads one ONNX node. By default, that gives the op with no attributes, on the operands in their order."""
        return cls(), dict(zip(cls.inputs, node.operands, strict=False))

    # Precisions, layouts and the kernel.

    eight_bit: ClassVar[tuple[str, ...]] = ()
    """The 8-bit precisions that the op implements. If the config asks for another, the op runs in fp16."""
    needs_float32: ClassVar[str] = ""
    """A reason here keeps the op in float32, unless the config sets a precision for this op. Reports show it."""
    converts_input: ClassVar[bool] = False
    """Whether the kernel reads `x` in any floating type, so that no cast is needed before it."""
    beats_native: ClassVar[bool] = False
    """Whether `impl: auto` picks the plugin on TensorRT."""

    def precision_for(self, node: Node, asked: str, pinned: bool) -> str:
        """Returns the precision that it runs in. `pinned` says that the op's own key asked. Raises ShapeError."""
        if asked not in EIGHT_BIT or asked in self.eight_bit:
            return asked
        floating = any(spec.floating for spec in node.specs.values())
        require(not (pinned and floating), f"{self.op} has no {asked} form; use fp16, bf16 or fp32", "precision")
        return "fp16"

    def types(self, context: OpContext, formats: Collection[str]) -> tuple[Specs, Sequence[Spec]]:
        """Returns the dtypes and memory layouts of its operands and results. It keeps to `formats` if it can."""

        def settle(spec: Spec) -> Spec:
            return spec.typed(context.dtype) if spec.floating else spec

        return {slot: settle(spec) for slot, spec in context.operands.items()}, list(map(settle, context.results))

    def calibrated(self, context: OpContext) -> tuple[str, ...]:
        """Returns the slots whose range the native 8-bit form must know."""
        return ()

    def kernel(self, context: OpContext) -> Kernel | None:
        return None

    def channels_last(self, node: Node) -> Reading:
        """Returns an op that does the same on maps whose channels are last, if there is one.

        The layout pass transposes each operand and result that has the rank of the first operand. An op with a formula
        and no `rows` needs no such form.
        """
        return None

    def channels_last_kernel(self, context: OpContext, reads_last: bool, target: Target) -> Kernel | None:
        """Returns a kernel that writes its result in channels last, and reads its first operand so if `reads_last`."""
        return None

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        """Returns C++ for the element of `node.result` at a position. An op with a formula needs no `kernel`."""
        raise NotImplementedError

    def has_formula(self, node: Node) -> bool:
        return type(self).formula is not Op.formula

    def rows(self, node: Node) -> Rows | None:
        """Returns the rows over which its formula calls `Tracer.reduce`, if it does."""
        return None

    def by_slot(self, context: OpContext) -> dict[str, str]:
        """Returns kernel operands that are the op's slots, under their own names."""
        return {slot: slot for slot in self.slots(context.operands)}

    def flops(self, context: OpContext) -> Size:
        """Returns the number of multiplications and additions in its matrix multiplications."""
        return 0


def ranked(spec: Spec, layout: str, slot: str = "the input") -> tuple[Size, ...]:
    """Returns the shape of `spec`, which must have the axes that `layout` lists."""
    require(spec.rank == layout.count(",") + 1, f"{slot} must be {layout}, but is {spec}", "inputs")
    return spec.shape


def expect_shape(specs: Specs, domain: Domain, slot: str, shape: Sequence[Size], *key: str | int) -> None:
    """Raises ShapeError if the slot is filled with a tensor of another shape."""
    if slot in specs:
        message = f"{slot} must be {list(shape)}, but is {specs[slot]}"
        require(specs[slot].rank == len(shape), message, *key)
        for found, wanted in zip(specs[slot].shape, shape, strict=True):
            domain.equal(found, wanted, message, *key)


def expect_weight(specs: Specs, domain: Domain, slot: str, *shape: Size) -> None:
    expect_shape(specs, domain, slot, shape, "weights", slot)


def axis_of(spec: Spec, axis: int, key: str = "axis") -> int:
    require(-spec.rank <= axis < spec.rank, f"axis {axis} is outside the input {spec}", "attrs", key)
    return axis % spec.rank


def to_channels_last(rank: int) -> tuple[int, ...]:
    """Returns the permutation from `[N, C, ...]` to `[N, ..., C]`."""
    return 0, *range(2, rank), 1


def to_channels_first(rank: int) -> tuple[int, ...]:
    """Returns the inverse of `to_channels_last`. So it also gives the place of each axis in channels last."""
    return 0, rank - 1, *range(1, rank - 1)


def broadcast(domain: Domain, left: Sequence[Size], right: Sequence[Size], message: str) -> tuple[Size, ...]:
    """Returns the shape that two broadcast to, by NumPy's rule. Only a fixed 1 stretches."""
    rank = max(len(left), len(right))
    shape = []
    for a, b in zip([*[1] * (rank - len(left)), *left], [*[1] * (rank - len(right)), *right], strict=True):
        if 1 not in (a, b):
            domain.equal(a, b, message, "inputs")
        shape.append(b if a == 1 else a)
    return tuple(shape)


def size_arithmetic(emit: Callable[..., Integers], operation: str, left: Integers, right: Integers) -> Integers:
    """Writes one operation of a size's formula as ONNX nodes. `emit` takes an op's name and its operands."""
    if operation == "//":  # ONNX's Div rounds towards zero
        left = emit("Sub", left, emit("Mod", left, right))
    return emit({"+": "Add", "*": "Mul", "//": "Div", "min": "Min", "max": "Max"}[operation], left, right)
