"""A Gaussian process that predicts an architecture's rank, and says how unsure it is."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from netcarve.space.paths import Options

# The squared distance has two parts: each label's own value, and how often each value occurs among labels that have
# the same values. By the second, what is learnt of one layer carries over to similar layers.
VALUE_WEIGHT, COUNT_WEIGHT = 0.35, 0.3
NOISE = 0.02
_MAX_STEPS, _MAX_CATEGORIES = 8, 64


def _coordinates(values: Sequence[Any]) -> np.ndarray:
    """Return a row for each value: a thermometer code for ordered numbers, and a one-hot code for anything else."""
    count = len(values)
    are_numbers = all(isinstance(value, int | float) for value in values)
    are_indices = list(values) == list(range(count))  # of a list of layers, which has no order
    if count > 2 and are_numbers and not are_indices:
        steps = min(count - 1, _MAX_STEPS)
        position = np.argsort(np.argsort(values)) * steps / (count - 1)
        return np.clip(position[:, None] - np.arange(steps), 0, 1) * math.sqrt(4 / steps)
    return np.eye(min(count, _MAX_CATEGORIES))[np.arange(count) % _MAX_CATEGORIES]


class Embedding:
    """Turns architectures, as rows of their values' indices, into points whose distance tells how alike they are."""

    def __init__(self, options: Options) -> None:
        groups: dict[tuple[Any, ...], list[int]] = {}
        for column, values in enumerate(options.values()):
            if len(values) > 1:
                groups.setdefault(tuple(values), []).append(column)
        label_count = sum(map(len, groups.values()))
        self._groups = [(_coordinates(values) / math.sqrt(label_count), columns) for values, columns in groups.items()]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        parts = []
        for table, columns in self._groups:
            points = table.take(rows[:, columns].T, 0)  # label, row, coordinate
            parts += [*(points * math.sqrt(VALUE_WEIGHT)), points.sum(0) * math.sqrt(COUNT_WEIGHT)]
        return np.hstack(parts)


def normal_scores(scores: np.ndarray) -> np.ndarray:
    """Return the ranks as normal quantiles, so that neither the unit nor an outlier matters. NaN is the worst."""
    _, level, ties = np.unique(np.where(np.isnan(scores), -np.inf, scores), return_inverse=True, return_counts=True)
    mid_ranks = (ties.cumsum() - ties / 2) / len(scores)
    return np.array([*map(NormalDist().inv_cdf, mid_ranks.tolist())])[level]


def _rbf_kernel(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    exponent = left @ (2 * right.T)
    exponent -= np.einsum("ij,ij->i", left, left)[:, None]
    exponent -= np.einsum("ij,ij->i", right, right)
    return np.exp(exponent, out=exponent)


class GaussianProcess:
    """The posterior `mean` and `variance` at each of the points `queries`, given the `scores` of those `observed`."""

    def __init__(self, observed: np.ndarray, scores: np.ndarray, queries: np.ndarray) -> None:
        self._queries = queries
        self._cross = _rbf_kernel(queries, observed)
        self._weights = self._cross @ np.linalg.inv(_rbf_kernel(observed, observed) + NOISE * np.eye(len(observed)))
        self.mean = self._weights @ normal_scores(scores)
        self.variance = 1 - np.einsum("ij,ij->i", self._weights, self._cross)
        self._pending: list[np.ndarray] = []

    def add_pending(self, index: int) -> None:
        """Lower the variance as this query's score will, so that one generation does not explore one thing twice."""
        covariance = _rbf_kernel(self._queries, self._queries[[index]])[:, 0] - self._weights @ self._cross[index]
        covariance -= sum(earlier * earlier[index] for earlier in self._pending)
        self._pending.append(covariance / math.sqrt(covariance[index] + NOISE))
        self.variance -= self._pending[-1] ** 2
