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
from netcarve.storage.schemas import EVENT
from netcarve.training.clock import Stopwatch

_EVENTS_WITH_MEMORY = ("phase", "accuracy", "finished")
Listener = Callable[[dict[str, Any]], None]
Transcript = Callable[[dict[str, Any]], list[str]]


class Journal:
    """Records a run's events. With `keeps=False`, as in all processes but the first, it only collects warnings."""

    def __init__(self, stopwatch: Stopwatch, listener: Listener | None, keeps: bool = True) -> None:
        self.stopwatch = stopwatch
        self.listener = listener if keeps else None
        self.keeps = keeps
        self.warnings: list[str] = []
        self.copies: list[Listener] = []  # each gets every event that is written to the file
        self._path: Path | None = None
        self._unwritten: list[dict[str, Any]] = []
        self._transcript: Transcript | None = None

    def open(self, path: Path, transcript: Transcript | None = None) -> None:
        """Start appending to `path`. With a `transcript`, the listener gets its lines in place of the events."""
        self._path, self._transcript = path, transcript
        with storing(path), path.open("ab+") as file:  # drop a last line that a crash cut short
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)

    def emit(self, event: str, **fields: Any) -> None:
        """Record an event and pass it to the listener. JSON has no NaN or infinity, so those become None."""
        fields = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}
        record = {"format": EVENT.format, "event": event, "seconds": round(self.stopwatch.spent, 2), **fields}
        if event in _EVENTS_WITH_MEMORY:
            record |= {"memory": host.resident_memory(), "peak_memory": host.peak_memory()}
            if torch.cuda.is_initialized():
                record["device_memory"] = torch.cuda.max_memory_allocated()
        if self.keeps:
            self._unwritten.append(record)
        if self._path:
            self._flush(self._path)
        if self._transcript:
            self.show("lines", lines=self._transcript(record))
        elif self.listener:
            self.listener(record)

    def _flush(self, path: Path) -> None:
        records, self._unwritten = self._unwritten, []
        with storing(path), path.open("a", encoding="ascii") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
        for listener, record in itertools.product(self.copies, records):
            listener(record)

    def show(self, event: str, **fields: Any) -> None:
        """Pass an event that is too frequent to be worth keeping to the listener alone."""
        if self.listener:
            self.listener({"event": event, "seconds": self.stopwatch.spent, **fields})

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            self.emit("warning", message=message)

    @contextmanager
    def catching_warnings(self) -> Iterator[None]:
        """Make what the lower layers log in this thread part of the run's record."""
        handler = _WarningHandler(self)
        logging.getLogger("netcarve").addHandler(handler)
        try:
            yield
        finally:
            logging.getLogger("netcarve").removeHandler(handler)


class _WarningHandler(logging.Handler):
    def __init__(self, journal: Journal) -> None:
        super().__init__(logging.WARNING)
        self.journal = journal
        self.thread = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self.thread:
            self.journal.warn(record.getMessage())
