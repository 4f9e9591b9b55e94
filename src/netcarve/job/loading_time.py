"""Refuses a time budget as soon as it is plain that loading the data will not fit in it."""

import math

from netcarve.data.near_duplicates import search
from netcarve.errors import InputError
from netcarve.training.clock import Stopwatch

_LEAST_SECONDS_TO_JUDGE = 1.0  # of an activity, before its pace is believed
_LEAST_SECONDS_AFTER = 2  # for planning, training and exporting
_SECONDS_TO_OFFER_AFTER = 15
_MARGIN = 1.5


class LoadingWatch:
    """Follows the activities of loading, and foresees the end of each from its pace.

    Args:
        seconds: The budget of the whole command, or None if it has none.
    """

    def __init__(self, seconds: float | None, stopwatch: Stopwatch) -> None:
        self.seconds = seconds
        self.stopwatch = stopwatch
        self._activity = ""
        self._start = (0.0, 0.0)  # the seconds and the fraction at the activity's first report

    def follow(self, activity: str, fraction: float) -> None:
        now = self.stopwatch.spent
        if activity != self._activity or fraction < self._start[1]:
            self._activity, self._start = activity, (now, fraction)
        elapsed, advance = now - self._start[0], fraction - self._start[1]
        if elapsed >= _LEAST_SECONDS_TO_JUDGE and advance > 0 and fraction < 1:
            self.expect(elapsed * (1 - fraction) / advance, activity, elapsed)

    def expect(self, seconds_left: float, activity: str = "decoding the pictures", elapsed: float = 0) -> None:
        """Raise `InputError` if the run cannot wait so much longer."""
        end = self.stopwatch.spent + seconds_left
        other_way = " or --no-near-duplicates" if activity == search.ACTIVITY else ""
        if self.seconds and end + _LEAST_SECONDS_AFTER > self.seconds:
            raise InputError(
                f"--time {self.seconds:g}s is too short: {activity} takes about {elapsed + seconds_left:.0f}s here. "
                f"Give at least {math.ceil(_MARGIN * end + _SECONDS_TO_OFFER_AFTER)}s{other_way}. Later runs on "
                "the same files load faster, from the cache."
            )
