"""The moments of a run that handlers can attach to. The classes have the names that Ignite gives them."""

from collections.abc import Callable, Hashable, Iterable
from enum import Enum
from numbers import Integral
from typing import Any

from netcarve.errors import InputError

Filter = Callable[[Any, int], bool]


class CallableEventWithFilter:
    """An event, with the `filter` (or None) that decides whether a handler runs.

    Events are equal if their names are, whatever their filters. So Ignite's events can stand for netcarve's.
    """

    _name_: str
    _value_: Any
    filter: Filter | None = None

    def __call__(
        self,
        event_filter: Filter | None = None,
        every: int | None = None,
        once: int | Iterable[int] | None = None,
        before: int | None = None,
        after: int | None = None,
    ) -> "CallableEventWithFilter":
        """Return this event, filtered by the count of iterations or epochs, from 1. All the conditions must hold.

        Args:
            event_filter: Passes if `event_filter(engine, count)` is true.
            every: Passes at each multiple of this.
            once: Passes at this count, or at each of these.
            before: Passes below this count.
            after: Passes above this count.
        """
        if event_filter is not None and not callable(event_filter):
            raise InputError(f"event_filter must be a function of the engine and the count, not {event_filter!r}.")
        if (every, once, before, after) == (None, None, None, None):
            return _FilteredEvent(self, event_filter)
        if every is not None and not (isinstance(every, Integral) and every > 0):
            raise InputError(f"every must be a whole number above zero, not {every!r}.")
        counts = None
        if once is not None:
            counts = set(once) if isinstance(once, Iterable) else {once}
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

        return _FilteredEvent(self, passes)

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, str):
            return self._name_ == other
        return hasattr(other, "filter") and self._name_ == getattr(other, "name", None)

    def __hash__(self) -> int:
        return hash(self._name_)

    def __or__(self, other: Any) -> "EventsList":
        return EventsList([self]) | other


class _FilteredEvent(CallableEventWithFilter):
    def __init__(self, event: CallableEventWithFilter, passes: Filter | None) -> None:
        self.name = self._name_ = event._name_
        self.value = self._value_ = event._value_
        self.filter = passes

    def __repr__(self) -> str:
        return f"{self.name}(filter={self.filter})"


class EventsList(tuple):
    """Events that were joined with `|`."""

    def __or__(self, other: Any) -> "EventsList":
        return EventsList([*self, *events_in(other)])


def events_in(event_name: Any) -> list[Hashable]:
    """Return the events of an `EventsList`, be it netcarve's or Ignite's, or else the one event."""
    return list(event_name) if type(event_name).__name__ == "EventsList" else [event_name]


class EventEnum(CallableEventWithFilter, Enum):
    """The base of an enumeration of your own events, which can be filtered and joined as `Events` can."""


class Events(EventEnum):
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
    INTERRUPT = "interrupt"
    EXCEPTION_RAISED = "exception_raised"
