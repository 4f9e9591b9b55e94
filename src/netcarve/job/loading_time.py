"""Refuses a time budget as soon as it is plain that loading the data will not fit in it."""

import math

from netcarve.data.near_duplicates import search
from netcarve.errors import InputError
from netcarve.training.clock import Stopwatch

_LEAST_SECONDS_TO_JUDGE = 1.0  # of an activity, before its pace is believed
_LEAST_SECONDS_AFTER = 2  # for planning, training and exporting
_SECONDS_TO_OFFER_AFTER = 15
_MARGIN = 1.5
_SEARCHING_SECONDS_PER_PICTURE = 0.002  # for near-duplicates, on a slow machine and if there are many


class LoadingWatch:
    """Follows the activities of loading, and foresees the end of each from its pace.

    Args:
        seconds: The budget of the whole command, or None if it has none.
    """

    def __init__(self, seconds: float | None, stopwatch: Stopwatch) -> None:
        self.seconds = seconds
        self.stopwatch = stopwatch
        self._searching_seconds = 0.0
        self._activity = ""
        self._start = (0.0, 0.0)  # the seconds and the fraction at the activity's first report

    def follow(self, activity: str, fraction: float) -> None:
        now = self.stopwatch.spent
        if activity != self._activity or fraction < self._start[1]:
            self._activity, self._start = activity, (now, fraction)
        elapsed, advance = now - self._start[0], fraction - self._start[1]
        if elapsed >= _LEAST_SECONDS_TO_JUDGE and advance > 0 and fraction < 1:
            self._require_time(elapsed * (1 - fraction) / advance, activity, elapsed)

    def expect_decoding(self, seconds: float, pictures: int) -> None:
        self._searching_seconds = _SEARCHING_SECONDS_PER_PICTURE * pictures
        self._require_time(seconds, "decoding the pictures", 0)

    def _require_time(self, seconds_left: float, activity: str, elapsed: float) -> None:
        """Raise `InputError` if the run cannot wait so much longer."""
        end = self.stopwatch.spent + seconds_left
        is_searching = activity == search.ACTIVITY
        enough = _MARGIN * end + _SECONDS_TO_OFFER_AFTER + (0 if is_searching else self._searching_seconds)
        other_way = " or --no-near-duplicates" if is_searching else ""
        if self.seconds and end + _LEAST_SECONDS_AFTER > self.seconds:
            raise InputError(
                f"--time {self.seconds:g}s is too short: {activity} takes about {elapsed + seconds_left:.0f}s here. "
                f"Give at least {math.ceil(enough)}s{other_way}. Later runs on "
                "the same files load faster, from the cache."
            )
