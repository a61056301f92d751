"""Ops that a config declares under `custom_ops`. Nothing here compiles or runs the user's code."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from pipeline.base.dtypes import DTYPES, FLOATS, widened
from pipeline.base.expressions import ExpressionError, compute
from pipeline.base.specs import FORMATS, Spec
from pipeline.config.custom import Declaration
from pipeline.config.schema import FLOAT_PRECISIONS
from pipeline.ir import Dim, Domain, Kernel, Node, Size, Typed, require
from pipeline.ir.op import Emitter, Op, OpContext, Results, Specs, Value, Values, expect_shape

Combination = dict[str, tuple[str, str]]


@dataclass(frozen=True)
class Declared:
    spec: Declaration
    source: Path
    combinations: Sequence[Combination]
    """The dtype and format of each input and output."""
    numpy: tuple[Path, str] | None


class CustomOp(Op):
    declared: ClassVar[Declared]
    custom = any_dtype = True
    beats_native = True

    @property
    def values(self) -> dict[str, Any]:
        """The attributes, by their declared names."""
        return {str(field.alias): getattr(self, name) for name, field in type(self).model_fields.items()}

    def _fitting(self, specs: Specs) -> list[Combination]:
        return [
            combination
            for combination in self.declared.combinations
            if all(widened(combination[slot][0]) == widened(spec.dtype) for slot, spec in specs.items())
        ]

    def _scope(self, specs: Specs, domain: Domain | None = None) -> dict[str, Any]:
        """Returns what expressions can use. With `domain`, it also checks the inputs against their declared shapes."""
        scope: dict[str, Any] = {**self.values, **{slot: spec.shape for slot, spec in specs.items()}}
        for index, (slot, declared) in enumerate(self.declared.spec.inputs.items()):
            if slot in specs and declared.shape is not None:
                message = f"{slot} must be [{', '.join(map(str, declared.shape))}], but is {specs[slot]}"
                require(len(declared.shape) == specs[slot].rank, message, "inputs", index)
                for text, size in zip(declared.shape, specs[slot].shape, strict=True):
                    if isinstance(text, str) and text.isidentifier():
                        scope.setdefault(text, size)
                if domain:
                    expect_shape(specs, domain, slot, [_size(text, scope) for text in declared.shape], "inputs", index)
        return scope

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        spec, scope, fitting = self.declared.spec, self._scope(specs, domain), self._fitting(specs)
        taken = " or ".join(dict.fromkeys("+".join(c[slot][0] for slot in specs) for c in self.declared.combinations))
        found = "+".join("floating" if operand.floating else operand.dtype for operand in specs.values())
        require(fitting, f"{self.op} takes {taken}, but its inputs are {found}", "inputs")
        results = {}
        for name, output in spec.outputs.items():
            like = output.alias or (output.shape if isinstance(output.shape, str) else None)
            shape = specs[like].shape if like else tuple(_size(text, scope) for text in output.shape)
            for size in shape:
                domain.positive(size, f"the output {name} would be {list(shape)}", "attrs")
            results[name] = Spec(widened(fitting[0][name][0]), shape)
        for name, tensor in {**specs, **results}.items():
            for _, layout in (combination[name] for combination in fitting):
                message = f"{name} is {tensor}, which has too few axes for {layout}"
                require(tensor.rank >= -FORMATS[layout][0], message, "inputs")
        if spec.workspace is not None:
            size = _size(spec.workspace, scope)
            domain.positive(size + 1, f"the workspace would be {size} bytes", "attrs")
        return list(results.values())

    def _in_precision(self, specs: Specs, precision: str) -> list[Combination]:
        """Returns the combinations in this precision. That of a combination is that of its first floating tensor."""
        fitting = self._fitting(specs)
        results = {name: widened(fitting[0][name][0]) for name in self.declared.spec.outputs}
        return [
            combination
            for combination in fitting
            if _precision(combination, precision) == precision
            and all(widened(combination[name][0]) == dtype for name, dtype in results.items())
        ]

    def precision_for(self, node: Node, asked: str, pinned: bool) -> str:
        asked, specs = super().precision_for(node, asked, pinned), node.specs
        if self._in_precision(specs, asked):
            return asked
        offered = list(dict.fromkeys(_precision(combination, asked) for combination in self._fitting(specs)))
        require(not pinned, f"{self.op} has no {asked} combination; it has {', '.join(offered)}", "precision")
        return offered[0]

    def _results(self, context: OpContext) -> dict[str, Spec]:
        return dict(zip(self.declared.spec.outputs, context.results, strict=True))

    def types(self, context: OpContext, formats: Collection[str]) -> tuple[Specs, Sequence[Spec]]:
        if context.impl == "native" and self.has_native:
            return super().types(context, formats)

        def unsupplied(combination: Combination) -> int:
            return sum(
                layout not in (["LINEAR"] if name in context.constants else formats)
                for name, (_, layout) in combination.items()
            )

        chosen = min(self._in_precision(context.operands, context.precision), key=unsupplied)
        tensors = {**context.operands, **self._results(context)}
        typed = {name: replace(spec, dtype=chosen[name][0], format=chosen[name][1]) for name, spec in tensors.items()}
        return {slot: typed[slot] for slot in context.operands}, [typed[name] for name in self.declared.spec.outputs]

    def define(self, g: Emitter, operands: Values) -> Results:
        assert self.declared.spec.reference and self.declared.spec.reference.onnx
        known, attrs = dict(operands), self.values

        def operand(item: Any) -> "Value | None":
            if isinstance(item, str) and item not in attrs:
                return known.get(item)
            value = attrs[item] if isinstance(item, str) else item
            if isinstance(value, Dim):
                return g.reshape(g.size(value))
            return g.constant(value, {"f": g.context.dtype, "b": "bool"}.get(np.asarray(value).dtype.kind, "int64"))

        for step in self.declared.spec.reference.onnx:
            settings = {
                key: attrs.get(value, value) if isinstance(value, str) else value for key, value in step.attrs.items()
            }
            results = g.node(step.op, list(map(operand, step.inputs)), settings, len(step.outputs))
            known |= zip(step.outputs, results, strict=True)
        return [g.cast(known[name], spec.dtype) for name, spec in self._results(g.context).items()]

    def kernel(self, context: OpContext) -> Kernel:
        spec = self.declared.spec
        tensors = {**context.operands, **self._results(context)}
        usual = self._in_precision(context.operands, context.precision)[0]
        types = {
            f"{name}_type": DTYPES[tensors[name].dtype if name in tensors else dtype].cpp
            for name, (dtype, _) in usual.items()
        }
        kinds = {
            name: attr.type[:-1] + "[]" if attr.type.endswith("s") else attr.type for name, attr in spec.attrs.items()
        }
        return Kernel(
            self.declared.source,
            {"T": context.cpp, **types},
            {name: Typed(kinds[name], value) for name, value in self.values.items()},
            self.by_slot(context),
            results=tuple(spec.outputs),
            aliases={name: output.alias for name, output in spec.outputs.items() if output.alias},
            workspace=None if spec.workspace is None else _size(spec.workspace, self._scope(context.operands)),
        )


def _precision(combination: Combination, otherwise: str) -> str:
    return next((FLOAT_PRECISIONS[dtype] for dtype, _ in combination.values() if dtype in FLOATS), otherwise)


def _size(text: Any, scope: Mapping[str, Any]) -> Size:
    size = compute(text, scope) if isinstance(text, str) else text
    size = int(size) if isinstance(size, float) and size.is_integer() else size
    if not isinstance(size, int | Dim):
        raise ExpressionError(f"'{text}' in the op's declaration is {size!r}, which is not a whole number")
    return size
