"""Turns a network's outputs into labels, or into a summary."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.base.errors import PipelineError
from pipeline.bundle.manifest import Classes

TOP = 5


class Prediction(NamedTuple):
    label: str
    probability: float
    number: int
    """The class's column in the output."""


def _probabilities(scores: np.ndarray, activation: str) -> np.ndarray:
    if activation == "softmax":
        return np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
    return np.exp(-np.logaddexp(0, -scores)) if activation == "sigmoid" else scores


def top_classes(classes: Classes, outputs: Mapping[str, np.ndarray], top: int = TOP) -> list[list[Prediction]]:
    """Returns the most likely classes of each row, the best first."""
    output = outputs[classes.output]
    scores = np.asarray(output, np.float64).reshape(len(output), -1)
    with np.errstate(invalid="ignore"):
        probabilities = _probabilities(scores, classes.activation)
    if np.isnan(probabilities).any():
        raise PipelineError(f"the output '{classes.output}' holds NaN or infinity, so it has no top class")
    labels = classes.labels or [f"class {number}" for number in range(scores.shape[1])]
    return [
        [Prediction(labels[number], float(row[number]), int(number)) for number in order[:top]]
        for row, order in zip(probabilities, np.argsort(-scores, kind="stable"), strict=True)
    ]


def printable(text: str) -> str:
    """Returns the text with spaces for control characters, so that it stays on one line and cannot steer a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _summary(name: str, array: np.ndarray) -> str:
    line, values = f"{name}: {array.dtype.name} {list(array.shape)}", array.astype(np.float64)
    finite = values[np.isfinite(values)]
    if finite.size:
        line += f", from {finite.min():.6g} to {finite.max():.6g}, mean {finite.mean():.6g}"
    return line + (f", {values.size - finite.size} values are NaN or infinite" if finite.size < values.size else "")


def described(classes: Classes | None, outputs: Mapping[str, np.ndarray], photos: Sequence[object]) -> Iterator[str]:
    """Yields lines for the user: a classifier's top labels for each row, and a summary of every other output."""
    rows = top_classes(classes, outputs) if classes else []
    for number, row in enumerate(rows):
        yield str(photos[number]) if len(photos) == len(rows) else f"row {number}"
        yield from (f"{prediction.probability:8.1%}  {prediction.label}" for prediction in row)
    yield from (_summary(name, array) for name, array in outputs.items() if not classes or name != classes.output)
