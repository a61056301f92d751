import numpy as np


def top_class(
    scores: np.ndarray, prior: np.ndarray | None, ignore: tuple[int, ...], confidence: str
) -> tuple[np.ndarray, np.ndarray]:
    scores = scores + (0 if prior is None else prior)
    scores[:, list(ignore)] = -np.inf
    top = scores.max(axis=1)
    total = np.exp(scores - top[:, None]).sum(axis=1) if confidence == "softmax" else 1 + np.exp(-top)
    return scores.argmax(axis=1), 1 / total
