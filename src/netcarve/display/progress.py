"""Turns a run's events into what a person sees."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from netcarve.display import summaries
from netcarve.display.screens import Lines, current_screen
from netcarve.job.journal import Listener
from netcarve.units import format_count, format_seconds

_PHASES = {
    "profile": "preparing to predict latency",
    "load": "loading the data",
    "supernet": "training the supernet",
    "search": "searching",
    "finish": "finishing the winner",
    "train": "training",
    "export": "exporting and testing",
}


@contextmanager
def showing_progress(wanted: bool = True) -> Iterator[Listener | None]:
    with closing(current_screen()) as screen:
        yield Progress(screen) if wanted else None


class Progress:
    def __init__(self, screen: Lines) -> None:
        self.screen, self.phase, self.fraction = screen, "load", 0.0
        self.accuracy: float | None = None
        self.left: float | None = None
        self._shown_at = self._loading_at = -math.inf
        self.worded = False  # by the run itself, whose lines then say how far it is

    def __call__(self, event: dict[str, Any]) -> None:
        kind, lines = event["event"], []
        if kind == "settings":
            lines, self.left = summaries.settings(event), event["time"] and event["time"] - event["seconds"]
        elif kind == "warning":
            lines = [f"Warning: {event['message']}"]
        elif kind == "resumed":
            lines, self._shown_at = [f"Resumed at step {event['step']:,}."], -math.inf
        elif kind == "winner":
            lines = [f"Picked one of {event['candidates']} scored candidates: {format_count(event['macs'])} MACs."]
        elif kind == "stage":
            lines, self.accuracy = summaries.stage(event), None
        elif kind == "picked":
            lines, self.accuracy = (
                [f"Picked a network of {format_count(event['macs'])} MACs, to train from scratch."],
                None,
            )
        elif kind == "confirmed":
            lines = [
                f"Measured the best candidate: {event['latency_ms']:.3g} ms{', too slow' * (not event['within'])}."
            ]
        elif kind == "scored_all":
            lines = [f"Scored {event['candidates']} candidates."]
        elif kind == "lines":
            lines, self.worded = event["lines"], True
        elif kind == "audit":
            lines = [f"Audit of {event['steps']} training steps:", *event["report"].splitlines()]
        elif kind == "result":
            self.screen.close()
            lines = summaries.result(event["run"].result, event["run"].path)
        elif kind == "phase":
            self.phase = event["phase"]
        elif kind == "accuracy":
            self.accuracy = event["accuracy"]
        elif kind == "candidate" and not event.get("dropped") and "split" not in event and event["supernet_accuracy"]:
            self.accuracy = max(self.accuracy or 0, event["supernet_accuracy"])
        elif kind == "loading":
            if event["seconds"] - max(self._loading_at, 0) >= self.screen.refresh_seconds:
                self._loading_at = event["seconds"]
                self.screen.status(event["doing"], event["fraction"])
        elif kind == "progress":
            self.fraction, self.left = min(1, event["fraction"]), event["left"]
        for line in lines:
            self.screen.write(line)
        due = kind == "progress" and event["seconds"] - self._shown_at >= self.screen.refresh_seconds
        if (due or kind in ("phase", "accuracy")) and not (self.worded and type(self.screen) is Lines):
            self._shown_at = event["seconds"]
            self.screen.status(self._status(), self.fraction)

    def _status(self) -> str:
        parts = [_PHASES[self.phase]]
        if self.accuracy is not None:
            parts.append(f"validation accuracy {self.accuracy:.1%}")
        if self.left is not None:
            parts.append(f"{format_seconds(max(0, self.left))} left")
        return ", ".join(parts)
