"""Scores a real search by a table of true accuracies: its pick, and how well it ranks the space."""

import math
import random
from typing import Any

from netcarve.bench.table import Table
from netcarve.errors import InputError
from netcarve.job import statistics
from netcarve.job.reopening import reopened
from netcarve.job.request import whole_number
from netcarve.job.run import Run
from netcarve.space import Architecture


def against_table(run: str, table: Table, data: str | None, samples: int) -> dict[str, Any]:
    """The pick is placed among the networks within the run's limits, and the ranking is of the whole space."""
    finished, samples = Run(run), whole_number(samples, "--samples", 0)
    pick = Architecture({label: finished.architecture.get(label) for label in table.options})
    if finished.result["space"] != table.space or pick not in table.test:
        raise InputError(
            f"The pick of {run}, in the {finished.result['space']} space, is not in that table. Give the table of its "
            "space, or search with --space nb201 or --space macro."
        )
    with reopened(finished, data, "auto", {}) as search:
        space = search.space
        within = [one for one in table.test if space.meter.fits(one)]
        distinct = [one for one in table.test if space.canonical(one) == one]
        drawn = random.Random(0).sample(distinct, min(samples, len(distinct)))
        scores = [search.judge.opinion(one)["score"] for one in drawn]
        macs = [space.cost(space.resolve(one)).macs for one in drawn]
        largest = max(within, key=lambda one: space.cost(space.resolve(one)).macs)
    truth, rivals = [table.test[one] for one in drawn], [table.test[one] for one in within]
    tau = statistics.kendall([-math.inf if math.isnan(score) else score for score in scores], truth)
    return {
        "method": finished.result["method"],
        "code": finished.result["code"],
        "accuracy": table.test[pick],
        "networks": len(within),
        "better": sum(accuracy > table.test[pick] for accuracy in rivals) / len(rivals),
        "best": max(rivals),
        "random": sum(rivals) / len(rivals),
        "largest": table.test[largest],
        "samples": len(drawn),
        "tau": tau,
        "tau_interval": None if tau is None else statistics.kendall_interval(tau, len(drawn)),
        "macs_tau": statistics.kendall(macs, truth),
    }
