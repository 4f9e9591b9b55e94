"""95% intervals of figures that were measured on pictures, some of which may be near-duplicates of each other."""

import math

import numpy as np

_Z = 1.96  # standard deviations in a 95% interval


def share_interval(share: float, groups: np.ndarray, weights: np.ndarray | None = None) -> list[float]:
    """Return Wilson's interval of a weighted share of some pictures, with Kish's effective sample size.

    The pictures of one group are taken to be right or wrong together. SciPy's interval takes only whole counts.
    """
    of_groups = np.bincount(np.unique(groups, return_inverse=True)[1], weights)
    size = of_groups.sum() ** 2 / (of_groups**2).sum()
    centre = share + _Z**2 / (2 * size)
    radius = _Z * math.sqrt(share * (1 - share) / size + (_Z / size) ** 2 / 4)
    ends = np.array([centre - radius, centre + radius]) / (1 + _Z**2 / size)
    return [round(end, 4) for end in ends.clip(0, 1).tolist()]


def mean_interval(values: np.ndarray, groups: np.ndarray) -> list[float]:
    """Return the interval of a mean over pictures, by its cluster-robust standard error."""
    mean = float(values.mean())
    deviations = np.bincount(np.unique(groups, return_inverse=True)[1], values - mean)  # of each group
    count = len(deviations)
    radius = _Z * math.sqrt(count / max(count - 1, 1) * (deviations**2).sum()) / len(values)
    return [mean - radius, mean + radius]
