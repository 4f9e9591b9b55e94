"""A greedy evolution, one child at a time."""

import random
from collections.abc import Iterator

from netcarve.methods.searchers.base import ATTEMPTS, Scores, Searcher, crossed, mutated, ranked
from netcarve.models.space import Values


class Evolution(Searcher):
    """After some random candidates, each next one is a child of the best so far."""

    PARENTS = 4

    def candidates(self, scores: Scores, dice: random.Random) -> Iterator[Values]:
        if len(scores) < (len(self.first) or max(2, min(20, self.evaluations // 6))):
            return
        parents = ranked(scores)[: self.PARENTS]
        for _ in range(ATTEMPTS):
            child: Values = parents[min(dice.randrange(len(parents)), dice.randrange(len(parents)))]
            if dice.random() < 0.5:
                child = crossed(child, dice.choice(parents), dice)
            yield mutated(child, self.options, 1.5 / max(1, len(self.options)), dice)
