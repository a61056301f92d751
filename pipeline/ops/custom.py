"""Ops that a config declares under `custom_ops`. Nothing here compiles or runs the user's code."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pipeline.config.custom import Declaration
from pipeline.config.domain import Domain, require
from pipeline.config.schema import FLOAT_PRECISIONS
from pipeline.dims import Dim, Size
from pipeline.dtypes import DTYPES, FLOATS, widened
from pipeline.expressions import ExpressionError, compute
from pipeline.ops.base import (
    Kernel,
    Op,
    Results,
    Site,
    Specs,
    Typed,
    Values,
    expect_shape,
)
from pipeline.specs import FORMATS, Spec

if TYPE_CHECKING:
    from onnx_ir import Value

    from pipeline.ops.emitter import Emitter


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
    any_dtype = True
    beats_native = True

    @property
    def values(self) -> dict[str, Any]:
        """The attributes, by their declared names."""
        return {str(field.alias): getattr(self, name) for name, field in type(self).model_fields.items()}

    def _fitting(self, t: Specs) -> list[Combination]:
        return [
            combination
            for combination in self.declared.combinations
            if all(widened(combination[slot][0]) == widened(spec.dtype) for slot, spec in t.items())
        ]

    def _scope(self, t: Specs, fit: Domain | None = None) -> dict[str, Any]:
        """What expressions can use. With `fit`, it also checks the inputs against their declared shapes."""
        scope: dict[str, Any] = {**self.values, **{slot: spec.shape for slot, spec in t.items()}}
        for index, (slot, declared) in enumerate(self.declared.spec.inputs.items()):
            if slot in t and declared.shape is not None:
                message = f"{slot} must be [{', '.join(map(str, declared.shape))}], but is {t[slot]}"
                require(len(declared.shape) == t[slot].rank, message, "inputs", index)
                for text, size in zip(declared.shape, t[slot].shape, strict=True):
                    if isinstance(text, str) and text.isidentifier():
                        scope.setdefault(text, size)
                if fit:
                    expect_shape(t, fit, slot, [_size(text, scope) for text in declared.shape], "inputs", index)
        return scope

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        spec, scope, fitting = self.declared.spec, self._scope(t, fit), self._fitting(t)
        taken = " or ".join(dict.fromkeys("+".join(c[slot][0] for slot in t) for c in self.declared.combinations))
        found = "+".join("floating" if operand.floating else operand.dtype for operand in t.values())
        require(fitting, f"{self.op} takes {taken}, but its inputs are {found}", "inputs")
        results = {}
        for name, output in spec.outputs.items():
            like = output.alias or (output.shape if isinstance(output.shape, str) else None)
            shape = t[like].shape if like else tuple(_size(text, scope) for text in output.shape)
            for size in shape:
                fit.positive(size, f"the output {name} would be {list(shape)}", "attrs")
            results[name] = Spec(widened(fitting[0][name][0]), shape)
        for name, tensor in {**t, **results}.items():
            for _, layout in (combination[name] for combination in fitting):
                require(
                    tensor.rank >= -FORMATS[layout][0],
                    f"{name} is {tensor}, which has too few axes for {layout}",
                    "inputs",
                )
        if spec.workspace is not None:
            size = _size(spec.workspace, scope)
            fit.positive(size + 1, f"the workspace would be {size} bytes", "attrs")
        return list(results.values())

    def _in_precision(self, t: Specs, precision: str) -> list[Combination]:
        """A combination's precision is that of its first floating tensor."""
        fitting = self._fitting(t)
        results = {name: widened(fitting[0][name][0]) for name in self.declared.spec.outputs}
        return [
            combination
            for combination in fitting
            if _precision(combination, precision) == precision
            and all(widened(combination[name][0]) == dtype for name, dtype in results.items())
        ]

    def precision_for(self, t: Specs, asked: str, pinned: bool) -> str:
        asked = super().precision_for(t, asked, pinned)
        if self._in_precision(t, asked):
            return asked
        offered = list(dict.fromkeys(_precision(combination, asked) for combination in self._fitting(t)))
        require(not pinned, f"{self.op} has no {asked} combination; it has {', '.join(offered)}", "precision")
        return offered[0]

    def types(self, site: Site, formats: Collection[str]) -> tuple[Specs, Sequence[Spec]]:
        if site.impl == "native" and self.has_native:
            return super().types(site, formats)

        def unsupplied(combination: Combination) -> int:
            return sum(
                layout not in (["LINEAR"] if name in site.constants else formats)
                for name, (_, layout) in combination.items()
            )

        chosen = min(self._in_precision(site.operands, site.precision), key=unsupplied)
        tensors = {**site.operands, **dict(zip(self.declared.spec.outputs, site.results, strict=True))}
        typed = {name: replace(spec, dtype=chosen[name][0], format=chosen[name][1]) for name, spec in tensors.items()}
        return {slot: typed[slot] for slot in site.operands}, [typed[name] for name in self.declared.spec.outputs]

    def define(self, g: Emitter, v: Values) -> Results:
        assert self.declared.spec.reference and self.declared.spec.reference.onnx
        known, attrs = dict(v), self.values

        def operand(item: Any) -> Value | None:
            if isinstance(item, str) and item not in attrs:
                return known.get(item)
            value = attrs[item] if isinstance(item, str) else item
            if isinstance(value, Dim):
                return g.reshape(g.size(value))
            return g.constant(value, {"f": g.site.dtype, "b": "bool"}.get(np.asarray(value).dtype.kind, "int64"))

        for step in self.declared.spec.reference.onnx:
            settings = {
                key: attrs.get(value, value) if isinstance(value, str) else value for key, value in step.attrs.items()
            }
            known |= zip(
                step.outputs, g.node(step.op, list(map(operand, step.inputs)), settings, len(step.outputs)), strict=True
            )
        return [
            g.cast(known[name], spec.dtype)
            for name, spec in zip(self.declared.spec.outputs, g.site.results, strict=True)
        ]

    def kernel(self, site: Site) -> Kernel:
        spec = self.declared.spec
        tensors = {**site.operands, **dict(zip(spec.outputs, site.results, strict=True))}
        usual = self._in_precision(site.operands, site.precision)[0]
        types = {
            f"{name}_type": DTYPES[tensors[name].dtype if name in tensors else dtype].cpp
            for name, (dtype, _) in usual.items()
        }
        kinds = {
            name: attr.type[:-1] + "[]" if attr.type.endswith("s") else attr.type for name, attr in spec.attrs.items()
        }
        return Kernel(
            self.declared.source,
            {"T": site.cpp, **types},
            {name: Typed(kinds[name], value) for name, value in self.values.items()},
            list(spec.inputs),
            aliases={
                i: self.inputs.index(output.alias) for i, output in enumerate(spec.outputs.values()) if output.alias
            },
            members={
                name: f"{side}[{i}]" for side in ("inputs", "outputs") for i, name in enumerate(getattr(spec, side))
            },
            workspace=None if spec.workspace is None else _size(spec.workspace, self._scope(site.operands)),
        )


def _precision(combination: Combination, otherwise: str) -> str:
    return next((FLOAT_PRECISIONS[dtype] for dtype, _ in combination.values() if dtype in FLOATS), otherwise)


def _size(text: Any, scope: Mapping[str, Any]) -> Size:
    size = compute(text, scope) if isinstance(text, str) else text
    size = int(size) if isinstance(size, float) and size.is_integer() else size
    if not isinstance(size, int | Dim):
        raise ExpressionError(f"'{text}' in the op's declaration is {size!r}, which is not a whole number")
    return size
