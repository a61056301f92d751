"""The shapes at which an engine is verified."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from pipeline.config.schema import Range
from pipeline.ir.domain import Case, Domain

MAX_CORNERS = 8
ODD_CASES = 3


def _mixed_corners(profile: Mapping[str, Range]) -> Iterator[dict[str, int]]:
    """Yields each dim at its max with the others at their min, which exposes a kernel that confuses two dims."""
    for largest in [name for name, span in profile.items() if span.min < span.max][:MAX_CORNERS]:
        yield {name: span.max if name == largest else span.min for name, span in profile.items()}


def _odd_sizes(profile: Mapping[str, Range], random: np.random.Generator) -> dict[str, int]:
    """Draws for each dim an odd multiple of its `multiple_of`, so that no tile size divides it.

    The dims get different sizes where possible. Small sizes are more likely, as they take less time.
    """
    dims: dict[str, int] = {}
    for name, span in profile.items():
        draws = np.exp(random.uniform(math.log(span.min), math.log(span.max + span.multiple_of), 16))
        sizes = [min((int(draw) // span.multiple_of | 1) * span.multiple_of, span.max) for draw in draws]
        taken = {span.min, span.opt, span.max, *dims.values()}
        dims[name] = next((size for size in sizes if size not in taken), sizes[0])
    return dims


def verification_cases(domain: Domain, seed: int) -> list[Case]:
    """Returns each profile's min, opt and max, then its mixed corners, then seeded odd sizes."""
    cases, random = list(domain.cases()), np.random.default_rng(seed)
    for number, profile in enumerate(domain.profiles):
        prefix = f"profile {number} " if len(domain.profiles) > 1 else ""
        extra = [("corner", dims) for dims in _mixed_corners(profile)]
        extra += [("odd", _odd_sizes(profile, random)) for _ in range(ODD_CASES)]
        for label, dims in extra:
            if all(dims != case.dims for case in cases):
                cases.append(Case(prefix + label, dims))
    return cases
