"""An engine's inputs and outputs, and the checks that a call passes before anything is launched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.base.dims import Shape, concrete, names, read, solve
from pipeline.base.errors import InputError, suggest
from pipeline.base.specs import Spec


@dataclass(frozen=True)
class Signature:
    inputs: Mapping[str, Spec]
    outputs: Mapping[str, Spec]
    profiles: Sequence[Mapping[str, Mapping[str, int]]]
    """For each dynamic dim, its min, opt, max and multiple_of."""
    trimmed: Mapping[str, Shape] | None = None
    """The true shape of each output that has an axis whose length depends on data. In `outputs`, it is padded.

    A name in these shapes that is not a dim is a count: an int64 output of one element, which callers do not see.
    """

    @property
    def counts(self) -> set[str]:
        return names(*(size for shape in (self.trimmed or {}).values() for size in shape)) - self.profiles[0].keys()

    @property
    def results(self) -> dict[str, Spec]:
        """The outputs as a caller gets them: in their true shapes, and without the counts."""
        trimmed, counts = self.trimmed or {}, self.counts
        return {n: spec.shaped(*trimmed.get(n, spec.shape)) for n, spec in self.outputs.items() if n not in counts}

    def true_shapes(self, dims: Mapping[str, int], counts: Mapping[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each of `results` for one call. It never exceeds the padded one, whatever the counts."""
        values = {**dims, **{name: int(counts[name].item()) for name in self.counts}}
        return {
            name: tuple(
                min(max(length, 0), bound)
                for length, bound in zip(
                    concrete(spec.shape, values), concrete(self.outputs[name].shape, dims), strict=True
                )
            )
            for name, spec in self.results.items()
        }

    def trim(self, dims: Mapping[str, int], outputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns `results` as views of the padded outputs."""
        shapes = self.true_shapes(dims, outputs)
        trimmed = self.trimmed or {}
        return {n: outputs[n][tuple(map(slice, shapes[n]))] if n in trimmed else outputs[n] for n in shapes}

    def check_names(self, given: Mapping[str, Any]) -> None:
        for name in given.keys() - self.inputs.keys():
            raise InputError(f"there is no input '{name}'; {suggest(name, self.inputs)}")
        for name in self.inputs.keys() - given.keys():
            raise InputError(f"the input '{name}' is missing")

    def check_dtype(self, name: str, dtype: str) -> None:
        if dtype != self.inputs[name].dtype:
            raise InputError(f"the input '{name}' must be {self.inputs[name].dtype}, but is {dtype}")

    def match(self, shapes: Sequence[tuple[int, ...]]) -> tuple[dict[str, int], int]:
        """Returns the dims that the inputs' shapes imply, and the profile that holds them with the nearest opt."""
        given = list(zip(self.inputs, self.inputs.values(), shapes, strict=True))
        for name, spec, shape in given:
            if len(shape) != spec.rank or 0 in shape:
                raise InputError(f"the input '{name}' must be {spec}, but is {list(shape)}")
        try:
            dims = read(solve([spec.shape for spec in self.inputs.values()]), shapes)
            wrong = [(name, spec, shape) for name, spec, shape in given if concrete(spec.shape, dims) != shape]
        except ZeroDivisionError:
            dims, wrong = {}, given
        values = ", ".join(f"{dim} = {value}" for dim, value in dims.items())
        for name, spec, shape in wrong:
            raise InputError(f"the input '{name}' must be {spec}, but is {list(shape)}" + (values and f" ({values})"))
        holding = [
            (sum(abs(dims[dim] / span["opt"] - 1) for dim, span in profile.items()), number)
            for number, profile in enumerate(self.profiles)
            if all(
                s["min"] <= dims[dim] <= s["max"] and dims[dim] % s["multiple_of"] == 0 for dim, s in profile.items()
            )
        ]
        if not holding:
            ranges = "; or ".join(", ".join(_describe(*item) for item in profile.items()) for profile in self.profiles)
            raise InputError(f"the inputs have {values}, but the engine was built for {ranges}")
        return dims, min(holding)[1]


def _describe(dim: str, span: Mapping[str, int]) -> str:
    step = f" in steps of {span['multiple_of']}" if span["multiple_of"] > 1 else ""
    return f"{dim} from {span['min']} to {span['max']}{step}"
