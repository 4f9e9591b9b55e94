"""FairNAS (Chu et al., 2021): every step trains every candidate of every choice, and NSGA-II searches."""

import random
from collections.abc import Iterator

from netcarve.data.batches import Batch
from netcarve.methods.oneshot.several_paths import SeveralPaths
from netcarve.methods.searchers import Nsga2
from netcarve.models.space import Values

_MOST_PATHS = 8  # of a step. A choice of more values, such as the inputs of a node, is fair only on average.


class FairNas(SeveralPaths):
    searcher = Nsga2

    @classmethod
    def passes(cls, options: Values) -> float:
        return 4

    def passes_over(self, batch: Batch, dice: random.Random) -> Iterator[tuple[Values, Batch]]:
        """A choice of fewer values than there are paths deals further shuffled decks."""
        count = min(max(map(len, self.choices.values())), _MOST_PATHS)
        decks = {
            label: [value for _ in range(-(-count // len(values))) for value in dice.sample(values, len(values))]
            for label, values in self.choices.items()
        }
        for turn in range(count):
            yield {label: deck[turn] for label, deck in decks.items()}, batch
