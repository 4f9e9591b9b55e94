"""The default searcher: evolution from the best so far. It sees nothing but scores."""

import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from netcarve.errors import InputError
from netcarve.space import Architecture
from netcarve.space.paths import Options

PARENTS = 4
ATTEMPTS = 300
LISTABLE = 50_000  # a space up to this size is listed, to find the last candidates that draws miss
Scores = Mapping[Architecture, float]


def ranked(scores: Scores) -> list[Architecture]:
    return sorted(scores, key=lambda a: math.inf if math.isnan(scores[a]) else -scores[a])


def mutated(parent: Mapping[str, Any], options: Options, rate: float, dice: random.Random) -> dict[str, Any]:
    return {label: dice.choice(values) if dice.random() < rate else parent[label] for label, values in options.items()}


class Evolution:
    """Its next candidate is a function of the seed and the scores so far, so the scores are all its state."""

    def __init__(
        self,
        options: Options,
        seed: int,
        first: int | Sequence[Architecture],
        feasible: Callable[[Architecture], bool] | None = None,
        canonical: Callable[[Mapping[str, Any]], Architecture] = Architecture,
    ) -> None:
        """`first` is the candidates to begin with, or how many random ones."""
        self.options = {label: list(values) for label, values in options.items()}
        self.seed, self.canonical, self.feasible = seed, canonical, feasible or (lambda _: True)
        self.given, self.opening = ((), first) if isinstance(first, int) else (first, len(first))

    def propose(self, scores: Scores) -> Architecture | None:
        """A feasible candidate that has no score yet, or None if none can be found."""
        dice = random.Random(f"{self.seed} {len(scores)}")
        parents = ranked(scores)[:PARENTS]
        small = math.prod(map(len, self.options.values())) <= LISTABLE
        sources = itertools.chain(
            self.given,
            (self._child(parents, dice) for _ in range(ATTEMPTS if len(scores) >= self.opening else 0)),
            ({k: dice.choice(v) for k, v in self.options.items()} for _ in range(ATTEMPTS * (1 if scores else 50))),
            (dict(zip(self.options, values)) for values in itertools.product(*self.options.values())) if small else (),
        )
        return next((a for a in map(self.canonical, sources) if a not in scores and self.feasible(a)), None)

    def _child(self, parents: list[Architecture], dice: random.Random) -> dict[str, Any]:
        mother: Mapping[str, Any] = parents[min(dice.randrange(len(parents)), dice.randrange(len(parents)))]
        if dice.random() < 0.5:
            father = dice.choice(parents)
            mother = {label: dice.choice((mother, father))[label] for label in self.options}
        return mutated(mother, self.options, 1.5 / max(1, len(self.options)), dice)


def find_best(
    options: Options,
    evaluate: Callable[[Architecture], float],
    evaluations: int = 100,
    seed: int = 0,
    feasible: Callable[[Architecture], bool] | None = None,
) -> Architecture:
    """The highest-scoring architecture found among `options`, a mapping from label to allowed values.

    `evaluate` is called at most `evaluations` times, never twice for one architecture, and only for
    those that are `feasible`.
    """
    if evaluations < 1 or not all(map(len, options.values())):
        raise InputError("find_best needs at least one evaluation, and at least one value for each label.")
    evolution = Evolution(options, seed, max(2, min(20, evaluations // 6)), feasible)
    scores: dict[Architecture, float] = {}
    while len(scores) < evaluations and (candidate := evolution.propose(scores)) is not None:
        scores[candidate] = float(evaluate(candidate))
    if not scores:
        raise InputError("No feasible architecture was found. Loosen what `feasible` accepts.")
    return ranked(scores)[0]
