"""Bayesian optimisation: a learned predictor chooses among the relatives of the best so far."""

import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from netcarve.methods.searchers.base import Scores, Searcher, ranked
from netcarve.methods.searchers.predictor import Embedding, Prediction
from netcarve.space import Architecture

PARENTS = 4
NEIGHBOURS, CHILDREN, STRANGERS = 250, 150, 30  # the most of each that the predictor chooses among
BEST, LATEST = 120, 60  # the predictor's time is cubic in what it learns from, so it sees only these
MOST_DARING = 8.0  # standard deviations


class Guided(Searcher):
    """Scores next the candidate whose predicted rank, plus some multiple of the doubt in it, is highest."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._sizes = np.array([len(values) for values in self.options.values()], int)
        self._indices = {label: {v: i for i, v in enumerate(values)} for label, values in self.options.items()}
        self._embed = Embedding(self.options)
        # The same candidates come up time after time, and `feasible` may be slow.
        self._row, self._network = (functools.lru_cache(20_000)(f) for f in (self._row_of, self._network_of))

    def _row_of(self, architecture: Architecture) -> np.ndarray:
        return np.array([indices.get(architecture.get(label), 0) for label, indices in self._indices.items()])

    def _values(self, row: tuple[int, ...]) -> dict[str, Any]:
        return {label: values[index] for (label, values), index in zip(self.options.items(), row)}

    def _network_of(self, row: tuple[int, ...]) -> Architecture | None:
        network = self.canonical(self._values(row))
        return network if self.feasible(network) else None

    def _pool(self, parents: np.ndarray, dice: np.random.Generator) -> np.ndarray:
        """The parents with one choice changed, their mutated children, and a few random rows."""
        sizes, ends = self._sizes, self._sizes.cumsum()
        changes = len(parents) * ends[-1]
        parent, change = np.divmod(dice.choice(changes, min(changes, NEIGHBOURS), replace=False), ends[-1])
        neighbours, column = parents[parent], ends.searchsorted(change, "right")
        neighbours[np.arange(len(column)), column] = change - (ends - sizes)[column]
        drawn = (dice.random((CHILDREN + STRANGERS, len(sizes))) * sizes).astype(int)
        mothers, fathers = parents.take(dice.integers(len(parents), size=(2, CHILDREN)), 0)
        crosses = np.where(dice.random((CHILDREN, len(sizes))) < 0.5, mothers, fathers)
        children = np.where(dice.random((CHILDREN, len(sizes))) < 1.5 / len(sizes), drawn[:CHILDREN], crosses)
        return np.vstack([neighbours, children, drawn[CHILDREN:]])

    def candidates(self, scores: Scores, dice: random.Random) -> Iterator[dict[str, Any]]:
        freedom = int((self._sizes - 1).sum())
        if not freedom or len(scores) < (len(self.first) or max(2, min(10, self.evaluations // 4))):
            return
        known = list(dict.fromkeys([*ranked(scores)[:BEST], *list(scores)[-LATEST:]]))
        rows = np.array([*map(self._row, known)])
        pool = self._pool(rows[:PARENTS], np.random.default_rng(dice.getrandbits(64)))
        prediction = Prediction(self._embed(rows), np.array([scores[a] for a in known]), self._embed(pool))
        # Doubt is worth settling only while enough evaluations are left to use the answer.
        daring = min(MOST_DARING, 1 + 1.8 * max(0, self.evaluations - len(scores)) / freedom)
        for _ in range(self.generation):
            hope = prediction.mean + daring * np.sqrt(np.maximum(prediction.variance, 0))
            # Rounded, or the last bits of a sum would decide between equals.
            for index in np.argsort(-hope.round(6), kind="stable"):
                network = self._network(row := tuple(pool[index].tolist()))
                if network is not None and network not in scores and network not in self.taken:
                    yield self._values(row)
                    prediction.expect(index)
                    break
            else:
                return
