"""netcarve verify: did a search beat chance? It trains the pick and random networks of {cost} by one recipe."""

import dataclasses
import math
import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from netcarve import storage
from netcarve.data.batches import Feed
from netcarve.engine.runtime import seed_torch
from netcarve.errors import InputError
from netcarve.job import resources, sizing, statistics
from netcarve.job.budget import Budget, Stopwatch
from netcarve.job.commands.report import write_report
from netcarve.job.folder import RunFolder
from netcarve.job.reopening import Search, reopened
from netcarve.job.request import make_budget, whole_number
from netcarve.job.run import Run
from netcarve.methods.context import Context, Recipe
from netcarve.methods.fixed import TrainOne
from netcarve.methods.scoring import CALIBRATION, score
from netcarve.methods.transfer import FineTune
from netcarve.space import Architecture
from netcarve.storage.schemas import VERIFICATION

REPEATS, NETWORKS, FEWEST, MOST = 3, 8, 3, 200  # trainings of the pick; random networks
_LIKE = 1.25  # the most that one cost may be times another
_DRAWS = 3000
_TESTED, _LEAST_STEPS = 5000, 10
Listener = Callable[[dict[str, Any]], None]


def rivals(search: Search, winner: Architecture, count: int, seed: int) -> list[Architecture]:
    """Uniform draws within the run's limits and near the winner's cost or, if those are rare, the nearest ones."""
    space, dice = search.space, random.Random(f"verify {seed}")
    distances: dict[Architecture, float] = {}
    for _ in range(_DRAWS):
        pick = space.canonical({label: dice.choice(values) for label, values in search.judge.options.items()})
        if (
            pick not in distances
            and (network := space.resolve(pick)) != winner
            and space.meter.fraction_used(network) <= 1
        ):
            distances[pick] = max(
                abs(math.log(space.meter.limited_cost(network) / space.meter.limited_cost(winner))), math.log(_LIKE)
            )
            if sum(distance <= math.log(_LIKE) for distance in distances.values()) == count:
                break
    if len(distances) < FEWEST:
        raise InputError(
            f"Only {len(distances)} other networks were found within the limits, and a check needs {FEWEST}. "
            "Train those one by one instead."
        )
    return sorted(distances, key=distances.__getitem__)[:count]


class Trials:
    """Every network gets the same recipe, and the same time or else the same steps."""

    def __init__(self, search: Search, winner: Architecture, epochs: int | None, seconds: float | None) -> None:
        self.search, settings, context = search, search.settings, search.context
        self.split = "test" if len(search.data.test) else "validation"
        (judged,) = resources.feeds([getattr(search.data, self.split)], settings.data, context.runtime, None)
        self.judged: Feed = (judged.balanced() if settings.data.metric == "balanced" else judged).some(_TESTED)
        pictures, self.scoring = len(search.data.train), 0.0
        samples = float((epochs or 0) * pictures)
        if seconds:
            batch, network = min(settings.recipe.batch_size, 64), search.space.network(winner)
            speed = resources.measure_speed(network, context.train, batch, context.runtime, settings.memory, 0.3)
            self.scoring = 0.15 + (len(self.judged) + 2 * CALIBRATION + 1000) / speed / 2.5
            samples = max(0, seconds - self.scoring) * speed
        batch = min(
            settings.recipe.batch_size, sizing.batch_size(pictures, samples, settings.data.task, context.runtime)
        )
        self.least_seconds = self.scoring + (_LEAST_STEPS * batch / speed if seconds else 0)
        changes = settings.recipe.augmentation
        self.recipe = Recipe(batch, max(1, math.ceil(samples / batch)), dataclasses.replace(changes, erase=0.0))

    def _context(self, architecture: Architecture, seed: int, seconds: float | None) -> Context:
        context, stopwatch = self.search.context, Stopwatch()
        network, batch = self.search.space.network(architecture), self.recipe.batch_size
        memory = resources.plan(network, context.train, batch, context.runtime, self.search.settings.request.memory)
        clock = Budget(stopwatch, self.recipe.steps, seconds, self.scoring)
        return dataclasses.replace(context, recipe=self.recipe, memory=memory, seed=seed, clock=clock)

    def accuracy(self, architecture: Architecture, seed: int, seconds: float | None) -> float:
        context = self._context(architecture, seed, seconds)
        seed_torch(seed, context.train.device)
        kind = FineTune if self.search.settings.pretrained else TrainOne
        (training := kind(context, self.search.space, architecture).training).run(1, lambda: None)
        return score(training.model, dataclasses.replace(context, validation=self.judged), None, _TESTED).accuracy


