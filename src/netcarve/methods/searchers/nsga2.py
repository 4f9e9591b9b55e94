"""NSGA-II (Deb et al., 2002): evolution towards the whole front of score against cost."""

import functools
import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from netcarve.methods.searchers.base import ATTEMPTS, Scores, Searcher, crossed, mutated
from netcarve.models.space import Values
from netcarve.space import Architecture

CROSSOVER = 0.9


def fronts(points: np.ndarray) -> np.ndarray:
    """Each row's front, from 0 for the undominated. Every column is minimised."""
    dominates: Any = (points[:, None] <= points).all(2) & (points[:, None] < points).any(2)
    front, left = np.zeros(len(points), int), np.ones(len(points), bool)
    while (left := left & dominates[left].any(0)).any():
        front += left
    return front


def crowding(points: np.ndarray) -> np.ndarray:
    """How far apart each row's neighbours in one front are. The ends are infinitely far."""
    distance = np.zeros(len(points))
    for column in points.T:
        order = np.argsort(column, kind="stable")
        order = order[np.isfinite(column[order])]
        if len(order) and (span := column[order[-1]] - column[order[0]]):
            distance[order[1:-1]] += (column[order[2:]] - column[order[:-2]]) / span
            distance[order[[0, -1]]] = math.inf
    return distance


class Nsga2(Searcher):
    """Raises the score and lowers `cost` together; without a `cost` it is an elitist genetic algorithm.

    Infeasible candidates are never scored, so the paper's ranking by violation has nothing to rank.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.generation = self.population = min(50, max(4, self.evaluations // 10))
        self._cost = functools.cache(self.cost or (lambda _: 0.0))

    def survivors(self, scores: Scores) -> list[tuple[Architecture, tuple[int, float]]]:
        """The population with each member's standing, lower being better, found by replaying every generation."""
        scored = list(scores)
        points = np.array([(-score, self._cost(architecture)) for architecture, score in scores.items()], float)
        points[~(points < math.inf).all(1)] = math.inf  # a failure must not survive for being cheap
        alive: list[tuple[tuple[int, float], int]] = []
        for start in range(0, len(scored), self.generation):
            pool = np.array([*(index for _, index in alive), *range(start, min(start + self.generation, len(scored)))])
            front, distance = fronts(points[pool]), np.zeros(len(pool))
            for level in np.unique(np.sort(front)[: self.population]):
                distance[front == level] = crowding(points[pool[front == level]])
            alive = sorted(zip(zip(front.tolist(), (-distance).tolist()), pool.tolist()))[: self.population]
        return [(scored[index], standing) for standing, index in alive]

    def candidates(self, scores: Scores, dice: random.Random) -> Iterator[Values]:
        if not scores:
            return
        alive = self.survivors(scores)

        def parent() -> Architecture:
            return min(dice.choices(alive, k=2), key=lambda member: member[1])[0]

        for _ in range(ATTEMPTS * self.generation):
            child = crossed(parent(), parent(), dice) if dice.random() < CROSSOVER else parent()
            yield mutated(child, self.options, 1 / max(1, len(self.options)), dice)
