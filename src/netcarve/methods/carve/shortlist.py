"""Chooses the paths that the supernet trains, by the prior alone."""

import math
import random

from netcarve.methods import fronts
from netcarve.methods.carve.prior import PriorScore
from netcarve.methods.searchers import mutated, ranked
from netcarve.models import elastic
from netcarve.space import Architecture
from netcarve.space.paths import Options

_MUTATION_RATES = (0.5, 0.25)  # one round of draws far from the centre, and one near the best of those
_DRAWS = 1500  # in each round
_PATHS = 24
_CLIMB_STEPS = 250


def shortlist(centre: Architecture, prior: PriorScore, seed: int) -> list[Architecture]:
    """Return the centre of the space, the best of many draws around it, and a few cheaper networks for the front."""
    rng = random.Random(seed)
    options = elastic.options_around(centre)
    priors: dict[Architecture, float] = {}
    best: list[Architecture] = []
    for rate in _MUTATION_RATES:
        for _ in range(_DRAWS):
            drawn = elastic.canonical(mutated(rng.choice(best or [centre]), options, rate, rng))
            if drawn not in priors:
                priors[drawn] = prior(drawn)
        best = [architecture for architecture in ranked(priors)[:_PATHS] if priors[architecture] > -math.inf]

    cost = prior.space.meter.limited_cost
    cheapest = {label: values[0] for label, values in options.items()} | {"stem.stride": options["stem.stride"][-1]}
    cheaper: list[Architecture] = []
    for times in fronts.CHEAPER_BY:  # counted from the cheapest, since no network is free
        most = cost(cheapest) + (cost(centre) - cost(cheapest)) / times
        if summit := _climb(cheaper[-1] if cheaper else centre, most, options, prior, rng):
            cheaper.append(summit)
    return list(dict.fromkeys([centre, *best[:2], *cheaper, *best[2:]]))


def _climb(
    start: Architecture, most: float, options: Options, prior: PriorScore, rng: random.Random
) -> Architecture | None:
    """Hill-climb to a cost of at most `most`, and then to the best prior. Return None if that cost is not reached."""

    def merit(architecture: Architecture) -> tuple[float, float]:
        return -max(prior.space.meter.limited_cost(architecture), most), prior(architecture)

    best = start
    best_merit = merit(start)
    for _ in range(_CLIMB_STEPS):
        neighbour = elastic.canonical(mutated(best, options, 0.15, rng))
        neighbour_merit = merit(neighbour)
        if neighbour_merit > best_merit:
            best, best_merit = neighbour, neighbour_merit
    is_cheap_enough = best_merit[0] == -most
    return best if is_cheap_enough and best_merit[1] > -math.inf else None
