"""How well probabilities hold: their reliability, and the precision that goes with each recall."""

from typing import NamedTuple

import numpy as np

_BINS = 15


class Reliability(NamedTuple):
    """Stated probabilities beside how often they came true.

    Attributes:
        error: The expected calibration error: the mean gap between the two, over 15 bins of equal width.
        bins: For each bin that is not empty: its mean probability, the share that came true, and its size.
    """

    error: float
    bins: list[tuple[float, float, int]]


def reliability(probabilities: np.ndarray, came_true: np.ndarray) -> Reliability:
    probabilities = np.nan_to_num(probabilities).clip(0, 1)
    places = np.minimum((probabilities * _BINS).astype(int), _BINS - 1)
    counts, stated, found = (np.bincount(places, weights) for weights in (None, probabilities, came_true))
    bins = [(round(s / n, 4), round(f / n, 4), int(n)) for n, s, f in zip(counts, stated, found) if n]
    return Reliability(float(np.abs(stated - found).sum() / len(places)), bins)


def precision_and_recall(scores: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return both at each distinct score as the threshold, from the highest down. There must be a positive."""
    order = np.argsort(-scores, kind="stable")
    is_last_of_score = np.append(np.diff(scores[order]) != 0, True)
    found = np.cumsum(is_positive[order])[is_last_of_score]
    flagged = np.flatnonzero(is_last_of_score) + 1
    return found / flagged, found / found[-1]


def average_precision(scores: np.ndarray, is_positive: np.ndarray) -> float:
    precision, recall = precision_and_recall(scores, is_positive)
    return float(precision @ np.diff(recall, prepend=0))
