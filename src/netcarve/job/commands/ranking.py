"""Scores a real search by a table of true accuracies: its pick, and how well it ranks the space."""

import math
import random
from typing import Any

from netcarve.bench.table import Table
from netcarve.errors import InputError
from netcarve.flags import whole_number
from netcarve.job import statistics
from netcarve.job.reopening import reopen_search
from netcarve.job.run import Run
from netcarve.space import Architecture


def against_table(run: str, table: Table, data: str | None, samples: int) -> dict[str, Any]:
    """Place the pick among the networks within the run's limits, and rank `samples` networks of the whole space."""
    finished = Run(run)
    samples = whole_number(samples, "--samples", 0)
    pick = Architecture({label: finished.architecture.get(label) for label in table.options})
    if finished.result["space"] != table.space or pick not in table.test:
        raise InputError(
            f"The pick of {run}, in the {finished.result['space']} space, is not in that table. Give the table of its "
            "space, or search with --space nb201 or --space macro."
        )
    with reopen_search(finished, data, "auto", {}) as search:
        space = search.method.space

        def macs(candidate: Architecture) -> int:
            return space.cost(space.resolve(candidate)).macs

        feasible = [candidate for candidate in table.test if space.meter.fits(candidate)]
        distinct = [candidate for candidate in table.test if space.canonical(candidate) == candidate]
        drawn = random.Random(0).sample(distinct, min(samples, len(distinct)))
        scores = [search.rate(candidate)["score"] for candidate in drawn]
        drawn_macs = [macs(candidate) for candidate in drawn]
        largest = max(feasible, key=macs)
    true_accuracies = [table.test[candidate] for candidate in drawn]
    rivals = [table.test[candidate] for candidate in feasible]
    tau = statistics.kendall([-math.inf if math.isnan(score) else score for score in scores], true_accuracies)
    return {
        "method": finished.result["method"],
        "code": finished.result["code"],
        "accuracy": table.test[pick],
        "networks": len(feasible),
        "better": sum(accuracy > table.test[pick] for accuracy in rivals) / len(rivals),
        "best": max(rivals),
        "random": sum(rivals) / len(rivals),
        "largest": table.test[largest],
        "samples": len(drawn),
        "tau": tau,
        "tau_interval": None if tau is None else statistics.kendall_interval(tau, len(drawn)),
        "macs_tau": statistics.kendall(drawn_macs, true_accuracies),
    }
