"""The type of a tensor."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Self

from pipeline.base.dims import Shape, Size, concrete
from pipeline.base.dtypes import DTYPES, FLOATS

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
    """A tensor's dtype, shape and memory format."""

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
        """Returns the tensor's size in bytes at these dims, including the padding of its format."""
        shape = list(concrete(self.shape, dims))
        axis, multiple = FORMATS[self.format]
        if multiple > 1:
            shape[axis] += -shape[axis] % multiple
        return prod(shape) * DTYPES[self.dtype].size

    def __str__(self) -> str:
        return str(list(self.shape))
