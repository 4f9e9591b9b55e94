"""What every searcher shares. By itself it is random search."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from netcarve.methods.scoreboard import Scores
from netcarve.models.space import Values
from netcarve.space import Architecture
from netcarve.space.architecture import plain_value
from netcarve.space.paths import Options, check

ATTEMPTS = 300  # draws for each candidate that is needed
MAX_ENUMERATED = 50_000  # a space up to this size is listed, to find the last candidates that draws miss


def mutated(parent: Values, options: Options, rate: float, dice: random.Random) -> dict[str, Any]:
    """Return a copy of `parent` in which some values are drawn anew.

    Args:
        parent: A value for each label.
        options: The allowed values of each label.
        rate: The probability that a label's value is drawn anew.
        dice: The random number generator.
    """
    return {label: dice.choice(values) if dice.random() < rate else parent[label] for label, values in options.items()}


def crossed(mother: Values, father: Values, dice: random.Random) -> dict[str, Any]:
    """Return a child that takes each value from `mother` or `father`, as the random number generator `dice` picks."""
    return {label: dice.choice((mother, father))[label] for label in mother}


class Searcher:
    """Random search, and the base class of all searchers. A subclass overrides `candidates`.

    What a searcher proposes is a function of the seed and the scores so far, so it resumes with no state of its own.

    Args:
        options: The allowed values of each label.
        seed: The seed of every random draw.
        evaluations: How many architectures the search expects to score. Populations are sized by it.
        feasible: Says whether an architecture may be proposed. By default any may.
        canonical: Maps all the values that build one network to one architecture, so that it is scored only once.
        cost: A second objective, to be kept low, for the searchers that can weigh two.
    """

    generation = 1  # how many candidates it proposes before it needs their scores
    first: Sequence[Architecture] = ()  # what to start with, in place of random architectures

    def __init__(
        self,
        options: Options,
        seed: int = 0,
        evaluations: int = 100,
        feasible: Callable[[Architecture], bool] | None = None,
        canonical: Callable[[Values], Architecture] = Architecture,
        cost: Callable[[Architecture], float] | None = None,
    ) -> None:
        self.options = {
            str(label): list(dict.fromkeys(plain_value(value, label) for value in values))
            for label, values in options.items()
        }
        self.seed = seed
        self.evaluations = evaluations
        self.feasible = feasible or (lambda _: True)
        self.canonical = canonical
        self.cost = cost
        self.taken: list[Architecture] = []  # the generation that is being proposed, so far

    def candidates(self, scores: Scores, dice: random.Random) -> Iterable[Values]:
        """Yield what to try next, as a value for each label, with the most promising first.

        Candidates that are scored already or not feasible are passed over, and random ones fill the generation up.

        Args:
            scores: Each architecture's score, in the order of scoring. Higher is better.
            dice: A seeded random number generator. Take all randomness from it, and the search resumes exactly.
                It is passed by position, so an override may give it another name.
        """
        return ()

    def propose(self, scores: Scores) -> list[Architecture]:
        """Return the next generation, or as much of it as can still be found, given the `scores` so far."""
        self.taken = []
        infeasible = set()
        for values in self._all_candidates(scores):
            check(self.options, values)
            architecture = self.canonical(values)
            if architecture in scores or architecture in self.taken or architecture in infeasible:
                continue
            if self.feasible(architecture):
                self.taken.append(architecture)
            else:
                infeasible.add(architecture)
            if len(self.taken) == self.generation:
                break
        return self.taken

    def _all_candidates(self, scores: Scores) -> Iterator[Values]:
        """Yield `first`, the subclass's candidates, random ones, and then all of a small space."""
        rng = random.Random(f"{self.seed} {len(scores)}")
        size = math.prod(map(len, self.options.values()))
        draws = min(ATTEMPTS * self.generation, 4 * size)
        candidates = itertools.islice(self.candidates(scores, rng), 10 * draws)
        yield from itertools.chain(self.first, candidates)
        for _ in range(draws if scores else 10 * draws):
            yield {label: rng.choice(values) for label, values in self.options.items()}
        if size <= MAX_ENUMERATED:
            for values in itertools.product(*self.options.values()):
                yield dict(zip(self.options, values))
