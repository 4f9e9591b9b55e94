"""Regularized, or aging, evolution (Real et al., 2019)."""

import random
from collections.abc import Iterator
from typing import Any

from netcarve.methods.searchers.base import ATTEMPTS, Scores, Searcher, ranked
from netcarve.models.space import Values


class Aging(Searcher):
    """The population is the latest candidates, however good the older ones were. A child differs from the winner
    of a tournament in exactly one choice.

    Sizes grow with the budget, from NAS-Bench-201's 10 and 3 to the paper's 100 and 25. The paper may score an
    architecture again; here a repeat is drawn anew.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.population = min(100, max(10, self.evaluations // 10), max(2, self.evaluations // 2))
        self.tournament = max(3, self.population // 4)

    def candidates(self, scores: Scores, dice: random.Random) -> Iterator[Values]:
        free = [label for label, values in self.options.items() if len(values) > 1]
        if not free or len(scores) < (len(self.first) or self.population):
            return
        alive = list(scores.items())[-self.population :]
        for _ in range(ATTEMPTS * self.generation):
            parent = ranked(dict(dice.choices(alive, k=self.tournament)))[0]  # with replacement, as the authors draw
            label = dice.choice(free)
            yield {**parent, label: dice.choice([value for value in self.options[label] if value != parent[label]])}
