"""Regularized, or aging, evolution (Real et al., 2019)."""

import random
from collections.abc import Iterator
from typing import Any

from netcarve.methods.scoreboard import Scores, ranked
from netcarve.methods.searchers.base import ATTEMPTS, Searcher
from netcarve.models.space import Values


class Aging(Searcher):
    """Aging evolution: a child differs in exactly one choice from the winner of a tournament.

    The population is the latest candidates, however good the older ones were. It and the tournament grow with
    `evaluations`, from NAS-Bench-201's 10 and 3 to the paper's 100 and 25. The paper may score an architecture
    again; here a repeat is drawn anew. The arguments are those of `Searcher`.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.population = min(100, max(10, self.evaluations // 10), max(2, self.evaluations // 2))
        self.tournament = max(3, self.population // 4)

    def candidates(self, scores: Scores, rng: random.Random) -> Iterator[Values]:
        mutable = [label for label, values in self.options.items() if len(values) > 1]
        if not mutable or len(scores) < (len(self.first) or self.population):
            return
        population = list(scores.items())[-self.population :]
        for _ in range(ATTEMPTS * self.generation):
            parent = ranked(dict(rng.choices(population, k=self.tournament)))[0]  # with replacement, as in the paper
            label = rng.choice(mutable)
            yield {**parent, label: rng.choice([value for value in self.options[label] if value != parent[label]])}
