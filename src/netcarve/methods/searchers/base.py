"""What every searcher shares. By itself it is random search."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from netcarve.models.space import Values
from netcarve.space import Architecture
from netcarve.space.architecture import plain_value
from netcarve.space.paths import Options, check

ATTEMPTS = 300
LISTABLE = 50_000  # a space up to this size is listed, to find the last candidates that draws miss
Scores = Mapping[Architecture, float]


def ranked(scores: Scores) -> list[Architecture]:
    """Best first."""
    return [a for a, _ in sorted(scores.items(), key=lambda item: math.inf if math.isnan(item[1]) else -item[1])]


def mutated(parent: Values, options: Options, rate: float, dice: random.Random) -> dict[str, Any]:
    return {label: dice.choice(values) if dice.random() < rate else parent[label] for label, values in options.items()}


def crossed(mother: Values, father: Values, dice: random.Random) -> dict[str, Any]:
    return {label: dice.choice((mother, father))[label] for label in mother}


class Searcher:
    """Random search. A subclass overrides `candidates`.

    What it proposes is a function of the seed and the scores so far, so it resumes with no state of its own.
    """

    generation = 1  # how many candidates it proposes before it needs their scores
    first: Sequence[Architecture] = ()  # to begin with, in place of random ones

    def __init__(
        self,
        options: Options,
        seed: int = 0,
        evaluations: int = 100,
        feasible: Callable[[Architecture], bool] | None = None,
        canonical: Callable[[Values], Architecture] = Architecture,
        cost: Callable[[Architecture], float] | None = None,
    ) -> None:
        """`cost` is a second objective, to be kept low, for the searchers that can weigh two."""
        self.options = {
            str(label): list(dict.fromkeys(plain_value(value, label) for value in values))
            for label, values in options.items()
        }
        self.seed, self.evaluations, self.cost = seed, evaluations, cost
        self.canonical, self.feasible = canonical, feasible or (lambda _: True)
        self.taken: list[Architecture] = []  # for the generation that is being proposed

    def candidates(self, scores: Scores, dice: random.Random) -> Iterable[Values]:
        """What to try next, most wanted first. Those that are scored or not feasible are passed over, and random
        ones fill the generation up. `scores` is in the order of scoring; higher is better.
        """
        return ()

    def propose(self, scores: Scores) -> list[Architecture]:
        """The next generation, or as much of it as can still be found."""
        dice, self.taken = random.Random(f"{self.seed} {len(scores)}"), []
        size = math.prod(map(len, self.options.values()))
        small, draws = size <= LISTABLE, min(ATTEMPTS * self.generation, 4 * size)
        sources = itertools.chain(
            self.first,
            itertools.islice(self.candidates(scores, dice), 10 * draws),
            ({k: dice.choice(v) for k, v in self.options.items()} for _ in range(draws * (1 if scores else 10))),
            (dict(zip(self.options, values)) for values in itertools.product(*self.options.values())) if small else (),
        )
        refused = set()
        for values in sources:
            check(self.options, values)
            if (new := self.canonical(values)) in scores or new in self.taken or new in refused:
                continue
            self.taken.append(new) if self.feasible(new) else refused.add(new)
            if len(self.taken) == self.generation:
                break
        return self.taken
