"""Separates the informative part of a reference output from its offset and its outsized values.

An error that is small beside a tensor's norm can still erase its content: logits may all lie near -11, a masked class
holds -10000, and a detector puts box corners in the hundreds beside scores below 1.
"""

import math
from dataclasses import dataclass

import numpy as np

LEAST_VALUES = 8
"""Fewer values than this may lie close together, or far from the rest, by chance."""
NEGLIGIBLE = 2.0**-10
"""Smaller magnitudes count as zeros, such as those that an activation leaves. Nothing is outsized beside them."""
OUTSIZED = 16
"""An outsized value is this many times larger than the rest. It must also be above 1, which spares probabilities."""


@dataclass(frozen=True)
class Signal:
    bulk: np.ndarray
    """Which values are not outsized, by slot."""
    energy: float
    """The sum of the bulk's squared deviations from its mean."""
    spread: np.ndarray
    """The bulk's standard deviation in each slot."""
    element_scales: np.ndarray
    """What each element's error is measured against: its own deviation, plus the spread around it."""


def _cut(magnitudes: np.ndarray, least: int) -> float:
    """Returns the magnitude from which values are outsized, or infinity if none is.

    They are when a wide gap lies below them, or when they are few and dwarf the root mean square of the rest.
    """
    counted = magnitudes[magnitudes >= NEGLIGIBLE]
    octaves = np.frexp(counted / NEGLIGIBLE)[1] - 1
    counts, energies = np.bincount(octaves), np.bincount(octaves, np.square(counted))
    below, energy, previous = 0, 0.0, 0
    for octave in np.flatnonzero(counts).tolist():
        edge = NEGLIGIBLE * 2.0**octave
        if below >= least and edge >= 2:
            apart = 2 ** (octave - previous) >= OUTSIZED
            if apart or (below >= 0.9 * counted.size and edge >= OUTSIZED * math.sqrt(energy / below)):
                return edge
        below, energy, previous = below + counts[octave], energy + energies[octave], octave
    return math.inf


def _channel_axes(rank: int) -> set[int]:
    return {1, rank - 1} if rank > 1 else set()


def _bulk(values: np.ndarray) -> np.ndarray:
    magnitudes = np.abs(values)
    cut = _cut(magnitudes, LEAST_VALUES)
    bulk = (magnitudes < cut) & (magnitudes >= NEGLIGIBLE) if cut < math.inf else np.ones(values.shape, bool)
    squares = np.square(magnitudes, out=magnitudes)
    for axis in _channel_axes(values.ndim):
        if values.size >= LEAST_VALUES * values.shape[axis]:
            channels = np.sqrt(squares.mean(tuple(set(range(values.ndim)) - {axis}), keepdims=True))
            bulk &= channels < _cut(channels, 1)
    return bulk


def signal_of(slots: np.ndarray, shape: tuple[int, ...]) -> Signal:
    """Analyses finite float64 values, given with a row for each slot, of a tensor that has this shape."""
    shape = shape or (1,)
    bulk = _bulk(slots.reshape(shape)).reshape(slots.shape)
    counts, sums = bulk.sum(axis=1), np.einsum("ij,ij->i", slots, bulk)
    overall = sums.sum() / counts.sum() if counts.sum() >= LEAST_VALUES else 0.0
    deviations = slots - np.where(counts >= LEAST_VALUES, sums / np.maximum(counts, 1), overall)[:, None]
    energies = np.einsum("ij,ij,ij->i", deviations, deviations, bulk)
    spread = np.sqrt(energies / np.maximum(counts, 1))
    typical = math.sqrt(energies.sum() / max(counts.sum(), 1)) or float(np.abs(slots).max()) or 1.0

    # Errors grow with their neighbours' values: a token with large activations has large errors in every channel.
    magnitudes = np.abs(deviations, out=deviations).reshape(shape)
    squares = np.square(np.minimum(magnitudes, OUTSIZED * typical))
    around = np.maximum(spread, typical).reshape(-1, *[1] * (len(shape) - 1))
    for axis in _channel_axes(len(shape)):
        around = np.maximum(around, np.sqrt(squares.mean(axis, keepdims=True)))
    magnitudes += around
    return Signal(bulk, float(energies.sum()), spread, magnitudes.reshape(slots.shape))
