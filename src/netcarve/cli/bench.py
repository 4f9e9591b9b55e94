"""netcarve bench: scores searchers, or a finished run, against a table of true accuracies."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from netcarve.cli import options as o
from netcarve.cli.running import show
from netcarve.display import text
from netcarve.errors import InputError


def bench(
    table: Annotated[str, Argument(metavar="TABLE", help="A .csv or .csv.gz of accuracies, such as NAS-Bench-201's.")],
    searcher: Annotated[
        list[str] | None, Option(metavar="NAME", help="A name or FILE.py:CLASS; repeatable. By default, all built in.")
    ] = None,
    dataset: Annotated[
        str | None, Option(metavar="NAME", help="Of the table's data sets; by default its first.")
    ] = None,
    evaluations: Annotated[int, Option(metavar="N", help="Architectures that one search may look up.")] = 100,
    seeds: Annotated[int, Option(metavar="N", help="Searches to average over.")] = 50,
    max_macs: o.MaxMacs = None,
    max_params: o.MaxParams = None,
    max_latency: Annotated[str | None, Option(metavar="20ms", help="Hard limit on --latency-table's figure.")] = None,
    latency_table: Annotated[str | None, Option(metavar="PATH", help="Milliseconds, a column for each device.")] = None,
    device: Annotated[str | None, Option(metavar="NAME", help="A column of --latency-table, such as raspi4.")] = None,
    out: Annotated[str | None, Option(metavar="FILE.svg", help="Plot regret against evaluations.")] = None,
    run: Annotated[str | None, Option("--run", metavar="RUN", help="Score this run in place of searchers.")] = None,
    data: Annotated[str | None, Option(metavar="PATH", help="With --run: its data, if that has moved.")] = None,
    samples: Annotated[int, Option(metavar="N", help="With --run: architectures to rank with its supernet.")] = 200,
    as_json: o.Json = False,
) -> None:
    """Score searchers, or a run, against a table of true accuracies."""
    for flag, count in (("--evaluations", evaluations), ("--seeds", seeds)):
        if count < 1:
            raise InputError(f"{flag} is {count}, but must be at least 1.")
    if run is not None:
        if searcher or max_macs or max_params or max_latency or latency_table or device or out:
            raise InputError("--run scores a finished run as it is. Leave out --searcher, --out and the limits.")
        return _score_run(run, table, dataset, data, samples, as_json)
    if data is not None:
        raise InputError("--data is for --run. Add that, or choose among the table's data sets with --dataset.")
    if (latency_table or device) and not max_latency:
        raise InputError("--latency-table and --device serve a limit. Add --max-latency, or leave them out.")
    plot_path = None if out is None else _plot_path(out)

    from netcarve.bench import regret
    from netcarve.bench.limits import within
    from netcarve.bench.table import read_latency, read_table
    from netcarve.files import write_bytes
    from netcarve.methods.searchers import SEARCHERS
    from netcarve.methods.searchers.running import searcher_class

    entrants = {name: searcher_class(name) for name in searcher or SEARCHERS}
    truth = read_table(table, dataset)
    latency = read_latency(latency_table, device, truth) if latency_table else None
    allowed = within(truth, max_macs, max_params, max_latency, latency)
    results = {
        name: regret.summary(truth, allowed, regret.histories(entrant, truth, allowed, evaluations, range(seeds)))
        for name, entrant in entrants.items()
    }
    facts = {
        "table": table,
        "space": truth.space,
        "dataset": truth.dataset,
        "architectures": len(truth.test),
        "feasible": len(allowed),
        "evaluations": min(evaluations, len(allowed)),
        "seeds": seeds,
        "best": {"validation": max(truth.validation[a] for a in allowed), "test": max(truth.test[a] for a in allowed)},
        "notes": truth.notes,
        "searchers": results,
    }
    print(json.dumps(facts, indent=2)) if as_json else show(_lines(facts))
    if plot_path:
        write_bytes(plot_path, regret.plot({os.path.basename(name): results[name] for name in results}).encode())
        show([] if as_json else ["", f"The plot is in {plot_path}."])
    return None


def _plot_path(out: str) -> Path:
    path = Path(os.path.expanduser(out))
    if path.is_dir() or not path.suffix:
        return path / "regret.svg"
    if path.suffix.lower() != ".svg":
        raise InputError(f"--out is {out!r}, but the plot is SVG. Give a name that ends in .svg, or a folder.")
    return path


def _score_run(run: str, table: str, dataset: str | None, data: str | None, samples: int, as_json: bool) -> None:
    from netcarve.bench.table import read_table
    from netcarve.display import checks
    from netcarve.job import ranking

    facts = ranking.against_table(run, read_table(table, dataset), data, samples)
    print(json.dumps(facts, indent=2)) if as_json else show(checks.against_table(facts))


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    def spread(mean: float, by: float | None) -> str:
        return f"{mean:.3f}" if by is None else f"{mean:.3f} ± {by:.3f}"

    limited = f", {facts['feasible']:,} within the limits" if facts["feasible"] < facts["architectures"] else ""
    yield from text.labelled(
        [
            ("Table", ", ".join(filter(None, [facts["table"], facts["space"], facts["dataset"]]))),
            ("Networks", f"{facts['architectures']:,}{limited}"),
            ("Best", f"{facts['best']['validation']:.3f} validation, {facts['best']['test']:.3f} test"),
            ("Searches", f"{facts['seeds']:,} for each searcher, of {facts['evaluations']:,} evaluations"),
            *(("Note", note) for note in facts["notes"]),
        ]
    )
    rows = [
        (spread(r["regret"], r["regret_error"]), f"{r['found_best']:.0%}", spread(r["test"], r["test_std"]), name)
        for name, r in sorted(facts["searchers"].items(), key=lambda item: item[1]["regret"])
    ]
    yield ""
    yield from text.table([("Regret ± error", "Found best", "Test ± spread", "Searcher"), *rows])
