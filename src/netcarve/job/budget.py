"""The clocks that a run's schedule follows."""

import time


class Stopwatch:
    """Seconds that a run has used, over all the processes that have worked on it."""

    def __init__(self, started: float | None = None) -> None:
        self._origin = time.monotonic() if started is None else started

    @property
    def spent(self) -> float:
        return time.monotonic() - self._origin

    @spent.setter
    def spent(self, seconds: float) -> None:
        self._origin = time.monotonic() - seconds


class Budget:
    """A number of steps or, with `seconds`, the time from `begin` until only `reserve` is left."""

    def __init__(self, stopwatch: Stopwatch, steps: int, seconds: float | None, reserve: float) -> None:
        self.stopwatch, self.steps, self.seconds, self.reserve = stopwatch, steps, seconds, reserve
        self.begin = stopwatch.spent
        self.agreed: float | None = None  # several processes must go by one reading of the clock

    @property
    def timed(self) -> bool:
        return self.seconds is not None

    def fraction(self, step: int) -> float:
        if self.seconds is None:
            return step / self.steps
        spent = self.stopwatch.spent if self.agreed is None else self.agreed
        return (spent - self.begin) / max(self.seconds - self.reserve - self.begin, 0.5)

    def seconds_left(self, step: int) -> float | None:
        if self.seconds is not None:
            return max(0.0, self.seconds - self.stopwatch.spent)
        return (self.stopwatch.spent - self.begin) * (self.steps - step) / step if step else None

    def state_dict(self) -> dict[str, float]:
        return {"spent": self.stopwatch.spent, "begin": self.begin}

    def load_state_dict(self, saved: dict[str, float]) -> None:
        self.stopwatch.spent, self.begin = saved["spent"], saved["begin"]
