"""Draws seeded values for an input that has no data, to suit what the network does with it."""

import math

import numpy as np

from pipeline.base.specs import Spec
from pipeline.passes.integers import Role

LARGEST_QUANTITY = 1 << 17
"""Integers are drawn up to twice the largest fp16 value, which exposes an op that rounds them to 16 bits."""


def _padding(name: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Draws a mask that keeps the start of each sequence, or the top left corner of each image.

    Only its name tells whether 1 keeps or hides. Where the name does not, each row has both values, so that either
    reading leaves something to attend to.
    """
    ones_hide = "pad" in name.lower()
    known = ones_hide or any(word in name.lower() for word in ("attention_mask", "input_mask", "pixel_mask"))
    kept = np.ones(shape, bool)
    for axis in range(max(len(shape) - 2, min(len(shape) - 1, 1)), len(shape)):
        length = shape[axis]
        longest = length if known else max(length - 1, 1)
        ends = random.integers(1, longest, (*shape[: min(axis, 1)], *[1] * (len(shape) - min(axis, 1))), endpoint=True)
        ends.flat[0] = longest
        kept &= np.arange(length).reshape(-1, *[1] * (len(shape) - 1 - axis)) < ends
    return ~kept if ones_hide else kept


def seeded_values(
    name: str,
    spec: Spec,
    shape: tuple[int, ...],
    role: Role,
    span: tuple[float, float] | None,
    random: np.random.Generator,
) -> np.ndarray:
    """Draws one input. `span` is the `range` that the config gives it, if any."""
    if role.kind == "mask" and span in (None, (0, 1)):
        return _padding(name, shape, random)
    if role.kind == "index":
        span = span or (0, min(role.rows - 1, math.inf if spec.floating else np.iinfo(spec.dtype).max))
    elif spec.floating:
        if span:
            return span[0] + (span[1] - span[0]) * random.random(shape, np.float32)
        return random.standard_normal(shape, np.float32)
    elif role.kind == "quantity" and not span:
        if spec.dtype in ("int32", "int64"):  # every order of magnitude is as likely
            return np.floor(LARGEST_QUANTITY ** random.random(shape)) - 1
        span = np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
    low, high = span or (0, 1)
    return random.integers(math.ceil(low), math.floor(high), shape, endpoint=True)
