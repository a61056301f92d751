"""Checks the boxes that non-maximum suppression kept, where scores and overlaps are known only within an error."""

import numpy as np

FLOAT32_ROUNDING = 2.0**-22


def _areas(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.maximum(high - low, 0).prod(axis=-1)


class Candidates:
    """The boxes of one image. Each side may be off by a share of its box's size and of the typical size."""

    def __init__(self, boxes: np.ndarray, centred: bool, relative_error: float) -> None:
        first, second = boxes[:, :2].astype(np.float64), boxes[:, 2:].astype(np.float64)
        with np.errstate(invalid="ignore"):
            low, high = (first - second / 2, first + second / 2) if centred else np.sort([first, second], axis=0)
            sides = np.nan_to_num(np.abs(high - low), posinf=0)
            slack = relative_error / 4 * (sides + np.median(sides)) + FLOAT32_ROUNDING * np.abs(high)
            self._shrunk, self._grown = (low + slack, high - slack), (low - slack, high + slack)

    def iou(self, box: int, others: np.ndarray, largest: bool) -> np.ndarray:
        """Returns the largest or else the smallest intersection over union that a box can have with each of others."""
        (low, high), outer = (self._grown, self._shrunk) if largest else (self._shrunk, self._grown)
        with np.errstate(invalid="ignore"):
            common = _areas(np.maximum(low[box], low[others]), np.minimum(high[box], high[others]))
            union = _areas(outer[0][box], outer[1][box]) + _areas(outer[0][others], outer[1][others]) - common
            return common / np.maximum(union, np.maximum(common, 1e-300))


def could_keep(
    kept: np.ndarray,
    boxes: Candidates,
    scores: np.ndarray,
    ties: np.ndarray,
    most: int,
    iou_threshold: float,
    score_threshold: float,
) -> bool:
    """Tells whether greedy suppression of one class could keep just these boxes, in this order.

    The kept boxes must pass the threshold, come in the order of their scores, and not overlap. Each other box that
    passes must overlap a kept one that scores as high, or come after the last place was taken. `ties` holds the gap
    within which each score counts as equal to another.
    """
    ours, margins = scores[kept], ties[kept]
    in_order = (ours - margins <= np.minimum.accumulate(ours)).all()
    if len(kept) > max(most, 0) or not in_order or not (ours + margins > score_threshold).all():
        return False
    cutoff = max(score_threshold, ours.min(initial=np.inf)) if len(kept) >= most else score_threshold
    unexplained = np.setdiff1d(np.flatnonzero(scores - ties > cutoff), kept)
    for place, box in enumerate(kept):
        if (boxes.iou(box, kept[:place], largest=False) > iou_threshold).any():
            return False
        outranked = scores[unexplained] - ties[unexplained] <= scores[box]
        unexplained = unexplained[~(outranked & (boxes.iou(box, unexplained, largest=True) > iou_threshold))]
    return not unexplained.size
