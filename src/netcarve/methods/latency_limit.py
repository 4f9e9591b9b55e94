"""Measures a search's winner before it trains. Latency does not depend on the weights, so it is known by then."""

from collections.abc import Sequence

import torch

from netcarve.engine import processes
from netcarve.models.space import Space
from netcarve.space import Architecture
from netcarve.training.context import Context

MARGIN = 0.97  # the share of the limit to stay within: the export is measured again, and no two measurements agree
_ALWAYS_MEASURED = 3  # after this many slow networks, only those with a chance are measured
_MOST_MEASURED = 10


def first_within_latency(context: Context, space: Space, candidates: Sequence[Architecture]) -> Architecture:
    """Return the architecture of the first candidate that measures within the limit on latency.

    If none does, return the space's baseline, which measured within it when the run was planned. A method that has
    measured its best candidate itself, and recorded that with the meter, needs no baseline and is taken at its word.
    """
    if context.timer is None or space.meter.is_recorded(candidates[0]):
        return space.resolve(candidates[0])
    bound = MARGIN * (space.limits.latency_ms or 0)
    baseline = space.baseline()
    slowdowns: list[float] = []  # how many times slower than predicted each measured network was
    seen: set[Architecture] = set()
    for candidate in candidates:
        # A space that sizes its networks to the limit resolves a slow candidate to a smaller network next time.
        while len(slowdowns) < _MOST_MEASURED:
            architecture = space.resolve(candidate)
            if architecture in seen:
                break
            seen.add(architecture)
            predicted = space.meter.latency(architecture)
            latency = predicted * min(slowdowns, default=1)
            if len(slowdowns) < _ALWAYS_MEASURED or latency <= bound:
                latency = measure_candidate(context, space, architecture)
                if latency <= bound:
                    return architecture
                slowdowns.append(latency / predicted)
            space.meter.record_latency(architecture, latency)
    return baseline


def measure_candidate(context: Context, space: Space, architecture: Architecture) -> float:
    """Measure an architecture's latency in the first process, and report it."""
    timer = context.timer
    assert timer is not None
    with torch.random.fork_rng(devices=[]):
        latency = processes.team().first(lambda: timer(space.network(architecture)))
    is_within = latency <= MARGIN * (space.limits.latency_ms or 0)
    context.supervisor.emit("confirmed", architecture=dict(architecture), latency_ms=latency, within=is_within)
    return latency
