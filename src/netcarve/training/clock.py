"""The clocks that a schedule follows. They count steps under --epochs, and seconds under --time."""

import time
from dataclasses import dataclass
from typing import Protocol


class Clock(Protocol):
    @property
    def timed(self) -> bool:
        """Whether the budget is in seconds."""

    def fraction(self, step: int = 0) -> float:
        """Return the share of the budget that is spent after `step` steps. A timed clock ignores `step`."""


class Stopwatch:
    """Counts the seconds that a run has used, over all the processes that have worked on it."""

    def __init__(self, started: float | None = None) -> None:
        self._origin = time.monotonic() if started is None else started

    @property
    def spent(self) -> float:
        return time.monotonic() - self._origin

    @spent.setter
    def spent(self, seconds: float) -> None:
        self._origin = time.monotonic() - seconds


class Budget:
    """The clock of a whole run: a number of steps or, with `seconds`, the time until only `reserve` is left."""

    def __init__(self, stopwatch: Stopwatch, steps: int, seconds: float | None = None, reserve: float = 0.0) -> None:
        self.stopwatch = stopwatch
        self.steps = steps
        self.seconds = seconds
        self.reserve = reserve
        self.begin = stopwatch.spent
        self.agreed: float | None = None  # several processes must go by one reading of the stopwatch

    @property
    def timed(self) -> bool:
        return self.seconds is not None

    def fraction(self, step: int = 0) -> float:
        if self.seconds is None:
            return step / self.steps
        spent = self.stopwatch.spent if self.agreed is None else self.agreed
        return (spent - self.begin) / max(self.seconds - self.reserve - self.begin, 0.5)

    def progress(self, step: int) -> float:
        """Return the share of the whole command that is done. Unlike `fraction`, it goes on when `begin` moves."""
        return self.fraction(step) if self.seconds is None else self.stopwatch.spent / self.seconds

    def seconds_left(self, step: int) -> float | None:
        if self.seconds is not None:
            return max(0.0, self.seconds - self.stopwatch.spent)
        return (self.stopwatch.spent - self.begin) * (self.steps - step) / step if step else None

    def state_dict(self) -> dict[str, float]:
        return {"spent": self.stopwatch.spent, "begin": self.begin}

    def load_state_dict(self, saved: dict[str, float]) -> None:
        self.stopwatch.spent = saved["spent"]
        self.begin = saved["begin"]


@dataclass(frozen=True)
class Span:
    """The clock of the part of a budget between two fractions. It counts its own steps from zero."""

    whole: Clock
    start: float
    end: float
    steps: int

    @property
    def timed(self) -> bool:
        return self.whole.timed

    def fraction(self, step: int = 0) -> float:
        if self.timed:
            return max(0, self.whole.fraction() - self.start) / (self.end - self.start)
        return step / self.steps
