"""Compares an engine's output with the reference's. Every test is written so that NaN fails it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.accuracy.limits import Limits
from pipeline.accuracy.signal import Signal, signal_of
from pipeline.bundle.report import OutputError

SLOT_ALLOWANCE = 4
"""One slot of a batch may have this many times the error allowed to the whole."""
CENTRED_ALLOWANCE = 2
"""The centred error may be this many times the limit, as it is relative to the variation and not the norm."""
LONGEST_TAIL = 2


@dataclass(frozen=True)
class Comparison:
    limits: Limits
    relative_error: float = 0
    cosine: float = 1
    worst_slot: int = 0
    worst_slot_error: float = 0
    centred_error: float = 0
    """The relative error once the reference's offset and its outsized values are taken away."""
    worst_element: tuple[int, ...] = ()
    element_error: float = 0
    element_limit: float = 0
    fault: str = ""
    """A failure that is not a matter of degree, such as a NaN or a wrong integer."""
    ranked: int = 0
    """How many rows were judged on their top-1."""
    same_top1: int = 0
    near_ties: int = 0
    """How many rows have another top-1, but one that the reference scores within the allowed error of its own."""

    def _tests(self) -> Iterator[tuple[str, float, float]]:
        limit = self.limits.relative_error
        yield "the relative error", self.relative_error, limit
        yield f"the relative error of slot {self.worst_slot}", self.worst_slot_error, SLOT_ALLOWANCE * limit
        centred = "without the output's offset and outsized values, the relative error"
        yield centred, self.centred_error, CENTRED_ALLOWANCE * limit
        yield f"the error of element {list(self.worst_element)}", self.element_error, self.element_limit

    @property
    def failure(self) -> str | None:
        """The first limit that is missed, in words."""
        if self.fault:
            return self.fault
        for subject, found, limit in self._tests():
            if not found <= limit:
                return f"{subject} is {found:.3g}, and the limit is {limit:.3g}"
        if not self.cosine >= self.limits.cosine - 1e-12:
            return f"the cosine similarity is {self.cosine:.8f}, and the limit is {self.limits.cosine:.8g}"
        return None

    @property
    def excess(self) -> float:
        """The largest error as a multiple of its limit."""
        if self.fault:
            return math.inf
        turned = math.sqrt(max(1 - self.cosine, 0) / max(1 - self.limits.cosine, 1e-12))
        return max(turned, *(found / max(limit, 1e-12) for _, found, limit in self._tests()))

    def dump(self) -> OutputError:
        errors = self.worst_slot_error, self.centred_error, self.element_error
        top1 = self.same_top1 / self.ranked if self.ranked else None
        return OutputError(self.relative_error, self.limits.relative_error, self.cosine, *errors, top1)


def _dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", left, right)


def _ratio(error: float, scale: float) -> float:
    return math.sqrt(error / scale) if scale else math.inf if error else 0.0


def _as_slots(found: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns float64 copies with a row for each slot of the batch. An infinity that both have becomes 0."""
    rows = len(reference) if reference.ndim > 1 else 1
    ours, theirs = (array.astype(np.float64).reshape(rows, -1) for array in (found, reference))
    agreed = np.isinf(theirs) & (ours == theirs)
    ours[agreed] = theirs[agreed] = 0
    return ours, theirs


def relative_error(found: np.ndarray, reference: np.ndarray) -> float:
    """Returns the norm of the difference over the norm of the reference, or infinity if that is not a number."""
    ours, theirs = _as_slots(found, reference)
    with np.errstate(invalid="ignore"):
        ours -= theirs
        error = _ratio(_dots(ours, ours).sum(), _dots(theirs, theirs).sum())
    return math.inf if math.isnan(error) else error


def _top1(found: np.ndarray, reference: np.ndarray, signal: Signal, limits: Limits) -> dict[str, int]:
    best, chosen = reference.max(axis=1), reference[np.arange(len(reference)), found.argmax(axis=1)]
    near = (chosen < best) & (chosen >= best - 2 * limits.relative_error * signal.spread)
    return {"ranked": len(reference), "same_top1": int((chosen == best).sum()), "near_ties": int(near.sum())}


def compare(found: np.ndarray, reference: np.ndarray, limits: Limits, rank: bool = False) -> Comparison:
    """Measures every error of `found`. With `rank`, a floating [rows, classes] output is judged on its top-1 too."""
    if found.shape != reference.shape:
        return Comparison(limits, fault=f"the shape is {list(found.shape)}, and should be {list(reference.shape)}")
    if not reference.size:
        return Comparison(limits)
    if reference.dtype.kind != "f" and not (limits.rounded and reference.dtype == "int8"):
        wrong = np.count_nonzero((found != reference).reshape(*reference.shape[:1] or [1], -1), axis=1)
        fault = f"{wrong.sum()} of {reference.size} integers differ" if wrong.any() else ""
        return Comparison(limits, worst_slot=int(wrong.argmax()), fault=fault)
    ours, theirs = _as_slots(found, reference)
    if (broken := np.count_nonzero(~(np.isfinite(ours) & np.isfinite(theirs)), axis=1)).any():
        return Comparison(limits, worst_slot=int(broken.argmax()), fault=f"{broken.sum()} values are NaN or infinite")

    scales = _dots(theirs, theirs)
    norms = math.sqrt(scales.sum()) * math.sqrt(_dots(ours, ours).sum())
    products = _dots(ours, theirs).sum()
    gap = np.abs(np.subtract(ours, theirs, out=ours), out=ours)
    errors, slot_scales = _dots(gap, gap), np.maximum(scales, scales.mean())
    slot = int(np.argmax(errors / slot_scales)) if scales.any() else 0

    # The stricter tests leave out what the output's own type cannot resolve.
    gap -= 1 if reference.dtype == "int8" else limits.resolution * np.abs(theirs)
    gap.clip(0, out=gap)
    signal = signal_of(theirs, reference.shape)
    centred = _ratio(float(np.einsum("ij,ij,ij->", gap, gap, signal.bulk)), signal.energy) if signal.energy else 0.0
    gap /= signal.element_scales
    element = int(gap.argmax())
    tail = limits.tail_allowance * float(np.quantile(gap, 0.999, method="lower"))
    return Comparison(
        limits,
        _ratio(errors.sum(), scales.sum()),
        float(products / norms) if norms else float(not errors.any()),
        slot,
        _ratio(errors[slot], slot_scales[slot]),
        centred,
        tuple(map(int, np.unravel_index(element, reference.shape))),
        float(gap.flat[element]),
        max(limits.element_error, min(tail, LONGEST_TAIL)),
        "",
        **(_top1(found, reference, signal, limits) if rank and reference.ndim == 2 else {}),
    )
