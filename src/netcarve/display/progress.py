"""Turns a run's events, and the progress of reading data, into what a person sees."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager

from netcarve.data import read_options
from netcarve.display import summaries
from netcarve.display.screens import Lines, Terminal, current_screen, in_terminal
from netcarve.display.text import Facts, warning_lines
from netcarve.job.journal import Listener
from netcarve.report import cautions
from netcarve.units import format_count, format_seconds

_PHASES = {
    "profile": "preparing to predict latency",
    "load": "loading the data",
    "select": "trying candidates",
    "teacher": "showing the pictures to a teacher",
    "supernet": "training the supernet",
    "search": "searching",
    "finish": "finishing the winner",
    "train": "training",
    "export": "exporting and testing",
}


@contextmanager
def showing_progress(enabled: bool) -> Iterator[Listener | None]:
    """Yield a listener for a run's events that draws on the current screen, or None if not `enabled`."""
    with closing(current_screen()) as screen:
        yield Progress(screen) if enabled else None


@contextmanager
def showing_loading(enabled: bool) -> Iterator[read_options.Progress]:
    """Yield a callback that draws a bar, but only in a terminal: what is piped must be the result alone."""
    if not (enabled and in_terminal()):
        yield lambda doing, fraction: None
        return
    with closing(Terminal()) as screen:
        yield read_options.paced(screen.status)


def _lines(event: Facts, metric_name: str) -> list[str]:
    """Return the lines that an event leaves on the screen."""
    match event["event"]:
        case "settings":
            return summaries.settings(event)
        case "warning":
            return warning_lines([event["message"]])
        case "resumed":
            return [f"Resumed at step {event['step']:,}."]
        case "winner":
            return [f"Picked one of {event['candidates']} scored candidates: {format_count(event['macs'])} MACs."]
        case "tried":
            return summaries.tried(event, metric_name)
        case "chosen":
            return summaries.chosen(event)
        case "joined":
            return [f"The {event['pictures']:,} validation pictures are scored, and now join the training."]
        case "stage":
            return summaries.stage(event)
        case "picked":
            return [f"Picked a network of {format_count(event['macs'])} MACs, to train from scratch."]
        case "confirmed":
            verdict = "" if event["within"] else ", too slow"
            return [f"Measured the best candidate: {event['latency_ms']:.3g} ms{verdict}."]
        case "scored_all":
            return [f"Scored {event['candidates']} candidates."]
        case "lines":
            return event["lines"]
        case "audit":
            return [f"Audit of {event['steps']} training steps:", *event["report"].splitlines()]
        case "result":
            return summaries.result(event["run"].result, event["run"].path)
    return []


class Progress:
    """A listener that writes each event's lines and keeps the screen's status up to date."""

    def __init__(self, screen: Lines) -> None:
        self.screen = screen
        self.phase = "load"
        self.fraction = 0.0
        self.accuracy: float | None = None
        self.metric_name = "accuracy"
        self.seconds_left: float | None = None
        self._shown_at = -math.inf
        self._loading_shown_at = 0.0
        self._has_transcript = False  # whether the run writes its own log lines, which already show its progress

    def __call__(self, event: Facts) -> None:
        self._update(event)
        for line in _lines(event, self.metric_name):
            self.screen.write(line)
        name, now = event["event"], event["seconds"]
        if name == "loading" and now - self._loading_shown_at >= self.screen.refresh_seconds:
            self._loading_shown_at = now
            self.screen.status(event["doing"], event["fraction"])
        is_due = name == "progress" and now - self._shown_at >= self.screen.refresh_seconds
        would_repeat = self._has_transcript and type(self.screen) is Lines
        if (is_due or name in ("phase", "accuracy")) and not would_repeat:
            self._shown_at = now
            self.screen.status(self._status(), self.fraction)

    def _update(self, event: Facts) -> None:
        match event["event"]:
            case "settings":
                self.seconds_left = event["time"] - event["seconds"] if event["time"] else None
                self.metric_name = cautions.METRIC_NAMES[event["data"]["metric"]]
            case "resumed":
                self._shown_at = -math.inf
            case "stage" | "picked" | "joined":
                self.accuracy = None
            case "lines":
                self._has_transcript = True
            case "result":
                self.screen.close()
            case "phase":
                self.phase = event["phase"]
            case "accuracy":
                self.accuracy = event["accuracy"]
            case "candidate" if not event.get("dropped") and "split" not in event and event.get("supernet_accuracy"):
                self.accuracy = max(self.accuracy or 0, event["supernet_accuracy"])
            case "progress":
                self.fraction = min(1, event["fraction"])
                self.seconds_left = event["left"]

    def _status(self) -> str:
        parts = [_PHASES.get(self.phase, self.phase)]  # a user's method may have phases of its own
        if self.accuracy is not None:
            parts.append(f"validation {self.metric_name} {self.accuracy:.1%}")
        if self.seconds_left is not None:
            parts.append(f"{format_seconds(max(0, self.seconds_left))} left")
        return ", ".join(parts)
