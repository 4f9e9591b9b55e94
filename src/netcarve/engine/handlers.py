"""Attaches functions to events, and calls them."""

import inspect
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

from netcarve.engine.events import Events, Filter, events_in
from netcarve.engine.state import State
from netcarve.errors import InputError

Handler = TypeVar("Handler", bound=Callable[..., Any])
_ITER_COUNTER = "iter_counter"  # Ignite gives this keyword to the handlers of TERMINATE_SINGLE_EPOCH


class _Attached(NamedTuple):
    """A handler with its arguments. It does not hold the engine, which can thus be freed as soon as it is unused."""

    handler: Callable
    passes: Filter | None
    takes_engine: bool
    takes_counter: bool
    args: tuple
    kwargs: dict[str, Any]


class RemovableEventHandle:
    """Removes a handler, by `remove()` or at the end of a `with` block."""

    def __init__(self, event_name: Any, handler: Callable, engine: "EventSource") -> None:
        self.event_name = event_name
        self.engine = weakref.ref(engine)
        self._handler = handler

    def remove(self) -> None:
        """Detach the handler, if it is still attached."""
        engine = self.engine()
        if engine is not None:
            engine.remove_event_handler(self._handler, self.event_name)

    def __enter__(self) -> "RemovableEventHandle":
        return self

    def __exit__(self, *details: object) -> None:
        self.remove()


class EventSource:
    """The part of an `Engine` that keeps its state and its handlers."""

    def __init__(self) -> None:
        self.state = State()
        self.last_event_name: Hashable = None
        self._in_epoch: int | None = None  # batches done in the open epoch
        self._handlers: dict[Hashable, list[_Attached]] = {event: [] for event in Events}

    def register_events(self, *events: Hashable, event_to_attr: Mapping[Any, str] | None = None) -> None:
        """Add events of your own, for `fire_event` to fire.

        Args:
            *events: Strings, or the members of an `EventEnum`.
            event_to_attr: For an event, the attribute of the state that its filters count by, in place of the
                iteration. It starts at 0, and is yours to raise.
        """
        if not isinstance(event_to_attr, Mapping | None):
            raise InputError(f"event_to_attr must map events to names of attributes, but is {event_to_attr!r}.")
        for event in events:
            self._handlers.setdefault(event, [])
            if event_to_attr and event in event_to_attr:
                for known in (State, getattr(sys.modules.get("ignite.engine"), "State", State)):
                    known.event_to_attr[event] = event_to_attr[event]  # Ignite's loggers look in its own table
                vars(self.state).setdefault(event_to_attr[event], 0)

    def has_registered_events(self, event: Hashable) -> bool:
        """Return whether `event` is one of `Events`, or was given to `register_events`."""
        return event in self._handlers

    def add_event_handler(self, event_name: Any, handler: Callable, *args: Any, **kwargs: Any) -> RemovableEventHandle:
        """Attach a handler to an event, and return a handle that removes it.

        Args:
            event_name: An event, perhaps filtered or joined with others.
            handler: Is called as `handler(engine, *args, **kwargs)`. It may leave out the engine. At
                `EXCEPTION_RAISED` it gets the error before `args`.
        """
        for event in events_in(event_name):
            earlier = self._handlers_of(event)
            takes_counter = event == Events.TERMINATE_SINGLE_EPOCH and _has_parameter(handler, _ITER_COUNTER)
            example_args = (None, *args) if event == Events.EXCEPTION_RAISED else args
            example_kwargs = kwargs | {_ITER_COUNTER: 0} if takes_counter else kwargs
            takes_engine = can_call(handler, None, *example_args, **example_kwargs)
            if not (takes_engine or can_call(handler, *example_args, **example_kwargs)):
                raise InputError(f"{handler!r} cannot be called with the arguments given, with or without the engine.")
            attached = _Attached(handler, getattr(event, "filter", None), takes_engine, takes_counter, args, kwargs)
            self._handlers[event] = [*earlier, attached]  # the old list may be firing
        return RemovableEventHandle(event_name, handler, self)

    def on(self, event_name: Any, *args: Any, **kwargs: Any) -> Callable[[Handler], Handler]:
        """Return a decorator that passes a function to `add_event_handler`, with these arguments."""

        def decorate(handler: Handler) -> Handler:
            self.add_event_handler(event_name, handler, *args, **kwargs)
            return handler

        return decorate

    def remove_event_handler(self, handler: Callable, event_name: Any) -> None:
        """Detach `handler` from the event `event_name`."""
        for event in events_in(event_name):
            self._handlers[event] = [one for one in self._handlers_of(event) if one.handler != handler]

    def has_event_handler(self, handler: Callable, event_name: Any = None) -> bool:
        """Return whether `handler` is attached to `event_name` or, by default, to any event."""
        events = self._handlers if event_name is None else events_in(event_name)
        return any(one.handler == handler for event in events for one in self._handlers.get(event, []))

    def fire_event(self, event_name: Hashable, *details: Any) -> None:
        """Call the handlers of `event_name` whose filters pass. They get `details` before their own arguments."""
        attached = self._handlers_of(event_name)
        self.last_event_name = event_name
        for handler, passes, takes_engine, takes_counter, args, kwargs in attached:
            if passes is None or passes(self, self._count_for(event_name)):
                first = (self,) if takes_engine else ()
                keywords = kwargs | {_ITER_COUNTER: self._in_epoch} if takes_counter else kwargs
                handler(*first, *details, *args, **keywords)

    def _handlers_of(self, event: Hashable) -> list[_Attached]:
        try:
            return self._handlers[event]
        except KeyError:
            raise InputError(f"{event!r} is not an event of this engine. See Events and register_events.") from None

    def _count_for(self, event: Hashable) -> int:
        if event is Events.GET_BATCH_STARTED:  # its iteration has not been counted yet
            return self.state.iteration + 1
        return getattr(self.state, State.event_to_attr.get(event, "iteration"), 0)


def can_call(function: Callable, /, *args: Any, **kwargs: Any) -> bool:
    """Return whether a function's signature takes these arguments."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # a builtin without a signature
        pass
    return True


def _has_parameter(function: Callable, name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
