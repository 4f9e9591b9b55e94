"""A greedy evolution, one child at a time."""

import random
from collections.abc import Iterator

from netcarve.methods.scoreboard import Scores, ranked
from netcarve.methods.searchers.base import ATTEMPTS, Searcher, crossed, mutated
from netcarve.models.space import Values


class Evolution(Searcher):
    """Greedy evolution: after some random candidates, each next one is a mutant or a child of the best four.

    The arguments are those of `Searcher`.
    """

    PARENTS = 4

    def candidates(self, scores: Scores, rng: random.Random) -> Iterator[Values]:
        warmup = len(self.first) or max(2, min(20, self.evaluations // 6))
        if len(scores) < warmup:
            return
        parents = ranked(scores)[: self.PARENTS]
        for _ in range(ATTEMPTS):
            rank = min(rng.randrange(len(parents)), rng.randrange(len(parents)))  # a tournament of two
            child: Values = parents[rank]
            if rng.random() < 0.5:
                child = crossed(child, rng.choice(parents), rng)
            yield mutated(child, self.options, 1.5 / max(1, len(self.options)), rng)
