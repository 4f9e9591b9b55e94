"""NSGA-II (Deb et al., 2002): evolution towards the whole front of score against cost."""

import functools
import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from netcarve.methods.scoreboard import Scores
from netcarve.methods.searchers.base import ATTEMPTS, Searcher, crossed, mutated
from netcarve.models.space import Values
from netcarve.space import Architecture

CROSSOVER_RATE = 0.9
Standing = tuple[int, float]  # a front, and minus the crowding distance in it: lower is better


def fronts(points: np.ndarray) -> np.ndarray:
    """Return each row's front, from 0 for the undominated. Every column is minimised."""
    dominates: Any = (points[:, None] <= points).all(2) & (points[:, None] < points).any(2)
    front = np.zeros(len(points), int)
    remaining = np.ones(len(points), bool)
    while remaining.any():
        remaining &= dominates[remaining].any(0)
        front[remaining] += 1
    return front


def crowding(points: np.ndarray) -> np.ndarray:
    """Return how far apart each row's neighbours in one front are. The ends are infinitely far."""
    distance = np.zeros(len(points))
    for column in points.T:
        order = np.argsort(column, kind="stable")
        order = order[np.isfinite(column[order])]
        span = column[order[-1]] - column[order[0]] if len(order) else 0
        if span:
            distance[order[1:-1]] += (column[order[2:]] - column[order[:-2]]) / span
            distance[order[[0, -1]]] = math.inf
    return distance


class Nsga2(Searcher):
    """NSGA-II raises the score and lowers `cost` together. Without a `cost` it is an elitist genetic algorithm.

    Infeasible candidates are never scored, so the paper's ranking by violation has nothing to rank.
    The arguments are those of `Searcher`.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.generation = self.population = min(50, max(4, self.evaluations // 10))
        self._cost = functools.cache(self.cost or (lambda _: 0.0))

    def survivors(self, scores: Scores) -> list[tuple[Architecture, Standing]]:
        """Return the population, with each member's standing, by replaying every generation of `scores`."""
        scored = list(scores)
        points = np.array([(-score, self._cost(architecture)) for architecture, score in scores.items()], float)
        points[~(points < math.inf).all(1)] = math.inf  # a failure must not survive for being cheap
        population: list[tuple[Standing, int]] = []
        for start in range(0, len(scored), self.generation):
            newcomers = range(start, min(start + self.generation, len(scored)))
            pool = np.array([*(index for _, index in population), *newcomers])
            front = fronts(points[pool])
            distance = np.zeros(len(pool))
            for level in np.unique(np.sort(front)[: self.population]):
                distance[front == level] = crowding(points[pool[front == level]])
            standings = zip(front.tolist(), (-distance).tolist())
            population = sorted(zip(standings, pool.tolist()))[: self.population]
        return [(scored[index], standing) for standing, index in population]

    def candidates(self, scores: Scores, rng: random.Random) -> Iterator[Values]:
        if not scores:
            return
        population = self.survivors(scores)

        def tournament() -> Architecture:
            return min(rng.choices(population, k=2), key=lambda member: member[1])[0]

        for _ in range(ATTEMPTS * self.generation):
            child = crossed(tournament(), tournament(), rng) if rng.random() < CROSSOVER_RATE else tournament()
            yield mutated(child, self.options, 1 / max(1, len(self.options)), rng)
