"""What the commands that train have in common."""

import gc
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from netcarve.display.text import show
from netcarve.errors import NetcarveError

STARTED = time.monotonic()  # --time covers the imports too


@contextmanager
def long_command(if_interrupted: str = "Interrupted before any work was done. Repeat the command.") -> Iterator[None]:
    """Count time from the program's start, exit with 130 on Ctrl-C, and let only the first process print an error."""
    try:
        from netcarve.api.jobs import clock_start
        from netcarve.engine.processes import is_reported_elsewhere

        gc.freeze()  # a run collects garbage between its phases, and need not look through the libraries for it
        token = clock_start.set(STARTED)
        try:
            yield
        except (NetcarveError, KeyboardInterrupt) as error:
            if is_reported_elsewhere(error):
                raise typer.Exit(2 if isinstance(error, NetcarveError) else 130) from None
            raise
        finally:
            clock_start.reset(token)
    except KeyboardInterrupt as interruption:
        show([str(interruption) or if_interrupted], sys.stderr)
        raise typer.Exit(130) from None
