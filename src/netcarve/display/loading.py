"""A progress bar for the commands that only read data."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from netcarve.data.read_options import paced
from netcarve.display.screens import Terminal


@contextmanager
def showing_loading() -> Iterator[Callable[[str, float], None]]:
    """In a terminal alone, so that what is piped is the result and nothing else."""
    if not sys.stdout.isatty():
        yield lambda doing, fraction: None
        return
    with closing(Terminal()) as screen:
        yield paced(screen.status)
