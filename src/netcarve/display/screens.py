"""The three places where progress is shown. Each keeps lines, and has one status that changes."""

import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from netcarve.safe_text import printable


class Lines:
    """A pipe or a file: plain lines, with the status now and then."""

    refresh_seconds = 15.0

    def write(self, line: str) -> None:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        with suppress(OSError):  # a reader that has gone must not cost the run
            print(printable(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)

    def status(self, text: str, fraction: float) -> None:
        self.write(f"[{fraction:4.0%}] {text}")

    def close(self) -> None:
        """Take the status away, if it was drawn in place."""


class Terminal(Lines):
    """A terminal: the status is a live bar below the lines."""

    refresh_seconds = 0.25

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        self._live = Live(
            console=Console(), auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )

    def write(self, line: str) -> None:
        self._live.console.out(printable(line), highlight=False)

    def status(self, text: str, fraction: float) -> None:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(1, fraction, width=16), Text(f"{fraction:4.0%} {text}"))
        self._live.start()
        self._live.update(row, refresh=True)

    def close(self) -> None:
        self._live.stop()


class Notebook(Lines):
    """A notebook: the status is one output that is updated in place, which needs no widgets."""

    refresh_seconds = 1.0
    _handle: Any = None

    def status(self, text: str, fraction: float) -> None:
        filled = round(20 * fraction)
        bundle = {"text/plain": f"{'█' * filled}{'░' * (20 - filled)} {fraction:4.0%} {text}"}
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.update({"text/plain": ""}, raw=True)


def in_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


def printer(enabled: bool) -> Callable[[Iterable[str]], None]:
    """Return a function that writes lines or, if not `enabled`, drops them."""

    def write(lines: Iterable[str]) -> None:
        if enabled:
            for line in lines:
                Lines().write(line)

    return write


def current_screen() -> Lines:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if hasattr(shell, "kernel") and "IPython.display" in sys.modules:
        return Notebook()
    return Terminal() if in_terminal() else Lines()
