"""Runs a searcher on a table over many seeds, and measures how far it stays from the best."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from netcarve.bench.table import Table
from netcarve.errors import InputError
from netcarve.methods.searchers import Searcher
from netcarve.methods.searchers.running import explore
from netcarve.own_code import blamed
from netcarve.report.charts import line_chart
from netcarve.space import Architecture


def histories(
    searcher: type[Searcher], table: Table, allowed: Collection[Architecture], evaluations: int, seeds: Iterable[int]
) -> list[list[Architecture]]:
    """Run one search for each seed, and return the architectures that each scored, in order."""
    runs = []
    for seed in seeds:
        with blamed(f"The searcher {searcher.__name__}"):
            search = searcher(table.options, seed, evaluations, allowed.__contains__)
            runs.append(list(explore(search, table.validation.__getitem__)))
        if not runs[-1]:
            raise InputError(
                f"The searcher {searcher.__name__} met none of the {len(allowed):,} usable rows: they are too small "
                "a part of their space. Loosen the limits, or give a table with every architecture."
            )
    return runs


def summary(table: Table, allowed: Collection[Architecture], runs: Sequence[Sequence[Architecture]]) -> dict[str, Any]:
    """Average the runs. Regret is the best allowed accuracy less that of the pick, which validation alone decides."""
    best = max(table.validation[architecture] for architecture in allowed)
    best_test = max(table.test[architecture] for architecture in allowed)
    length = max(map(len, runs))
    scores = np.array([[table.validation[a] for a in run] + [-math.inf] * (length - len(run)) for run in runs])
    regrets = best - np.maximum.accumulate(scores, 1)
    tests = np.array([table.test[run[pick]] for run, pick in zip(runs, scores.argmax(1))])
    several = len(runs) > 1
    return {
        "regret": float(regrets[:, -1].mean()),
        "regret_error": float(regrets[:, -1].std(ddof=1) / math.sqrt(len(runs))) if several else None,
        "found_best": float((regrets[:, -1] == 0).mean()),
        "validation": float(scores.max(1).mean()),
        "test": float(tests.mean()),
        "test_std": float(tests.std(ddof=1)) if several else None,
        "test_regret": float((best_test - tests).mean()),
        "curve": regrets.mean(0).tolist(),
    }


def plot(summaries: Mapping[str, Mapping[str, Any]]) -> str:
    """Draw the mean regret against the number of evaluations, as SVG."""
    series = {name: list(enumerate(result["curve"], 1)) for name, result in summaries.items()}
    return line_chart(series, "Evaluations", "Mean regret", log_y=True)
