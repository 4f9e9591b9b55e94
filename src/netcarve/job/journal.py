"""A run's events. Each goes to a listener and, once the run has a folder, to events.jsonl."""

import itertools
import json
import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from netcarve.engine import host
from netcarve.files import storing
from netcarve.job.budget import Stopwatch

FORMAT = 1
_WITH_MEMORY = ("phase", "accuracy", "finished")
Listener = Callable[[dict[str, Any]], None]
Transcript = Callable[[dict[str, Any]], list[str]]


class Journal:
    def __init__(self, stopwatch: Stopwatch, listener: Listener | None, keeps: bool = True) -> None:
        """One that `keeps` nothing only collects warnings."""
        self.stopwatch, self.listener, self.keeps = stopwatch, listener if keeps else None, keeps
        self.warnings: list[str] = []
        self._path: Path | None = None
        self._unwritten: list[dict[str, Any]] = []
        self._transcript: Transcript | None = None
        self.copies: list[Listener] = []  # each gets every event that is kept

    def open(self, path: Path, transcript: Transcript | None = None) -> None:
        """`transcript` words the events, in place of the listener."""
        self._path, self._transcript = path, transcript
        with storing(path), path.open("ab+") as file:  # drop a last line that a crash cut short
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)

    def emit(self, event: str, **fields: Any) -> None:
        fields = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}
        record = {"format": FORMAT, "event": event, "seconds": round(self.stopwatch.spent, 2), **fields}
        if event in _WITH_MEMORY:
            record |= {"memory": host.resident_memory(), "peak_memory": host.peak_memory()}
            record |= {"device_memory": torch.cuda.max_memory_allocated()} if torch.cuda.is_initialized() else {}
        if self.keeps:
            self._unwritten.append(record)
        if self._path:
            records, self._unwritten = self._unwritten, []
            with storing(self._path), self._path.open("a", encoding="ascii") as file:
                file.writelines(json.dumps(written) + "\n" for written in records)
            for copy, written in itertools.product(self.copies, records):
                copy(written)
        if self._transcript:
            self.show("lines", lines=self._transcript(record))
        elif self.listener:
            self.listener(record)

    def show(self, event: str, **fields: Any) -> None:
        """For the listener alone: what is too frequent to be worth keeping."""
        if self.listener:
            self.listener({"event": event, "seconds": self.stopwatch.spent, **fields})

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            self.emit("warning", message=message)

    @contextmanager
    def catching_warnings(self) -> Iterator[None]:
        """Make what the lower layers log in this thread part of the run's record."""
        journal, thread = self, threading.get_ident()

        class Handler(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                if record.thread == thread:
                    journal.warn(record.getMessage())

        logger, handler = logging.getLogger("netcarve"), Handler(logging.WARNING)
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)
