"""Measures the RAM and the flash of a search's winner before it trains. Neither depends on the weights."""

import functools
from collections.abc import Sequence

import torch

from netcarve.engine import processes
from netcarve.errors import InputError
from netcarve.models.space import Space
from netcarve.space import Architecture
from netcarve.training.context import Context

_MOST_MEASURED = 8


def within_footprint(context: Context, space: Space, candidates: Sequence[Architecture]) -> Sequence[Architecture]:
    """Return the candidates from the first that measures within the limits, or else the space's baseline."""
    measure = context.measure_footprint
    if measure is None:
        return candidates
    tried = [*candidates[:_MOST_MEASURED], space.baseline()]
    for place, candidate in enumerate(tried):
        with torch.random.fork_rng(devices=[]):
            network = space.network(space.resolve(candidate))
        measured = processes.team().first(functools.partial(measure, network, space.shapes.input_shape))
        if space.limits.fraction_used(measured._asdict()) <= 1:
            return tried[place:]
    raise InputError(f"No network of the search measured within {space.limits}. Raise the limit, or use another space.")
