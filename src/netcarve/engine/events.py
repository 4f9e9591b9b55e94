"""The moments of a run that handlers can attach to."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from netcarve.errors import InputError

Filter = Callable[[Any, int], bool]


@dataclass(frozen=True)
class Trigger:
    """Events, each with the filter (or None) that decides whether a handler runs."""

    parts: tuple[tuple[Hashable, Filter | None], ...]

    @staticmethod
    def of(event: "Hashable | Trigger") -> "Trigger":
        return event if isinstance(event, Trigger) else Trigger(((event, None),))

    def __or__(self, other: "Events | Trigger") -> "Trigger":
        return Trigger(self.parts + Trigger.of(other).parts)


class Events(Enum):
    """Call an event to filter it, as in `Events.ITERATION_COMPLETED(every=100)`. Join events with `|`."""

    STARTED = "started"
    EPOCH_STARTED = "epoch_started"
    GET_BATCH_STARTED = "get_batch_started"
    GET_BATCH_COMPLETED = "get_batch_completed"
    DATALOADER_STOP_ITERATION = "dataloader_stop_iteration"
    ITERATION_STARTED = "iteration_started"
    ITERATION_COMPLETED = "iteration_completed"
    EPOCH_COMPLETED = "epoch_completed"
    COMPLETED = "completed"
    TERMINATE = "terminate"
    TERMINATE_SINGLE_EPOCH = "terminate_single_epoch"
    EXCEPTION_RAISED = "exception_raised"

    __hash__ = object.__hash__  # Enum's own is written in Python, and every step looks events up

    def __call__(
        self,
        event_filter: Filter | None = None,
        every: int | None = None,
        once: int | Iterable[int] | None = None,
        before: int | None = None,
        after: int | None = None,
    ) -> Trigger:
        """Return this event, filtered by the count of iterations or epochs, from 1. All the conditions must hold.

        Args:
            event_filter: Passes if `event_filter(engine, count)` is true.
            every: Passes at each multiple of this.
            once: Passes at this count, or at each of these.
            before: Passes below this count.
            after: Passes above this count.
        """
        if every is not None and not (isinstance(every, int) and every > 0):
            raise InputError(f"every must be a whole number above zero, not {every!r}.")
        counts = None
        if once is not None:
            counts = {once} if isinstance(once, int) else set(once)
            if min(counts, default=0) < 1:
                raise InputError(f"once counts from 1, so it cannot be {once!r}.")
        start = 0 if after is None else after + 1  # the period starts at the first count that passes, as in Ignite

        def passes(engine: Any, count: int) -> bool:
            return (
                (before is None or count < before)
                and (after is None or count > after)
                and (every is None or (count - start) % every == 0)
                and (counts is None or count in counts)
                and (event_filter is None or event_filter(engine, count))
            )

        return Trigger(((self, passes),))

    def __or__(self, other: "Events | Trigger") -> Trigger:
        return Trigger.of(self) | other