def conclusions(trials: list[dict[str, Any]], pictures: int) -> dict[str, Any]:
    """The pick is left out of the correlation: it was chosen for its score."""
    own, others = ([trial for trial in trials if trial["picked"] == picked] for picked in (True, False))
    accuracies = [trial["accuracy"] for trial in others]
    tau = statistics.kendall([-math.inf if t["score"] is None else t["score"] for t in others], accuracies)
    gain, (low, high) = statistics.gain([trial["accuracy"] for trial in own], accuracies, pictures)
    span = f"95% interval {100 * low:+.1f} to {100 * high:+.1f}"
    least, most = (end(trial["relative_cost"] for trial in others) for end in (min, max))
    cost = (
        "like cost"
        if 0.99 / _LIKE <= least <= most <= 1.01 * _LIKE
        else f"{least:.2g} to {most:.2g} times its pick's cost"
    )
    if low > 0:
        verdict = f"The search beat random networks of {cost} by {100 * gain:.1f} points of accuracy ({span})."
    elif high < 0:
        verdict = (
            f"The search did worse than random networks of {cost}, by {-100 * gain:.1f} points of accuracy ({span})."
        )
    else:
        verdict = (
            f"The search's gain over random networks of {cost}, {100 * gain:+.1f} points ({span}), is within noise."
        )
    interval = None if tau is None else statistics.kendall_interval(tau, len(others))
    return {"tau": tau, "tau_interval": interval, "gain": gain, "gain_interval": [low, high], "verdict": verdict}


def verify(
    run: Run,
    *,
    time: Any,
    epochs: Any,
    networks: Any,
    seed: Any,
    data: Any,
    device: Any,
    objects: dict[str, Any],
    listener: Listener,
    started: float | None = None,
) -> dict[str, Any]:
    """It carries on after the last network that finished, if it is asked the same again."""
    stopwatch, folder = Stopwatch(started), RunFolder(run.path)
    unfinished = folder.checkpoints / folder.verification.name
    asked = make_budget(time if time is not None or epochs is not None else "5m", epochs)
    asked |= {"networks": whole_number(NETWORKS if networks is None else networks, "--networks", FEWEST, MOST)}
    asked |= {"seed": whole_number(seed, "--seed", 0)}
    with folder.locked(), reopened(run, data, str(device or "auto"), objects) as search:
        picks = rivals(search, run.architecture, asked["networks"], asked["seed"])
        turns: list[Architecture | None] = [*picks]
        for repeat in range(REPEATS):  # spread out, so that a machine's slow spells fall on both sides
            turns.insert(repeat * (len(turns) + 1) // REPEATS, None)

        def each() -> float | None:
            return asked["time"] and (asked["time"] - stopwatch.spent - 1) / len(turns)

        trainer = Trials(search, run.architecture, asked["epochs"], each())
        if (seconds := each()) is not None and seconds < trainer.least_seconds:
            needed = 1.3 * (stopwatch.spent + 1 + len(turns) * trainer.least_seconds)
            raise InputError(
                f"--time is too short to train {len(turns)} networks. Give at least {needed:.0f}s, or fewer --networks."
            )
        found: dict[str, Any] = {
            "format": VERIFICATION.format,
            "asked": asked,
            "split": trainer.split,
            "samples": len(trainer.judged),
            "trials": [],
        }
        with suppress(InputError):
            earlier = storage.read(unfinished, VERIFICATION)
            found = earlier if earlier.get("asked") == asked else found
        listener(
            {
                "event": "trials",
                "count": len(turns),
                "seconds": seconds,
                "epochs": asked["epochs"],
                **{k: found[k] for k in ("split", "samples")},
            }
        )
        for number, pick in list(enumerate(turns))[len(found["trials"]) :]:
            network = run.architecture if pick is None else search.space.resolve(pick)
            opinion = {"score": math.nan} if pick is None else search.judge.opinion(pick)
            trial = {"architecture": dict(network), "picked": pick is None, **search.space.cost(network)._asdict()}
            trial["relative_cost"] = round(
                search.space.meter.limited_cost(network) / search.space.meter.limited_cost(run.architecture), 3
            )
            trial |= {key: value if math.isfinite(value) else None for key, value in opinion.items()}
            trial["accuracy"] = trainer.accuracy(network, asked["seed"] + number, seconds)
            found["trials"].append(trial)
            storage.write(unfinished, VERIFICATION, found)
            listener({"event": "trial", "number": number + 1, "count": len(turns), **trial})
        pictures = len(set(trainer.judged.split.rows.tolist()))
        storage.write(folder.verification, VERIFICATION, found := found | conclusions(found["trials"], pictures))
        unfinished.unlink(missing_ok=True)
        write_report(folder)
    return found
