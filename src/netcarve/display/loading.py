"""A progress bar for the commands that only read data."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from netcarve.data.read_options import Progress, paced
from netcarve.display.screens import Terminal, in_terminal


@contextmanager
def showing_loading(enabled: bool) -> Iterator[Progress]:
    """Yield a callback that draws a bar, but only in a terminal: what is piped must be the result alone."""
    if not (enabled and in_terminal()):
        yield lambda doing, fraction: None
        return
    with closing(Terminal()) as screen:
        yield paced(screen.status)
