"""netcarve bench: scores searchers, or a finished run, against a table of true accuracies."""

from typing import Annotated

from typer import Argument, Option

import netcarve
from netcarve.cli import options as o
from netcarve.display.text import show_json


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
    arguments = dict(locals())
    del arguments["as_json"]
    facts = netcarve.benchmark(**arguments, progress=not as_json)
    if as_json:
        show_json(facts)
