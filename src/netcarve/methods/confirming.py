"""Measures a search's winner before it trains. Latency does not depend on the weights, so it is known by then."""

from collections.abc import Iterable

import torch

from netcarve.engine import processes
from netcarve.methods.context import Context
from netcarve.models.space import Space, Values
from netcarve.space import Architecture

WITHIN = 0.97  # of the limit: the export is measured again, and no two measurements agree
_SURELY, _MOST = 3, 10  # networks measured


def confirmed(context: Context, space: Space, picks: Iterable[Values]) -> Architecture:
    """The first of `picks` that is really within the limit on latency.

    Failing that, it is the space's typical network, which measured within the limit when the run was planned.
    """
    if not (timer := context.timer):
        return space.resolve(next(iter(picks)))
    bound, fallback = WITHIN * (space.limits.latency_ms or 0), space.baseline()
    misses: list[float] = []  # how many times slower than predicted
    seen: set[Architecture] = set()
    for pick in picks:
        # A space that sizes its networks to the limit offers a smaller one each time.
        while len(misses) < _MOST and (architecture := space.resolve(pick)) not in seen:
            seen.add(architecture)
            predicted = space.meter.latency(architecture)
            if len(misses) < _SURELY or (found := predicted * min(misses)) <= bound:
                with torch.random.fork_rng(devices=[]):
                    found = processes.team().first(lambda: timer(space.network(architecture)))
                context.supervisor.emit(
                    "confirmed", architecture=dict(architecture), latency_ms=found, within=found <= bound
                )
                if found <= bound:
                    return architecture
                misses.append(found / predicted)
            space.meter.record_latency(architecture, found)
    return fallback
