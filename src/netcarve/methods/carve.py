"""The default method: one run under one learning-rate schedule, which narrows from a supernet to its winner.

1. Of thousands of candidates within the limit, keep the most promising (`promise`), and a few cheaper ones.
2. Train the supernet, on one of those paths at each step.
3. Search on from them. A candidate's worth is its validation loss with recalibrated batch norm, weighed with
   its promise, since a young supernet cannot show what size and speed will bring later.
4. Extract the winner with its inherited weights, and train it for the rest of the budget.
"""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from netcarve.engine import Engine, host
from netcarve.methods import fronts
from netcarve.methods.confirming import confirmed
from netcarve.methods.context import Context, Judge
from netcarve.methods.fixed import TrainOne
from netcarve.methods.promise import Promise
from netcarve.methods.scoring import SCORED, Score, cost_in_pictures, divided, score
from netcarve.methods.searchers import DEFAULT_SEARCHER, mutated, ranked
from netcarve.methods.training import Training
from netcarve.models import elastic
from netcarve.models.elastic.scaling import options_around
from netcarve.models.elastic.space import ElasticSpace
from netcarve.models.space import Space
from netcarve.space import Architecture, extract
from netcarve.space.paths import Options, labelled, select

SUPERNET_SHARE, SEARCH_SHARE = 0.1, 0.03  # of the budget
DRAWS, PATHS, CLIMB = 1500, 24, 250
MUTATION = (0.5, 0.25)  # one round of draws far from the centre, and one near the best of those
FEWEST, MOST = 7, 200  # candidates scored
SLOPE = 0.6  # how much of a difference in worth showed in the logarithm of the error, over 19 networks
TRUST = 0.5  # how much of a lead in the supernet's loss lasts to the end


def shortlist(centre: Architecture, promise: Promise, seed: int) -> list[Architecture]:
    """The paths to train: the centre, then the most promising of many candidates around it."""
    dice, options = random.Random(seed), options_around(centre)
    promises: dict[Architecture, float] = {}
    best: list[Architecture] = []
    for rate in MUTATION:
        drawn = (elastic.canonical(mutated(dice.choice(best or [centre]), options, rate, dice)) for _ in range(DRAWS))
        promises |= {new: promise(new) for new in dict.fromkeys(drawn) if new not in promises}
        best = [architecture for architecture in ranked(promises)[:PATHS] if promises[architecture] > -math.inf]
    space, rungs = ElasticSpace(promise.task, promise.limits), list[Architecture]()
    least = space.meter.limited_cost(
        {label: values[-1 if label == "stem.stride" else 0] for label, values in options.items()}
    )
    for times in fronts.RUNGS:  # counted from the least, since no network is free
        most = least + (space.meter.limited_cost(centre) - least) / times
        rungs += _cheaper(rungs[-1] if rungs else centre, most, options, promise, dice)
    return list(dict.fromkeys([centre, *best[:2], *rungs, *best[2:]]))


def _cheaper(
    start: Architecture, most: float, options: Options, promise: Promise, dice: random.Random
) -> list[Architecture]:
    """The most promising network that a climb finds at that expense, if it finds one."""
    space = ElasticSpace(promise.task, promise.limits)

    def merit(architecture: Architecture) -> tuple[float, float]:
        return -max(space.meter.limited_cost(architecture), most), promise(architecture)

    best, highest = start, merit(start)
    for _ in range(CLIMB):
        if (found := merit(new := elastic.canonical(mutated(best, options, 0.15, dice)))) > highest:
            best, highest = new, found
    return [best] if highest[0] == -most and highest[1] > -math.inf else []


