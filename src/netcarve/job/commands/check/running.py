"""Runs the checks, and keeps the report up to date, so that even a crash leaves one."""

import json
import logging
import platform
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from netcarve.engine import devices, single_process
from netcarve.engine.runtime import seed_torch
from netcarve.engine.snapshots import scratch_random
from netcarve.errors import short_cause
from netcarve.files import write_json
from netcarve.job import resources
from netcarve.job.commands.check import gradients, memory, searches, steps
from netcarve.job.commands.check.base import Bench, Outcome
from netcarve.job.commands.doctor import examine_machine

FORMAT = 1
_STATUS = {True: "passed", False: "failed", None: "noted"}
Row = dict[str, Any]


def check_device(device: str, out: Path, is_quick: bool, on_row: Callable[[Row], None]) -> dict[str, Any]:
    """Write the report to `out`, and return it. `on_row` is given the result of each check as it ends."""
    runtime = resources.choose_runtime(device, deterministic=True)
    place = torch.device(runtime.device)
    rows: list[Row] = []
    report = {
        "format": FORMAT,
        **examine_machine(),
        "platform": platform.platform(),
        "cudnn": torch.backends.cudnn.version(),
        "device_name": devices.model_name(place),
        "runtime": vars(runtime),
        "quick": is_quick,
        "passed": False,
        "checks": rows,
    }
    with tempfile.TemporaryDirectory(prefix="netcarve-") as folder, single_process(), scratch_random(place):
        bench = Bench(runtime, Path(folder), is_quick)
        # Memory comes first: the holes that the others leave in the heap would hide from a limit on allocations.
        for name, check in (one for module in (memory, gradients, searches, steps) for one in module.checks(bench)):
            rows.append({"name": name, "status": "unfinished"})
            write_json(out, _without_nan(report))
            seed_torch(0, place)
            rows[-1] |= _run(check)
            on_row(rows[-1])
    report["passed"] = all(row["status"] != "failed" for row in rows)
    write_json(out, _without_nan(report))
    return _without_nan(report)


def _run(check: Callable[[], Outcome]) -> Row:
    start = time.perf_counter()
    with _collected_warnings() as logged:
        try:
            passed, summary, figures = check()
        except Exception as error:  # finding these is the purpose
            passed, summary = False, f"{type(error).__name__}: {short_cause(error)}"
            figures = {"traceback": traceback.format_exc().replace(str(Path.home()), "~")}
    seconds = round(time.perf_counter() - start, 1)
    return {"status": _STATUS[passed], "summary": summary, "seconds": seconds, "figures": figures, "logged": logged}


@contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    """Keep what netcarve logs for the report. A check of recovery would otherwise print its retries."""
    messages: list[str] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger("netcarve").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("netcarve").removeHandler(handler)


def _without_nan(report: dict[str, Any]) -> dict[str, Any]:
    """Return a copy with None for each number that is not finite, which JSON cannot hold."""
    return json.loads(json.dumps(report), parse_constant=lambda _: None)
