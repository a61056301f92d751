"""Compares an engine's outputs with the reference's. Every test is written so that NaN fails it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.config.schema import PRECISION_DTYPES, Verify
from pipeline.graph.network import Network

# The default limits on relative error and top-1 agreement.
DEFAULTS = {"fp32": (1e-4, 1.0), "fp16": (0.01, 0.995), "bf16": (0.08, 0.98), "int8": (0.12, 0.95), "fp8": (0.12, 0.95)}
SLOT_ALLOWANCE = 4
"""One slot of a batch may have this many times the error allowed to the whole."""


@dataclass(frozen=True)
class Limits:
    relative_error: float
    cosine: float
    top1: float
    rounded: bool = False
    """Whether int8 outputs come from rounding, and so need not be equal."""


def limits_for(network: Network, settings: Verify) -> Limits:
    """The defaults are those of the least exact precision in the network."""
    dtypes = {spec.dtype for spec in network.outputs.values()}
    used = {node.precision for node in network.nodes} | {
        name for name in ("fp16", "bf16") if PRECISION_DTYPES[name] in dtypes
    }
    default_error, top1 = max(DEFAULTS[precision] for precision in used)
    error = default_error if settings.relative_error is None else settings.relative_error
    cosine = max(1 - max(error, 1e-6) ** 2, -1) if settings.cosine is None else settings.cosine
    return Limits(
        error,
        cosine,
        top1 if settings.top1 is None else settings.top1,
        any(node.precision == "int8" for node in network.nodes),
    )


@dataclass(frozen=True)
class Comparison:
    relative_error: float
    cosine: float
    worst_slot: int
    worst_slot_error: float
    not_finite: int
    """Values that are NaN, or infinite where the reference is not."""
    exact: bool
    """Whether it had to be equal."""
    ranked: int = 0
    """How many rows were judged on their top-1."""
    same_top1: int = 0
    near_ties: int = 0
    """Rows whose top-1 differs, but between classes that the reference scores within the error allowed."""

    def failure(self, limits: Limits) -> str | None:
        if self.not_finite:
            return f"{self.not_finite} values are NaN or infinite"
        limit = 0 if self.exact else limits.relative_error
        if not self.relative_error <= limit:
            return f"the relative error is {self.relative_error:.3g}, and the limit is {limit:g}"
        if not self.worst_slot_error <= SLOT_ALLOWANCE * limit:
            found = f"slot {self.worst_slot} has a relative error of {self.worst_slot_error:.3g}"
            return f"{found}, and the limit for one slot is {SLOT_ALLOWANCE * limit:g}"
        if not self.cosine >= limits.cosine - 1e-12:
            return f"the cosine similarity is {self.cosine:.8f}, and the limit is {limits.cosine:.8g}"
        return None

    def dump(self) -> dict[str, Any]:
        top1 = {"top1": self.same_top1 / self.ranked} if self.ranked else {}
        return {
            "relative_error": self.relative_error,
            "cosine": self.cosine,
            "worst_slot_error": self.worst_slot_error,
            **top1,
        }


def _dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", left, right)


def _ratio(error: float, scale: float) -> float:
    return math.sqrt(error / scale) if scale else math.inf if error else 0.0


def compare(found: np.ndarray, reference: np.ndarray, limits: Limits, rank: bool = False) -> Comparison:
    """With `rank`, a floating [rows, classes] output is judged on its top-1 too."""
    exact = reference.dtype.kind != "f" and not (limits.rounded and reference.dtype == "int8")
    if found.shape != reference.shape:
        return Comparison(math.inf, 0, 0, math.inf, 0, exact)
    if exact and np.array_equal(found, reference):
        return Comparison(0, 1, 0, 0, 0, exact)
    rows = len(reference) if reference.ndim > 1 else 1
    ours, theirs = (array.astype(np.float64).reshape(rows, -1) for array in (found, reference))
    agreed = np.isinf(theirs) & (ours == theirs)
    ours[agreed] = theirs[agreed] = 0
    if broken := int(np.count_nonzero(~(np.isfinite(ours) & np.isfinite(theirs)))):
        return Comparison(math.nan, math.nan, 0, math.nan, broken, exact)
    gap = ours - theirs
    errors, scales = _dots(gap, gap), _dots(theirs, theirs)
    norms = math.sqrt(scales.sum()) * math.sqrt(_dots(ours, ours).sum())
    cosine = _dots(ours, theirs).sum() / norms if norms else float(not errors.any())
    scales_or_mean = np.maximum(scales, scales.mean())
    slot = int(np.argmax(errors / scales_or_mean)) if scales.any() else 0
    error = max(_ratio(errors.sum(), scales.sum()), 1e-19 if exact else 0)  # large integers can round to equal floats
    top1 = (0, 0, 0)
    if rank and not exact and reference.ndim == 2:
        shortfall = theirs.max(axis=1) - theirs[np.arange(rows), ours.argmax(axis=1)]
        noise = 2 * limits.relative_error * np.sqrt(scales / theirs.shape[1])
        top1 = (rows, int((shortfall == 0).sum()), int(((shortfall > 0) & (shortfall <= noise)).sum()))
    return Comparison(error, float(cosine), slot, _ratio(errors[slot], scales_or_mean[slot]), 0, exact, *top1)
