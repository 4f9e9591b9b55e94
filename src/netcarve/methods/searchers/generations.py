"""The evolution of Single Path One-Shot (Guo et al., 2020)."""

import random
from collections.abc import Iterator
from typing import Any

from netcarve.methods.searchers.base import Scores, Searcher, crossed, mutated, ranked
from netcarve.models.space import Values


class Generations(Searcher):
    """Half of a generation are mutants and half are children of the best of all time.

    The paper's 50 to a generation, 10 parents and 1,050 evaluations shrink together under a smaller budget.
    """

    mutation: float | None = None  # the chance of each choice; by default 0.1, or more in a space of few choices

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.generation = min(50, max(6, self.evaluations // 6))
        self.parents, self.mutants = max(2, self.generation // 5), self.generation // 2
        self.children = self.generation - self.mutants

    def candidates(self, scores: Scores, dice: random.Random) -> Iterator[Values]:
        if not (best := ranked(scores)[: self.parents]):
            return
        rate = max(0.1, 1 / max(1, len(self.options))) if self.mutation is None else self.mutation
        for quota, make in (
            (self.mutants, lambda: mutated(dice.choice(best), self.options, rate, dice)),
            (self.children, lambda: crossed(dice.choice(best), dice.choice(best), dice)),
        ):
            enough = len(self.taken) + quota
            for _ in range(10 * quota):
                if len(self.taken) < enough:
                    yield make()
