"""Turns Ctrl-C and SIGTERM into a stop at the next point where a run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_stop() -> Iterator[threading.Event]:
    """Yield an event that the first signal sets. A second Ctrl-C stops at once."""
    requested = threading.Event()

    def handle(number: int, frame: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    in_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous_handlers = {number: signal.signal(number, handle) for number in signals}
    try:
        yield requested
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
