"""Thresholds that hold on new pictures, from the order statistics of held-out ones. They assume no distribution."""

import math
from typing import Any

import numpy as np

from netcarve.export.predict import familiarity

_SCORE_WEIGHT = 1.5  # in a picture's familiarity, against 1 for its similarity to the nearest training picture
_CAPPED_FROM = 0.75  # a quantile of the familiar pictures' scores


def fewest_for_recall(recall: float, confidence: float) -> int:
    """Return with how many pictures even the lowest of their scores is a threshold that keeps this promise."""
    return math.ceil(math.log(1 - confidence) / math.log(recall) - 1e-9)


def for_recall(scores: np.ndarray, recall: float, confidence: float) -> float:
    """Return the highest threshold that `recall` of new positives reach, with this confidence.

    `scores` are those of independent positives. If the k-th lowest were too high, fewer than k would have fallen
    among the lowest `1 - recall` of all positives, and the chance of that is binomial (Wilks, 1941).
    """
    from scipy import stats  # slow to import

    chances = stats.binom.cdf(np.arange(len(scores)), len(scores), 1 - recall)
    rank = np.flatnonzero(chances <= 1 - confidence + 1e-12)[-1]
    return float(np.sort(scores)[rank]) * (1 - 1e-4)  # so that another runtime's rounding does not lose that picture


def one_of_each_group(groups: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return the position of a random picture of each group, of those that `among` marks."""
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(among))
    return shuffled[np.unique(groups[shuffled], return_index=True)[1]]


def for_unknown(similarities: np.ndarray, scores: np.ndarray, share: float) -> dict[str, Any]:
    """Return the rule that takes `share` of new familiar pictures for unknown, on average: a conformal quantile."""
    rule = {
        "share": share,
        "similarity_weight": float(1 / (similarities.std() + 1e-9)),
        "score_weight": float(_SCORE_WEIGHT / (scores.max(1).std() + 1e-9)),
        "score_cap": float(np.quantile(scores.max(1), _CAPPED_FROM)),
    }
    rank = max(math.floor(share * (len(scores) + 1) + 1e-9), 1)
    return rule | {"threshold": float(np.sort(familiarity(similarities, scores, rule))[rank - 1])}