class Carve(TrainOne):
    def __init__(self, context: Context, promise: Promise, paths: Sequence[Architecture]) -> None:
        """`paths` is a shortlist, whose first is the centre of the space."""
        self.promise, self.paths, self.options = promise, paths, options_around(paths[0])
        self.task = promise.task
        super().__init__(context, ElasticSpace(self.task, promise.limits), paths[0])
        self.phase = "supernet"
        self.scores: dict[Architecture, Score] = {}

    def _first_model(self) -> nn.Module:
        return elastic.build(self.task.input_shape, self.task.classes, self.options)

    def _worth(self) -> dict[Architecture, float]:
        return {architecture: self._worth_of(architecture, found) for architecture, found in self.scores.items()}

    def _worth_of(self, architecture: Architecture, found: Score) -> float:
        """Minus the logarithm of the error to expect, up to a constant."""
        return self.promise.regardless(architecture) - TRUST * math.log(found.loss + 0.01)

    def run(self) -> nn.Module:
        if self.phase == "supernet":
            self._train_supernet()
        if self.phase == "search":
            self._search()
            self._narrow()
            host.release_memory()
        return super().run()

    def _train_supernet(self) -> None:
        context, training, found = self.context, self.training, labelled(self.training.model)

        def draw_path() -> None:
            select(found, random.Random(f"{context.seed} {training.step}").choice(self.paths))

        context.supervisor.emit("phase", phase=self.phase)
        training.run(SUPERNET_SHARE, lambda: self._after_step(self.paths[0]), draw_path)
        self.phase = "search"

    def _search(self) -> None:
        context, recipe, step = self.context, self.context.recipe, self.training.step
        each = cost_in_pictures(len(context.train), len(context.validation))
        affordable = min(MOST, max(FEWEST, round(SEARCH_SHARE * recipe.steps * recipe.batch_size / each)))
        cheap = [
            path
            for path in self.paths[:6]
            if self.space.meter.limited_cost(path) < 0.8 * self.space.meter.limited_cost(self.paths[0])
        ]
        floor = min(self.promise(path) for path in self.paths if path not in cheap)
        heaviest = max(elastic.activations(elastic.layout(path, *self.task)) for path in self.paths)

        def feasible(candidate: Architecture) -> bool:
            """The memory plan was made for the shortlist, so nothing heavier may win."""
            is_sound = candidate in cheap or self.promise(candidate) >= floor
            return is_sound and elastic.activations(elastic.layout(candidate, *self.task)) <= heaviest

        kind = context.searcher or DEFAULT_SEARCHER
        searcher = kind(
            self.options, context.seed, affordable, feasible, elastic.canonical, self.space.meter.limited_cost
        )
        searcher.generation = context.runtime.processes
        searcher.first = self.paths[: max(FEWEST - 1, affordable // 2 + len(cheap))]

        def score_next(engine: Engine, _: None) -> None:
            late = context.clock.fraction(step) >= SUPERNET_SHARE + SEARCH_SHARE and len(self.scores) >= FEWEST
            enough = late or len(self.scores) >= MOST if context.clock.timed else len(self.scores) >= affordable
            if enough or not (proposed := searcher.propose(self._worth())):
                return engine.terminate()
            for candidate, result in divided(lambda path: score(self.training.model, context, path), proposed).items():
                self.scores[candidate] = result
                context.supervisor.emit("candidate", **self._entry(candidate), loss=result.loss)
            return context.supervisor.pause()

        context.supervisor.emit("phase", phase=self.phase)
        Engine(score_next).run(epoch_length=MOST + 1)

    def _narrow(self) -> None:
        context, supernet = self.context, self.training.model
        scores = self.state_dict()["scores"]
        context.supervisor.keep("supernet", {"options": self.options, "model": supernet.state_dict(), "scores": scores})
        fronts.warn_if_uninformative(list(self.scores.values()), context.validation.some(SCORED))
        self.architecture = confirmed(context, self.space, ranked(self._worth()))
        self.training = Training(extract(supernet, self.architecture), context, self.training.step)
        self.phase = "finish"
        context.supervisor.emit("winner", **self._entry(self.architecture), candidates=len(self.scores))
        context.supervisor.save()

    def _entry(self, architecture: Architecture) -> dict[str, Any]:
        number, found = list(self.scores).index(architecture), self.scores[architecture]
        return fronts.entry(number, self.space, architecture, found.accuracy, self._worth_of(architecture, found))

    def findings(self) -> dict[str, Any]:
        entries = map(self._entry, self.scores)
        return {
            "front": fronts.front(
                entries, self.space, self.architecture, lambda one: math.exp(-SLOPE * (one["score"] or 0))
            )
        }

    def judge(self, kept: Callable[[], dict[str, Any]]) -> Judge:
        self.training.model.load_state_dict(kept()["model"])

        def opinion(pick: Architecture) -> dict[str, float]:
            found = score(self.training.model, self.context, pick)
            return {
                "score": self._worth_of(pick, found),
                "supernet_accuracy": found.accuracy,
                "supernet_loss": found.loss,
            }

        return Judge(self.options, opinion)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"scores": [(dict(a), *result) for a, result in self.scores.items()]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.phase, self.architecture = saved["phase"], Architecture(saved["architecture"])
        self.scores = {Architecture(values): Score(*result) for values, *result in saved["scores"]}
        if self.phase == "finish":
            self.training = Training(self._network(), self.context)
        super().load_state_dict(saved)


class FinishAnother(TrainOne):
    """Finishes a point of an earlier search's front, from the weights that it had in that search's supernet."""

    def __init__(self, context: Context, space: Space, architecture: Architecture, kept: dict[str, Any]) -> None:
        self._kept = kept
        super().__init__(context, space, architecture)
        self.phase = "finish"

    def _first_model(self) -> nn.Module:
        kept, task = vars(self).pop("_kept"), self.space.shapes
        (supernet := elastic.build(task.input_shape, task.classes, kept["options"])).load_state_dict(kept["model"])
        return extract(supernet, self.architecture)
