"""The evolution of Single Path One-Shot (Guo et al., 2020)."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

from netcarve.methods.scoreboard import Scores, ranked
from netcarve.methods.searchers.base import Searcher, crossed, mutated
from netcarve.models.space import Values


class Generations(Searcher):
    """Evolution in generations: half of each are mutants, and half are children, of the best of all time.

    The paper's 50 to a generation, 10 parents and 1,050 evaluations shrink together under a smaller budget.
    The arguments are those of `Searcher`.
    """

    mutation: float | None = None  # each choice's probability; by default 0.1, or more in a space of few choices

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.generation = min(50, max(6, self.evaluations // 6))
        self.parents = max(2, self.generation // 5)
        self.mutants = self.generation // 2
        self.children = self.generation - self.mutants

    def candidates(self, scores: Scores, rng: random.Random) -> Iterator[Values]:
        best = ranked(scores)[: self.parents]
        if not best:
            return
        rate = max(0.1, 1 / max(1, len(self.options))) if self.mutation is None else self.mutation
        for _ in self._attempts(self.mutants):
            yield mutated(rng.choice(best), self.options, rate, rng)
        for _ in self._attempts(self.children):
            yield crossed(rng.choice(best), rng.choice(best), rng)

    def _attempts(self, quota: int) -> Iterator[int]:
        """Count until `quota` more candidates are taken, or ten times as many have been tried."""
        target = len(self.taken) + quota
        return itertools.takewhile(lambda _: len(self.taken) < target, range(10 * quota))
