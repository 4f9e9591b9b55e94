"""The command line. Exit codes: 0 done, 1 a check of `doctor` failed, 2 bad input, 130 interrupted and resumable."""

import sys


def main() -> None:
    """Run the command that `sys.argv` names, and exit."""
    try:
        # Nothing is imported before this point, so that Ctrl-C is quiet from the start.
        from netcarve.cli.signals import quiet_interrupts

        with quiet_interrupts():
            from netcarve.cli.commands import run_command

            run_command()
    except KeyboardInterrupt:
        sys.exit(130)


def __getattr__(name: str) -> object:
    """Give `netcarve.cli.app`, the Typer application, without importing it before `main` guards against Ctrl-C."""
    if name == "app":
        from netcarve.cli.commands import app

        return app
    raise AttributeError(f"module 'netcarve.cli' has no attribute {name!r}")
