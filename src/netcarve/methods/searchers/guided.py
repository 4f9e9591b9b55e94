"""Bayesian optimisation: a Gaussian process chooses among variations of the best architectures so far."""

import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from netcarve.methods.scoreboard import Scores, ranked
from netcarve.methods.searchers.base import Searcher
from netcarve.methods.searchers.gaussian_process import Embedding, GaussianProcess
from netcarve.space import Architecture

PARENTS = 4
# The most of each that the Gaussian process chooses among.
NEIGHBOURS = 250
CHILDREN = 150
RANDOM = 30
BEST, LATEST = 120, 60  # its time is cubic in the number of scores that it learns from, so it sees only these
MAX_EXPLORATION = 8.0  # standard deviations


class Guided(Searcher):
    """Bayesian optimisation, which scores next the candidate whose rank has the highest upper confidence bound.

    It chooses among mutants and children of the four best architectures so far, and a few random ones. Uncertainty
    counts for less as the evaluations run out. The arguments are those of `Searcher`.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._sizes = np.array([len(values) for values in self.options.values()], int)
        self._indices = {label: {v: i for i, v in enumerate(values)} for label, values in self.options.items()}
        self._embed = Embedding(self.options)
        # The same candidates come up time after time, and `feasible` may be slow.
        self._cached_encode = functools.lru_cache(20_000)(self._encode)
        self._cached_if_feasible = functools.lru_cache(20_000)(self._if_feasible)

    def _encode(self, architecture: Architecture) -> np.ndarray:
        """Return an architecture as a row: the index of each label's value."""
        return np.array([indices.get(architecture.get(label), 0) for label, indices in self._indices.items()])

    def _decode(self, row: tuple[int, ...]) -> dict[str, Any]:
        return {label: values[index] for (label, values), index in zip(self.options.items(), row)}

    def _if_feasible(self, row: tuple[int, ...]) -> Architecture | None:
        architecture = self.canonical(self._decode(row))
        return architecture if self.feasible(architecture) else None

    def _pool(self, parents: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return rows to choose among: the parents with one choice changed, their mutated children, and random ones."""
        sizes = self._sizes
        ends = sizes.cumsum()  # the values of all the labels are numbered in one sequence
        changes = len(parents) * ends[-1]
        parent, value = np.divmod(rng.choice(changes, min(changes, NEIGHBOURS), replace=False), ends[-1])
        column = ends.searchsorted(value, "right")
        neighbours = parents[parent]
        neighbours[np.arange(len(column)), column] = value - (ends - sizes)[column]
        uniform = (rng.random((CHILDREN + RANDOM, len(sizes))) * sizes).astype(int)
        mothers, fathers = parents.take(rng.integers(len(parents), size=(2, CHILDREN)), 0)
        crosses = np.where(rng.random((CHILDREN, len(sizes))) < 0.5, mothers, fathers)
        children = np.where(rng.random((CHILDREN, len(sizes))) < 1.5 / len(sizes), uniform[:CHILDREN], crosses)
        return np.vstack([neighbours, children, uniform[CHILDREN:]])

    def candidates(self, scores: Scores, rng: random.Random) -> Iterator[dict[str, Any]]:
        degrees_of_freedom = int((self._sizes - 1).sum())
        warmup = len(self.first) or max(2, min(10, self.evaluations // 4))
        if not degrees_of_freedom or len(scores) < warmup:
            return
        observed = list(dict.fromkeys([*ranked(scores)[:BEST], *list(scores)[-LATEST:]]))
        rows = np.array([self._cached_encode(architecture) for architecture in observed])
        pool = self._pool(rows[:PARENTS], np.random.default_rng(rng.getrandbits(64)))
        process = GaussianProcess(self._embed(rows), np.array([scores[a] for a in observed]), self._embed(pool))
        # Exploring pays only while enough evaluations are left to use what it finds.
        exploration = min(MAX_EXPLORATION, 1 + 1.8 * max(0, self.evaluations - len(scores)) / degrees_of_freedom)
        for _ in range(self.generation):
            upper_bound = process.mean + exploration * np.sqrt(np.maximum(process.variance, 0))
            # Rounded, or the last bits of a sum would decide between equals.
            for index in np.argsort(-upper_bound.round(6), kind="stable"):
                row = tuple(pool[index].tolist())
                architecture = self._cached_if_feasible(row)
                if architecture is not None and architecture not in scores and architecture not in self.taken:
                    yield self._decode(row)
                    process.add_pending(index)
                    break
            else:
                return
