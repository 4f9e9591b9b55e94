"""A run's events as TensorBoard scalars."""

import importlib.util
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from netcarve.errors import InputError
from netcarve.files import storing

Event = dict[str, Any]
_METRICS = ("accuracy", "loss", "train_loss")
_CANDIDATE_METRICS = ("score", "supernet_accuracy", "macs", "params", "latency_ms")
_MEMORY_TAGS = {"memory": "resident", "peak_memory": "peak", "device_memory": "device_peak"}


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError(
            '--tensorboard needs the `tensorboard` extra. Install it with `pip install ".[tensorboard]"`, '
            "or leave the flag out."
        )


class TensorBoardLog:
    """A listener that writes a run's events to an event file. It makes no file until it has a scalar to write."""

    def __init__(self, folder: Path) -> None:
        require_tensorboard()
        self.folder = folder
        self._section = "train"
        self._epoch = 0
        self._writer: Any = None

    def __call__(self, record: Event) -> None:
        if scalars := [(tag, value, step) for tag, value, step in self._scalars(record) if value is not None]:
            with storing(self.folder):
                self._write(scalars)

    def _scalars(self, record: Event) -> Iterator[tuple[str, float | None, int]]:
        """Yield (tag, value, step). Each phase and stage has its own tags, since it may count its steps afresh."""
        match record["event"]:
            case "phase":
                self._section = record["phase"]
            case "stage" if record["stages"] > 1:
                self._section = f"stage{record['stage']}"
            case "epoch":
                self._epoch = record["epoch"]
                yield f"{self._section}/epoch_rate", record["rate"], self._epoch
            case "trained":
                yield from ((f"{self._section}/epoch_{key}", record[key], self._epoch) for key in ("loss", "top1"))
            case "accuracy":
                yield from ((f"{self._section}/{key}", record.get(key), record["step"]) for key in _METRICS)
            case "candidate":
                yield from ((f"candidates/{key}", record.get(key), record["id"]) for key in _CANDIDATE_METRICS)
            case "finished":
                yield from ((f"result/{split}_accuracy", value, 0) for split, value in record["accuracy"].items())
        for key, name in _MEMORY_TAGS.items():
            if isinstance(record.get(key), int | float):  # the `settings` event has a text by that name
                yield f"memory/{name}_MB", record[key] / 1e6, round(record["seconds"])

    def _write(self, scalars: list[tuple[str, Any, int]]) -> None:
        # Not the library's own writer: its thread would hide a full disk, and it reads "://" in a path as an address.
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        events = [
            event_pb2.Event(step=step, summary=summary_pb2.Summary(value=[{"tag": tag, "simple_value": value}]))
            for tag, value, step in scalars
        ]
        if self._writer is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._writer = RecordWriter((self.folder / f"events.out.tfevents.{time.time():.6f}").open("ab"))
            events.insert(0, event_pb2.Event(file_version="brain.Event:2"))
        for event in events:
            event.wall_time = time.time()
            self._writer.write(event.SerializeToString())
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            writer, self._writer = self._writer, None
            with storing(self.folder):
                writer.close()
