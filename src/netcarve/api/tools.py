"""The functions that measure a machine or a searcher."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from netcarve.api.run import Run, path_of
from netcarve.bench.limits import within
from netcarve.bench.table import read_latency, read_table
from netcarve.display import answers, checks
from netcarve.display.progress import showing_loading
from netcarve.display.screens import printer
from netcarve.errors import InputError
from netcarve.flags import AnyPath, require_not_empty, whole_number
from netcarve.job.commands import ranking
from netcarve.job.commands.benchmark import plot_path, score_searchers, searcher_classes, write_plot
from netcarve.job.commands.check.running import check_device
from netcarve.job.commands.doctor import examine_machine
from netcarve.job.request import make_deployment
from netcarve.latency import tables

_MOST_SEEDS = 10**6


def doctor(
    *,
    check: bool = False,
    device: str = "auto",
    out: AnyPath = "netcarve-check.json",
    quick: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Look at this machine's devices, driver and kernels, and return what `netcarve doctor --json` prints.

    Args:
        check: Also prove a device: its gradients, short searches, resuming, memory and speed. It takes some minutes.
        device: The device to prove.
        out: The file that the report of `check` goes to.
        quick: Run only one or two checks of each kind.
        progress: Show each check's result as it ends.
    """
    if not check:
        if quick or device != "auto" or out != "netcarve-check.json":
            raise InputError("--device, --out and --quick belong to --check. Add that, or leave them out.")
        return examine_machine()
    require_not_empty(out, "--out")
    show = printer(progress)
    return check_device(device, Path(os.path.expanduser(out)), quick, lambda row: show([answers.check_line(row)]))


def profile(
    out: AnyPath = "latency-kit",
    *,
    here: bool = False,
    runtime: str | None = None,
    latency_threads: int | None = None,
    progress: bool = True,
) -> Path:
    """Write a kit that measures latency on another device, for the `latency_table` of `search`.

    Args:
        out: The kit's folder.
        here: Measure this machine anew, in place of writing a kit.
        runtime: What latency is measured in: "onnxruntime" (the default) or, with `here`, "torch".
        latency_threads: The CPU threads that it is measured with. By default 1.
        progress: Show the progress, and what to do next.

    Returns:
        The kit's folder or, with `here`, this machine's new table.
    """
    require_not_empty(out, "--out")
    deployment = make_deployment(runtime, latency_threads, here)
    if deployment.runtime != "onnxruntime" and not here:
        raise InputError("A kit measures ONNX Runtime alone. For another runtime, add --here, or leave --runtime out.")
    with showing_loading(progress) as on_progress:
        if here:
            _, path = tables.own_table(deployment, lambda done: on_progress("timing blocks", done), again=True)
            lines = [f"Measured {deployment}. Runs on this machine now use {path}"]
        else:
            path = Path(os.path.expanduser(out))
            tables.write_kit(path, deployment.threads, lambda done: on_progress("writing blocks", done))
            lines = checks.latency_kit(out)
    printer(progress)(lines)
    return path


def benchmark(
    table: AnyPath,
    *,
    searcher: str | type | Sequence[str | type] | None = None,
    dataset: str | None = None,
    evaluations: int = 100,
    seeds: int = 50,
    max_macs: str | float | None = None,
    max_params: str | float | None = None,
    max_latency: str | float | None = None,
    latency_table: AnyPath | None = None,
    device: str | None = None,
    out: AnyPath | None = None,
    run: AnyPath | Run | None = None,
    data: Any = None,
    samples: int = 200,
    progress: bool = True,
) -> dict[str, Any]:
    """Score searchers, or a finished run, against a table of true accuracies.

    Args:
        table: A .csv or .csv.gz of accuracies, such as NAS-Bench-201's.
        searcher: A name, FILE.py:CLASS or a class, or several of those. By default, all that are built in.
        dataset: One of the table's data sets. By default its first.
        evaluations: How many architectures one search may look up.
        seeds: How many searches to average over.
        max_macs: A limit on the table's multiply-accumulates.
        max_params: A limit on the table's parameters.
        max_latency: A limit on the milliseconds in `latency_table`.
        latency_table: A table of latencies, with a column for each device.
        device: A column of `latency_table`.
        out: An .svg file, or a folder, for a plot of regret against evaluations.
        run: A `Run` or its folder, to score in place of searchers.
        data: With `run`: its data, if that has moved or was a Python object.
        samples: With `run`: how many architectures to rank with its supernet.
        progress: Show the results.

    Returns:
        What `netcarve bench --json` prints.
    """
    show = printer(progress)
    evaluations = whole_number(evaluations, "--evaluations", 1)
    seeds = whole_number(seeds, "--seeds", 1, _MOST_SEEDS)
    for flag, value in {"--searcher": searcher, "--latency-table": latency_table, "--out": out}.items():
        require_not_empty(value, flag)
    if run is not None:
        if _any_given(searcher, max_macs, max_params, max_latency, latency_table, device, out):
            raise InputError("--run scores a finished run as it is. Leave out --searcher, --out and the limits.")
        facts = ranking.against_table(os.fspath(path_of(run)), read_table(os.fspath(table), dataset), data, samples)
        show(checks.against_table(facts))
        return facts
    if data is not None:
        raise InputError("--data is for --run. Add that, or choose among the table's data sets with --dataset.")
    if _any_given(latency_table, device) and max_latency is None:
        raise InputError("--latency-table and --device serve a limit. Add --max-latency, or leave them out.")
    plot = None if out is None else plot_path(out)
    searchers = searcher_classes(searcher)
    truth = read_table(os.fspath(table), dataset)
    latency = read_latency(os.fspath(latency_table), device, truth) if latency_table else None
    allowed = within(truth, max_macs, max_params, max_latency, latency)
    facts = {"table": os.fspath(table), **score_searchers(searchers, truth, allowed, evaluations, seeds)}
    show(checks.searchers(facts))
    if plot:
        write_plot(plot, facts)
        show(["", f"The plot is in {plot}."])
    return facts


def _any_given(*values: Any) -> bool:
    return any(value is not None for value in values)
