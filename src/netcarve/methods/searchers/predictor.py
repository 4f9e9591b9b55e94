"""A Gaussian process that predicts an architecture's rank, and says how unsure it is."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from netcarve.space.paths import Options

# The squared distance, shared among all labels, that lies in each label's own value, and in how often each value
# occurs among labels that have the same values. By the second, what is learnt of one layer carries over to its likes.
PLACES, COUNTS = 0.35, 0.3
NOISE = 0.02
_MOST_STEPS, _MOST_KINDS = 8, 64


def _coordinates(values: Sequence[Any]) -> np.ndarray:
    """A row for each value. Near numbers lie near each other; 0, 1, 2... are the indices of a list of layers."""
    count = len(values)
    if count > 2 and all(isinstance(value, int | float) for value in values) and list(values) != list(range(count)):
        steps = min(count - 1, _MOST_STEPS)
        place = np.argsort(np.argsort(values)) * steps / (count - 1)
        return np.clip(place[:, None] - np.arange(steps), 0, 1) * math.sqrt(4 / steps)
    return np.eye(min(count, _MOST_KINDS))[np.arange(count) % _MOST_KINDS]


class Embedding:
    """Turns architectures, as rows of their values' indices, into points whose distance tells how alike they are."""

    def __init__(self, options: Options) -> None:
        alike: dict[tuple[Any, ...], list[int]] = {}
        for column, values in enumerate(options.values()):
            if len(values) > 1:
                alike.setdefault(tuple(values), []).append(column)
        labels = sum(map(len, alike.values()))
        self._groups = [(_coordinates(values) / math.sqrt(labels), columns) for values, columns in alike.items()]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        parts = []
        for table, columns in self._groups:
            points = table.take(rows[:, columns].T, 0)  # label, row, coordinate
            parts += [*(points * math.sqrt(PLACES)), points.sum(0) * math.sqrt(COUNTS)]
        return np.hstack(parts)


def normal_scores(scores: np.ndarray) -> np.ndarray:
    """Ranks spread as a bell curve, so that neither the unit nor an outlier matters. NaN is the worst."""
    _, level, ties = np.unique(np.where(np.isnan(scores), -np.inf, scores), return_inverse=True, return_counts=True)
    return np.array([*map(NormalDist().inv_cdf, ((ties.cumsum() - ties / 2) / len(scores)).tolist())])[level]


def _kernel(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    exponent = left @ (2 * right.T)
    exponent -= np.einsum("ij,ij->i", left, left)[:, None]
    exponent -= np.einsum("ij,ij->i", right, right)
    return np.exp(exponent, out=exponent)


class Prediction:
    """`mean` and `variance` at each of the points `asked`, from the `scores` of the points `known`."""

    def __init__(self, known: np.ndarray, scores: np.ndarray, asked: np.ndarray) -> None:
        self._asked, self._across = asked, _kernel(asked, known)
        self._weights = self._across @ np.linalg.inv(_kernel(known, known) + NOISE * np.eye(len(known)))
        self.mean = self._weights @ normal_scores(scores)
        self.variance = 1 - np.einsum("ij,ij->i", self._weights, self._across)
        self._expected: list[np.ndarray] = []

    def expect(self, index: int) -> None:
        """Drop the doubt that this point's score will settle, so that one generation does not ask one thing twice."""
        shared = _kernel(self._asked, self._asked[[index]])[:, 0] - self._weights @ self._across[index]
        shared -= sum(earlier * earlier[index] for earlier in self._expected)
        self._expected.append(shared / math.sqrt(shared[index] + NOISE))
        self.variance -= self._expected[-1] ** 2
