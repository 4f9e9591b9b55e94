"""From a table of measured blocks to the rates that predict any network."""

import dataclasses

import numpy as np

from netcarve.latency.tables import Table
from netcarve.limits.predictor import Predictor, work

HEADROOM = 0.93  # where the winner is measured afterwards
_LANES = (1, 4, 8, 16)
_WHOLE = 3  # how many single blocks a whole network counts for
_TOLERANCE = 0.05  # a larger relative error counts for less, as that of a disturbed measurement should


def non_negative_fit(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The least squares with no negative weight, by Lawson and Hanson's active set."""
    x, free = np.zeros(a.shape[1]), np.zeros(a.shape[1], bool)
    gram, moments = a.T @ a + 1e-9 * np.eye(len(x)), a.T @ b
    for _ in range(3 * len(x)):
        slopes = np.where(free, 0, moments - gram @ x)
        if slopes.max() < 1e-8:
            break
        free[slopes.argmax()] = True
        while True:
            goal = np.zeros_like(x)
            goal[free] = np.linalg.solve(gram[np.ix_(free, free)], moments[free])
            if not (blocked := free & (goal <= 0)).any():
                break
            x += (goal - x) * (x[blocked] / (x[blocked] - goal[blocked] + 1e-30)).min()
            free &= x > 1e-12
        x = goal
    return x


def _fit(table: Table, lanes: int) -> tuple[float, Predictor]:
    amounts = [work(row.blocks, lanes) for row in table.rows]
    names = sorted({name for counts in amounts for name, amount in counts.items() if amount})
    relative = np.array([[counts[name] / row.ms for name in names] for counts, row in zip(amounts, table.rows)])
    norms = np.linalg.norm(relative, axis=0)
    trust = usual = np.array([_WHOLE if row.whole else 1 for row in table.rows], float)
    for _ in range(4):
        rates = non_negative_fit(relative / norms * np.sqrt(trust)[:, None], np.sqrt(trust)) / norms
        errors = np.abs(relative @ rates - 1)
        trust = usual / np.maximum(errors / _TOLERANCE, 1)
    kept = {name: float(f"{rate:.5g}") for name, rate in zip(names, rates) if rate}
    return float(usual @ errors), Predictor(lanes, kept, HEADROOM)


def fitted(table: Table, confirmed: bool = True) -> Predictor:
    """Where no winner can be `confirmed`, it leaves room for its worst miss among the table's whole networks."""
    predictor = min((_fit(table, lanes) for lanes in _LANES), key=lambda fit: fit[0])[1]
    if confirmed:
        return predictor
    shares = [predictor(row.blocks) / row.ms for row in table.rows if row.whole]
    return dataclasses.replace(predictor, headroom=round(max(0.5, min([0.9, *shares])), 3))
