"""Trims or widens the winning cut until its measured latency is just within the limit.

Predictions are off by a tenth or so, and a tenth of the latency is worth about a point of accuracy.
"""

from collections.abc import Callable

from netcarve.methods.latency_limit import MARGIN, measure_candidate
from netcarve.models.cuts.space import CutSpace
from netcarve.space import Architecture
from netcarve.training.context import Context

_AIM = 0.94  # of the limit
_NEAR_ENOUGH = 0.88
_MOST_MEASURED = 6


def fit_to_measurements(
    context: Context, space: CutSpace, first: Architecture, cut_within: Callable[[float], Architecture]
) -> Architecture:
    """Return a cut like `first` that measures within the limit, or else the fastest that was tried.

    `cut_within` gives the best such cut whose predicted latency is at most that many milliseconds.
    """
    limit = space.limits.latency_ms
    assert limit is not None
    measured: dict[Architecture, float] = {}
    cut = first
    while cut not in measured and len(measured) < _MOST_MEASURED:
        predicted = space.meter.latency(cut)
        measured[cut] = measure_candidate(context, space, cut)
        within = [latency for latency in measured.values() if latency <= MARGIN * limit]
        if within and (len(measured) > 1 or within[0] >= _NEAR_ENOUGH * limit):
            break
        cut = cut_within(predicted * _AIM * limit / measured[cut])
    for cut, latency in measured.items():
        space.meter.record_latency(cut, latency)
    fitting = [cut for cut in measured if measured[cut] <= MARGIN * limit]
    return max(fitting, key=measured.__getitem__) if fitting else min(measured, key=measured.__getitem__)
