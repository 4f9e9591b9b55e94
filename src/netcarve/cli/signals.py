"""Makes Ctrl-C and SIGTERM end a command without a traceback, whatever it is doing."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def quiet_interrupts() -> Iterator[None]:
    """Within this block, either signal raises KeyboardInterrupt or, during start-up, exits with 130 at once."""
    was_interrupted = False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal was_interrupted
        if _is_starting(frame):
            # There is nothing to save yet, and an exception in the set-up of a native library can abort Python.
            os._exit(130)
        was_interrupted = True
        raise KeyboardInterrupt

    signals = [signal.SIGTERM]
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # a shell shields its background jobs so
        signals.append(signal.SIGINT)
    previous_handlers = {number: signal.signal(number, handle) for number in signals}
    try:
        yield
    except Exception as error:
        if was_interrupted:  # a library that is imported on use may turn the interruption into an error of its own
            raise KeyboardInterrupt from error
        raise
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _is_starting(frame: FrameType | None) -> bool:
    """Return whether a module of netcarve is being imported, with the libraries that it needs."""
    while frame is not None:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__", "").startswith("netcarve."):
            return True
        frame = frame.f_back
    return False
