"""netcarve bench: scores searchers against a table of true accuracies."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from netcarve.bench import regret
from netcarve.bench.table import Table
from netcarve.errors import InputError
from netcarve.files import write_bytes
from netcarve.flags import AnyPath
from netcarve.methods.searchers import SEARCHERS, Searcher
from netcarve.methods.searchers.running import searcher_class
from netcarve.space import Architecture


def searcher_classes(searchers: Any) -> dict[str, type[Searcher]]:
    """Return the classes by name, from one searcher or several. None stands for all that are built in."""
    if isinstance(searchers, str | type):
        searchers = [searchers]
    return {getattr(item, "__name__", item): searcher_class(item) for item in searchers or SEARCHERS}


def score_searchers(
    searchers: Mapping[str, type[Searcher]], table: Table, allowed: set[Architecture], evaluations: int, seeds: int
) -> dict[str, Any]:
    """Run each searcher over the `allowed` rows once for each seed, and return what `bench --json` prints."""
    return {
        "space": table.space,
        "dataset": table.dataset,
        "architectures": len(table.test),
        "feasible": len(allowed),
        "evaluations": min(evaluations, len(allowed)),
        "seeds": seeds,
        "best": {"validation": max(table.validation[a] for a in allowed), "test": max(table.test[a] for a in allowed)},
        "notes": table.notes,
        "searchers": {
            name: regret.summary(table, allowed, regret.histories(searcher, table, allowed, evaluations, range(seeds)))
            for name, searcher in searchers.items()
        },
    }


def plot_path(out: AnyPath) -> Path:
    path = Path(os.path.expanduser(out))
    if path.is_dir() or not path.suffix:
        return path / "regret.svg"
    if path.suffix.lower() != ".svg":
        raise InputError(f"--out is {str(out)!r}, but the plot is SVG. Give a name that ends in .svg, or a folder.")
    return path


def write_plot(path: Path, facts: dict[str, Any]) -> None:
    results = {os.path.basename(name): result for name, result in facts["searchers"].items()}
    write_bytes(path, regret.plot(results).encode())
