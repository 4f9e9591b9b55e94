"""From a table of measured blocks to the rates that predict any network."""

import dataclasses

import numpy as np

from netcarve.latency.tables import Table
from netcarve.limits.predictor import Predictor, work

HEADROOM = 0.93  # the share of a limit that a prediction may fill, if the winner is measured afterwards
_LANES = (1, 4, 8, 16)
_WHOLE_WEIGHT = 3  # how many single blocks a whole network counts for
_TOLERANCE = 0.05  # a larger relative error counts for less, as that of a disturbed measurement should
_REWEIGHTINGS = 4
_RIDGE = 1e-9  # some amounts of work always go together, and without this their rates would not be unique


def non_negative_fit(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the x with no negative entry for which a @ x is nearest to b."""
    from scipy.optimize import nnls  # slow to import

    columns = a.shape[1]
    penalty = np.sqrt(_RIDGE) * np.eye(columns)
    return nnls(np.vstack([a, penalty]), np.concatenate([b, np.zeros(columns)]), maxiter=30 * columns)[0]


def _fit(table: Table, lanes: int) -> tuple[float, Predictor]:
    """Fit relative errors by iteratively reweighted least squares. Return their weighted sum and the predictor."""
    amounts = [work(row.blocks, lanes) for row in table.rows]
    names = sorted({name for counts in amounts for name, amount in counts.items() if amount})
    relative = np.array([[counts[name] / row.ms for name in names] for counts, row in zip(amounts, table.rows)])
    norms = np.linalg.norm(relative, axis=0)
    base_weights = np.array([_WHOLE_WEIGHT if row.whole else 1 for row in table.rows], float)
    weights = base_weights
    for _ in range(_REWEIGHTINGS):
        scale = np.sqrt(weights)
        rates = non_negative_fit(relative / norms * scale[:, None], scale) / norms
        errors = np.abs(relative @ rates - 1)
        weights = base_weights / np.maximum(errors / _TOLERANCE, 1)
    rounded_rates = {name: float(f"{rate:.5g}") for name, rate in zip(names, rates) if rate}
    return float(base_weights @ errors), Predictor(lanes, rounded_rates, HEADROOM)


def fit_predictor(table: Table, winner_is_measured: bool = True) -> Predictor:
    """Return the predictor that fits a table best."""
    _, predictor = min((_fit(table, lanes) for lanes in _LANES), key=lambda fit: fit[0])
    if winner_is_measured:
        return predictor
    # No measurement will catch a slow winner, so allow for the worst underestimate among the table's whole networks.
    ratios = [predictor(row.blocks) / row.ms for row in table.rows if row.whole]
    headroom = max(0.5, min([0.9, *ratios]))
    return dataclasses.replace(predictor, headroom=round(headroom, 3))
