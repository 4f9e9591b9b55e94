"""What a search's scores show: the front of score against cost, and whether they say anything at all."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from netcarve.data.batches import Feed
from netcarve.methods.scoreboard import Scoreboard
from netcarve.models.space import Space
from netcarve.space import Architecture
from netcarve.tasks import Task

log = logging.getLogger(__name__)
Entry = dict[str, Any]
Item = TypeVar("Item")
CHEAPER_BY = (2, 4, 8)  # a search also scores networks this many times cheaper than its limit, for the front
_FLAT = 0.01  # losses that span less than this share of the largest cannot tell candidates apart


def entry(number: int, space: Space, architecture: Architecture, accuracy: float | None, score: float) -> Entry:
    """Describe a candidate for events.jsonl and result.json."""
    costs: Entry = space.cost(architecture)._asdict()
    if latency := space.meter.latency(architecture):
        costs["latency_ms"] = float(f"{latency:.4g}")
    scores = {"supernet_accuracy": accuracy, "score": score if math.isfinite(score) else None}
    return {"id": number, "architecture": dict(architecture), **costs, **scores}


def pareto_front(items: Iterable[Item], cost: Callable[[Item], float], score: Callable[[Item], float]) -> list[Item]:
    """Return the items that score higher than all cheaper ones, cheapest first."""
    unbeaten: list[Item] = []
    for item in sorted(items, key=lambda item: (cost(item), -score(item))):
        if not unbeaten or score(item) > score(unbeaten[-1]):
            unbeaten.append(item)
    return unbeaten


def front(
    entries: Sequence[Entry], space: Space, winner: Mapping[str, Any], expected_error: Callable[[float], float | None]
) -> list[Entry]:
    """Return the Pareto front within the limits, and the winner, each with its expected error over the winner's."""

    def cost(point: Entry) -> float:
        return space.meter.limited_cost(point["architecture"])

    eligible = [e for e in entries if e["score"] is not None and space.meter.fraction_used(e["architecture"]) <= 1]
    points = pareto_front(eligible, cost, lambda point: point["score"])
    picked = next((point for point in entries if point["architecture"] == winner), None)
    if picked and picked not in points:
        points = sorted([*points, picked], key=cost)
    winner_error = expected_error(picked["score"] or 0) if picked else None
    described = []
    for point in points:
        error = expected_error(point["score"] or 0)
        ratio = error / winner_error if error is not None and winner_error else None
        described.append(point | {"picked": point is picked, "error_ratio": ratio})
    return described


def warn_if_near_chance(accuracy: float, task: Task, pictures: Feed) -> bool:
    """Warn if an accuracy on these pictures is within two standard errors of guessing, and return whether it is."""
    chance = task.chance(pictures.split.targets)
    is_near = accuracy < min(1, chance + 2 * math.sqrt(chance * (1 - chance) / len(pictures)))
    if is_near:
        log.warning(
            f"The search's scores are near chance ({accuracy:.0%} at best, where guessing gives {chance:.0%}), so they "
            "say little about which network is better. Give the run more time, and check it with netcarve verify."
        )
    return is_near


def warn_of_flat_scores() -> None:
    log.warning(
        "The search's scores are flat: it could hardly tell its candidates apart. Give the run more time, and check "
        "it with netcarve verify."
    )


def warn_if_uninformative(board: Scoreboard, task: Task, pictures: Feed) -> None:
    """Warn if the accuracies that were measured on these pictures are near chance, or the losses all alike."""
    scores = board.scores.values()
    if warn_if_near_chance(max(score.accuracy or 0 for score in scores), task, pictures):
        return
    losses = [score.loss for score in scores if score.loss is not None and math.isfinite(score.loss)]
    if len(losses) > 1 and max(losses) - min(losses) <= _FLAT * max(losses):
        warn_of_flat_scores()
