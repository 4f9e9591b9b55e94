"""Rank correlation and a difference of means, each with its 95% interval, and a paired test."""

import math
from collections.abc import Sequence

import numpy as np

_Z = 1.959964  # standard deviations in a 95% interval


def kendall(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Return Kendall's tau-b, which allows for ties, or None if either sequence holds only one value."""
    from scipy import stats

    if len(set(first)) < 2 or len(set(second)) < 2:
        return None
    return round(float(stats.kendalltau(first, second).statistic), 12)  # so that a perfect order gives exactly 1


def kendall_interval(tau: float, count: int) -> list[float]:
    """Return the interval of a tau over `count` items, by Fisher's transform (Fieller, Hartley and Pearson, 1957)."""
    if count <= 4:
        return [-1.0, 1.0]
    bound = 1 - 2 / (count * (count - 1))  # a perfect order counts as half a swap from it
    centre = math.atanh(min(max(tau, -bound), bound))
    radius = _Z * math.sqrt(0.437 / (count - 4))
    return [min(tau, math.tanh(centre - radius)), max(tau, math.tanh(centre + radius))]


def gain(accuracies: Sequence[float], baseline: Sequence[float], pictures: int) -> tuple[float, list[float]]:
    """Return how far the mean of `accuracies` lies above that of `baseline`, with its interval by Welch's test."""
    from scipy import stats

    groups = (accuracies, baseline)
    variances = [_variance_of_mean(group, pictures) for group in groups]
    degrees_of_freedom = sum(variances) ** 2 / sum(v**2 / (len(group) - 1) for v, group in zip(variances, groups))
    radius = float(stats.t.ppf(0.975, degrees_of_freedom)) * math.sqrt(sum(variances))
    difference = float(np.mean(accuracies) - np.mean(baseline))
    return difference, [difference - radius, difference + radius]


def _variance_of_mean(accuracies: Sequence[float], pictures: int) -> float:
    # A few runs may agree by luck, so none counts as steadier than an accuracy on that many pictures can be.
    smoothed = (float(np.mean(accuracies)) * pictures + 1) / (pictures + 2)
    binomial_variance = smoothed * (1 - smoothed) / pictures
    return max(float(np.var(accuracies, ddof=1)), binomial_variance) / len(accuracies)


def paired_p_value(differences: np.ndarray, groups: np.ndarray) -> float:
    """Return the chance of so large a total difference, either way, if each group's were as likely to be reversed.

    For right and wrong answers on single pictures, that is McNemar's exact test.
    """
    from scipy import stats

    totals = np.bincount(np.unique(groups, return_inverse=True)[1], differences)
    totals = totals[np.abs(totals) > 1e-12]
    if len(totals) < 2:
        return 1.0
    if np.allclose(np.abs(totals), abs(totals[0]), atol=0):
        return float(stats.binomtest(int((totals > 0).sum()), len(totals)).pvalue)
    return float(
        stats.permutation_test((totals,), np.sum, permutation_type="samples", batch=200, random_state=0).pvalue
    )
