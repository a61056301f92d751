"""The ranges that `init` tries for a file's dims, by what each dim stands for."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum

from pipeline.config.schema import Range
from pipeline.ir import Dim, Shape, names

Ranges = dict[str, Range]
MAX_FIXED = 4096


class Kind(Enum):
    """What a dim stands for. The values are for messages."""

    BATCH = "a batch"
    SIDE = "a side of an image"
    LENGTH = "a length"


def _range(low: int, best: int, high: int, step: int = 1) -> Range:
    """Returns the multiples of `step` from `low` to `high`."""
    low, high = low + -low % step, high - high % step
    return Range(min=low, opt=min(max(best - best % step, low), high), max=high, multiple_of=step)


def _fixed(*sizes: int) -> list[Range]:
    return [Range(min=size, opt=size, max=size) for size in sizes]


def is_fixed(span: Range) -> bool:
    return span.min == span.max


# Each list is in the order of preference.
_SIDES = [
    *(_range(224, 512, 800, step) for step in (32, 64, 56, 96, 128)),
    _range(224, 448, 896, 224),
    _range(512, 640, 1024, 32),
    _range(64, 224, 256, 32),
]
_FIXED_SIDES = _fixed(224, 256, 384, 512, 640, 320, 128, 1024, 64, 32)
_LINE_HEIGHTS, _LINE_WIDTH = _fixed(32, 48, 64), _range(32, 320, 1280, 8)
"""A text recogniser takes lines of one height and any width. One that was trained at 32 often runs at 48 too."""
_AUDIO = _range(4000, 16000, 64000)
# Three tokens are the shortest text. On fewer, fp16 is too noisy to verify.
_LENGTHS = [
    *(_range(low, high // 4, high) for low in (3, 8, 16) for high in (512, 256, 128, 77, 64, 32)),
    *(_range(8, 128, 512, step) for step in (8, 16, 32, 64)),
    _range(64, 128, 512),
    _range(256, 1024, 4096),
    _AUDIO,
    *_fixed(128, 64, 16, 8),
]


def sides_of(shape: Shape) -> Shape:
    """Returns the height and the width, if the shape is that of an image or a map, with or without a batch."""
    dynamic = all(isinstance(size, Dim) for size in shape[-2:])
    if len(shape) == 4 and shape[3] in (1, 3, 4) and isinstance(shape[1], Dim):
        return shape[1:3]
    if (len(shape) == 3 and shape[0] == 3 and dynamic) or (len(shape) > 3 and (shape[1] in (1, 3, 4) or dynamic)):
        return shape[-2:]
    return ()


def kinds_of(shapes: Sequence[Shape]) -> dict[str, Kind]:
    """Returns what each dim stands for, in the order in which the dims appear."""
    sides = names(*(size for shape in shapes for size in sides_of(shape)))
    sides -= names(*(shape[1] for shape in shapes if len(shape) == 2))  # as in an attention mask
    leading = names(*(shape[0] for shape in shapes if shape and "batch" not in str(shape[1:]).lower()))

    def kind(name: str) -> Kind:
        if "batch" in name.lower():
            return Kind.BATCH
        if name in sides or re.search("height|width", name.lower()):
            return Kind.SIDE
        return Kind.BATCH if name in leading and not re.search("seq|len|time|frame", name.lower()) else Kind.LENGTH

    return {name: kind(name) for shape in shapes for size in shape for name in sorted(names(size))}


def usual_ranges(kinds: Mapping[str, Kind]) -> list[list[Ranges]]:
    """Returns groups of dims, with the batch first. A group lists the ranges to try for its dims, the widest first."""
    sides = [name for name, kind in kinds.items() if kind is Kind.SIDE]
    best, high = (1, 4) if sides else (8, 32)
    batches = [_range(1, best, high), _range(2, best, high), *_fixed(1, 2, 3, 4, 8, 16, 32, 64)]
    groups = [[{name: span} for span in batches] for name, kind in kinds.items() if kind is Kind.BATCH]
    if sides:
        lines = [dict(zip(sides, (height, _LINE_WIDTH), strict=True)) for height in _LINE_HEIGHTS if len(sides) == 2]
        ranged, fixed = ([dict.fromkeys(sides, span) for span in spans] for spans in (_SIDES, _FIXED_SIDES))
        groups.append([*ranged, *lines, *fixed])
    return groups + [[{name: span} for span in _LENGTHS] for name, kind in kinds.items() if kind is Kind.LENGTH]


def small_side(step: int) -> Range:
    """Returns the range of an image's side for a model that does much work on each pixel, as in super-resolution."""
    return _range(32, 64, max(128, 2 * step), step)


def unusual_ranges() -> Iterator[Range]:
    """Yields what to try for a dim when none of the usual ranges fits. Even sizes come first, as models have those."""
    yield _AUDIO
    for size in itertools.chain(range(2, MAX_FIXED + 1, 2), range(1, MAX_FIXED, 2)):
        yield from _fixed(size)
