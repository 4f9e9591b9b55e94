"""Rank correlation and a difference of means, each with its 95% interval."""

import math
from collections.abc import Sequence

import numpy as np

_Z = 1.959964


def kendall(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Tau-b, which allows for ties. None if either is all one value."""
    a, b = ((np.greater.outer(x, x) * 1.0 - np.less.outer(x, x)) for x in map(np.asarray, (first, second)))
    pairs = math.sqrt(np.abs(a).sum() * np.abs(b).sum())
    return float((a * b).sum() / pairs) if pairs else None


def kendall_interval(tau: float, count: int) -> list[float]:
    """By Fisher's transform, with the variance of Fieller, Hartley and Pearson (1957)."""
    if count <= 4:
        return [-1.0, 1.0]
    edge = 1 - 2 / (count * (count - 1))  # a perfect order counts as half a swap from it
    centre, reach = math.atanh(min(max(tau, -edge), edge)), _Z * math.sqrt(0.437 / (count - 4))
    return [min(tau, math.tanh(centre - reach)), max(tau, math.tanh(centre + reach))]


def student(freedom: float) -> float:
    """The 97.5% point of t, by its expansion around the normal (Abramowitz and Stegun, 26.7.5)."""
    if freedom < 2:
        return 12.71
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    return _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def gain(own: Sequence[float], others: Sequence[float], pictures: int) -> tuple[float, list[float]]:
    """Of one group of accuracies over another, by Welch's test.

    A few runs may agree by luck, so neither group counts as steadier than an accuracy on that many pictures can be.
    """
    parts, freedom = [], []
    for group in (own, others):
        share = (float(np.mean(group)) * pictures + 1) / (pictures + 2)
        spread, floor = float(np.var(group, ddof=1)), share * (1 - share) / pictures
        parts.append(max(spread, floor) / len(group))
        freedom.append(len(group) - 1)
    reach = student(sum(parts) ** 2 / sum(p**2 / n for p, n in zip(parts, freedom))) * math.sqrt(sum(parts))
    difference = float(np.mean(own) - np.mean(others))
    return difference, [difference - reach, difference + reach]
