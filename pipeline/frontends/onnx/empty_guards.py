"""Reads an `If` that only returns early for an empty tensor, as torchvision's `batched_nms` does.

Where the length that it tests depends on data, neither branch can be chosen at build time. But if the other branch
would give empty results too, the test is needless.
"""

from collections.abc import Sequence

from pipeline.base.dims import arithmetic
from pipeline.ir import Builder, Domain, Size, Tensor, names, supported


def length_tested_for_zero(builder: Builder, condition: Tensor | None) -> Size | None:
    """Returns `size` if the condition is `size == 0`, and the size depends on data."""
    test = builder.producers.get(condition) if condition else None
    if not (test and test.is_a("Equal") and test.y.number == 0 and len(test.x.sizes) == 1):
        return None
    return test.x.sizes[0] if names(*test.x.sizes) & builder.domain.lengths.keys() else None


def check_needless(domain: Domain, size: Size, early: Sequence[Tensor | None], usual: Sequence[Tensor | None]) -> None:
    """Raises Unsupported unless the early results are empty, and the usual ones have their shapes when `size` is 0."""
    message = "If is control flow that depends on data, which cannot be imported"
    when_zero = 1 - arithmetic("min", size, 1)
    supported(len(early) == len(usual), message)
    for empty, result in zip(early, usual, strict=True):
        if not (empty and result):  # a mistake in a branch is already recorded
            continue
        supported(0 in empty.shape and empty.spec == result.spec.shaped(*empty.shape), message)
        supported(empty.spec.rank == result.spec.rank, message)
        for wanted, found in zip(empty.shape, result.shape, strict=True):
            if wanted == 0 and domain.grows_with_lengths(found):
                for name in [name for name in reversed(domain.lengths) if name not in names(size)]:
                    found = domain.substituted(found, {name: domain.lengths[name]})
            supported(domain.same((found - wanted) * when_zero, 0), message)
