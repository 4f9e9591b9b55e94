"""The command line. Exit codes: 0 done, 2 bad input, 130 interrupted and resumable."""

import os
import signal
import sys

from netcarve.cli.commands import app
from netcarve.display.text import printable
from netcarve.errors import NetcarveError


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="netcarve")
    except NetcarveError as error:
        print(f"netcarve: {printable(error)}", file=sys.stderr)
        sys.exit(2)
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # the reader has gone; keep Python from complaining as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
