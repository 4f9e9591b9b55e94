"""The candidates that a search has scored: as events, as the front, and as evidence that it has learnt anything."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from netcarve.data.batches import Feed
from netcarve.methods.scoring import Score
from netcarve.models.space import Space
from netcarve.space import Architecture

log = logging.getLogger(__name__)
Entry = dict[str, Any]
Item = TypeVar("Item")
RUNGS = (2, 4, 8)  # a search also scores networks that are this many times cheaper than its limit, for the front
_FLAT = 0.01  # of the loss, from the best candidate to the worst


def entry(number: int, space: Space, architecture: Architecture, accuracy: float | None, score: float) -> Entry:
    """`score` is what the search ranks by."""
    costs: Entry = space.cost(architecture)._asdict()
    if latency := space.meter.latency(architecture):
        costs["latency_ms"] = float(f"{latency:.4g}")
    scores = {"supernet_accuracy": accuracy, "score": score if math.isfinite(score) else None}
    return {"id": number, "architecture": dict(architecture), **costs, **scores}


def unbeaten(items: Iterable[Item], cost: Callable[[Item], float], score: Callable[[Item], float]) -> list[Item]:
    """Those that score higher than all cheaper ones, cheapest first."""
    found: list[Item] = []
    for item in sorted(items, key=lambda item: (cost(item), -score(item))):
        if not found or score(item) > score(found[-1]):
            found.append(item)
    return found


def front(
    entries: Iterable[Entry], space: Space, winner: Mapping[str, Any], error: Callable[[Entry], float] | None
) -> list[Entry]:
    """The unbeaten candidates within the limits, and the winner. `error` is in proportion to the one to expect."""

    def cost(one: Entry) -> float:
        return space.meter.limited_cost(one["architecture"])

    entries = list(entries)
    picked = [one for one in entries if one["architecture"] == winner][:1]
    eligible = (
        one for one in entries if one["score"] is not None and space.meter.fraction_used(one["architecture"]) <= 1
    )
    kept = unbeaten(eligible, cost, lambda one: one["score"])
    return [
        one | {"picked": one in picked, "error_ratio": error(one) / error(picked[0]) if error and picked else None}
        for one in sorted(kept + [one for one in picked if one not in kept], key=cost)
    ]


def warn_if_near_chance(accuracy: float, scored_on: Feed) -> bool:
    chance = np.bincount(scored_on.split.labels).max() / len(scored_on)
    if is_near := accuracy < min(1, chance + 2 * math.sqrt(chance * (1 - chance) / len(scored_on))):
        log.warning(
            "The search's scores are near chance (%.0f%% at best, where guessing gives %.0f%%), so they say little "
            "about which network is better. Give the run more time, and check it with netcarve verify.",
            *(100 * accuracy, 100 * chance),
        )
    return bool(is_near)


def warn_of_flat_scores() -> None:
    log.warning(
        "The search's scores are flat: it could hardly tell its candidates apart. Give the run more time, and check "
        "it with netcarve verify."
    )


def warn_if_uninformative(scores: Sequence[Score], scored_on: Feed) -> None:
    losses = [score.loss for score in scores if math.isfinite(score.loss)]
    if warn_if_near_chance(max(score.accuracy for score in scores), scored_on):
        return
    if len(losses) > 1 and max(losses) - min(losses) <= _FLAT * max(losses):
        warn_of_flat_scores()
