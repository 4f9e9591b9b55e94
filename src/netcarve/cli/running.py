"""What the commands that train have in common."""

import gc
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import typer

from netcarve.display.text import printable
from netcarve.errors import NetcarveError

STARTED = time.monotonic()  # --time covers the imports too


def show(lines: Iterable[str], file: Any = None) -> None:
    for line in lines:
        print(printable(line), file=file, flush=True)


@contextmanager
def started_job(audit: bool) -> Iterator[Any]:
    try:
        from netcarve.display.progress import showing_progress
        from netcarve.engine.processes import told_elsewhere
        from netcarve.job.runner import Job

        gc.freeze()  # a run collects garbage between its phases, and need not look through the libraries for it
        try:
            with showing_progress() as listener:
                yield Job(listener, audit, STARTED)
        except (NetcarveError, KeyboardInterrupt) as error:
            if told_elsewhere(error):
                raise typer.Exit(2 if isinstance(error, NetcarveError) else 130) from None
            raise
    except KeyboardInterrupt as interruption:
        show([str(interruption) or "Interrupted before any work was done. Repeat the command."], sys.stderr)
        raise typer.Exit(130) from None
