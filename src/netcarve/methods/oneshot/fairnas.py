"""FairNAS (Chu et al., 2021): every step trains every candidate of every choice, and NSGA-II searches."""

import math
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

    def paths_of_step(self, batch: Batch, rng: random.Random) -> Iterator[tuple[Values, Batch]]:
        count = min(max(map(len, self.choices.values())), _MOST_PATHS)
        turns: dict[str, list] = {label: [] for label in self.choices}
        for label, values in self.choices.items():
            for _ in range(math.ceil(count / len(values))):  # a choice of few values goes round again
                turns[label] += rng.sample(values, len(values))
        for turn in range(count):
            yield {label: values[turn] for label, values in turns.items()}, batch
