"""What an engine takes and gives, and the checks that a call passes before anything is launched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pipeline.dims import concrete, read, solve
from pipeline.errors import InputError, suggest
from pipeline.specs import Spec


@dataclass(frozen=True)
class Signature:
    inputs: Mapping[str, Spec]
    outputs: Mapping[str, Spec]
    profiles: Sequence[Mapping[str, Mapping[str, int]]]
    """For each dynamic dim, its min, opt, max and multiple_of."""

    def dump(self) -> dict[str, Any]:
        inputs, outputs = ({name: spec.dump() for name, spec in side.items()} for side in (self.inputs, self.outputs))
        return {"inputs": inputs, "outputs": outputs, "profiles": self.profiles}

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> Self:
        inputs, outputs = (
            {name: Spec.load(spec) for name, spec in stored[key].items()} for key in ("inputs", "outputs")
        )
        return cls(inputs, outputs, stored["profiles"])

    def check_names(self, given: Mapping[str, Any]) -> None:
        for name in given.keys() - self.inputs.keys():
            raise InputError(f"there is no input '{name}'; {suggest(name, self.inputs)}")
        for name in self.inputs.keys() - given.keys():
            raise InputError(f"the input '{name}' is missing")

    def check_dtype(self, name: str, dtype: str) -> None:
        if dtype != self.inputs[name].dtype:
            raise InputError(f"the input '{name}' must be {self.inputs[name].dtype}, but is {dtype}")

    def match(self, shapes: Sequence[tuple[int, ...]]) -> tuple[dict[str, int], int]:
        """The dims that the inputs' shapes imply, and the profile that holds them with the nearest opt."""
        pairs = list(zip(self.inputs.items(), shapes, strict=True))
        for (name, spec), shape in pairs:
            if len(shape) != spec.rank or 0 in shape:
                raise InputError(f"the input '{name}' must be {spec}, but is {list(shape)}")
        try:
            dims = read(solve([spec.shape for spec in self.inputs.values()]), shapes)
            wrong = [(name, spec, shape) for (name, spec), shape in pairs if concrete(spec.shape, dims) != shape]
        except ZeroDivisionError:
            dims, wrong = {}, [(name, spec, shape) for (name, spec), shape in pairs]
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
