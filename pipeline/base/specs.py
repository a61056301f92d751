"""The type of a tensor."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

from pipeline.dims import Shape, Size, concrete
from pipeline.dtypes import DTYPES, FLOATS
from pipeline.expressions import dump_size, load_size

# In the order of `Format` in plugin_src/common/abi.h: the axis that is padded, and to what multiple.
FORMATS = {
    "LINEAR": (0, 1),
    "CHW2": (-3, 2),
    "CHW4": (-3, 4),
    "CHW32": (-3, 32),
    "HWC8": (-3, 8),
    "HWC16": (-3, 16),
    "DHWC8": (-4, 8),
}


@dataclass(frozen=True)
class Spec:
    dtype: str
    shape: Shape
    format: str = "LINEAR"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def floating(self) -> bool:
        return self.dtype in FLOATS

    def shaped(self, *shape: Size) -> Self:
        return replace(self, shape=shape)

    def typed(self, dtype: str) -> Self:
        return replace(self, dtype=dtype)

    def nbytes(self, dims: Mapping[str, int]) -> int:
        shape = list(concrete(self.shape, dims))
        axis, multiple = FORMATS[self.format]
        if multiple > 1:
            shape[axis] += -shape[axis] % multiple
        return prod(shape) * DTYPES[self.dtype].size

    def dump(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "shape": [dump_size(size) for size in self.shape], "format": self.format}

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["dtype"], tuple(map(load_size, stored["shape"])), stored["format"])

    def __str__(self) -> str:
        return str(list(self.shape))
