"""The loop: call a function on each batch, and fire events around it."""

import functools
import inspect
import itertools
import logging
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset

from netcarve.engine.events import Events, Filter, Trigger
from netcarve.engine.sharing import Sharing, sampler_of
from netcarve.errors import InputError

log = logging.getLogger(__name__)
Handler = TypeVar("Handler", bound=Callable[..., Any])
_BY_EPOCH = {Events.STARTED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED, Events.COMPLETED}
_SAVED = ("iteration", "epoch", "epoch_length", "max_epochs", "max_iters")
_END = object()
_ENDLESS_FACTOR = 10  # a stream that gives this many times its len() is taken to have no end,
_ENDLESS_BATCHES = 100  # but not before this many batches


@dataclass
class State:
    """Where a run stands. Handlers read it as `engine.state`."""

    iteration: int = 0  # from 1, over all epochs
    epoch: int = 0  # from 1
    epoch_length: int | None = None  # only an estimate, if it comes from the len() of an IterableDataset
    max_epochs: int | None = None
    max_iters: int | None = None
    output: Any = None  # of the last iteration
    batch: Any = None
    dataloader: Any = None
    parts: list[Any] | None = None  # if processes have data of their own: the outputs that this one's metrics count
    metrics: dict[str, Any] = field(default_factory=dict)
    times: dict[str, float] = field(default_factory=dict)  # seconds, for EPOCH_COMPLETED and COMPLETED


class Handle:
    """Removes a handler, by `remove()` or at the end of a `with` block."""

    def __init__(self, remove: Callable[[], None]) -> None:
        self.remove = remove

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *details: object) -> None:
        self.remove()


class Engine:
    """Runs a function on each batch of some data, and fires `Events` around it.

    Args:
        process_function: Is called as `process_function(engine, batch)`, and its result becomes `state.output`.
            It may have a `running(engine)` context manager, which surrounds each run; `state_dict()` and
            `load_state_dict()`, which join the engine's own; and a `sharing`, which keeps several processes in step.
    """

    def __init__(self, process_function: Callable[["Engine", Any], Any]) -> None:
        self.process_function = process_function
        self.state = State()
        self._sharing: Sharing | None = getattr(process_function, "sharing", None)
        self.should_terminate = self.should_terminate_single_epoch = False
        self._handlers: dict[Hashable, list[tuple[Callable, Callable, Filter | None]]] = {e: [] for e in Events}
        self._restart = True  # whether the next run starts from the beginning
        self._in_epoch: int | None = None  # batches done in the open epoch
        self._batches: Iterator[Any] | None = None
        self._size: int | None = None  # of the data, in batches, if that is certain
        self._estimate: int | None = None  # the len() of a stream, if the epoch's length was taken from it
        self._consumed = 0  # batches done since the data's iterator was made
        self._shuffle_state: dict[str, torch.Tensor] = {}  # the random state that made it
        self._pending_cursor: dict[str, Any] | None = None  # a checkpoint's cursor, until there is data for it

    def register_events(self, *events: Hashable) -> None:
        """Add `events` of your own, for `fire_event` to fire."""
        for event in events:
            self._handlers.setdefault(event, [])

    def add_event_handler(self, event_name: Any, handler: Callable, *args: Any, **kwargs: Any) -> Handle:
        """Attach a handler to an event, and return a `Handle` that removes it.

        Args:
            event_name: An event, perhaps filtered or joined with others.
            handler: Is called as `handler(engine, *args, **kwargs)`. It may leave out the engine. At
                `EXCEPTION_RAISED` it gets the error before `args`.
        """
        for event, passes in Trigger.of(event_name).parts:
            if event not in self._handlers:
                raise InputError(f"{event!r} is not an event of this engine. See Events and register_events.")
            example_args = (None, *args) if event is Events.EXCEPTION_RAISED else args
            first = (self,) if _takes_engine(handler, example_args, kwargs) else ()
            call = functools.partial(_call, handler, first, args, kwargs)
            self._handlers[event] = [*self._handlers[event], (handler, call, passes)]  # the old list may be firing
        return Handle(lambda: self.remove_event_handler(handler, event_name))

    def on(self, event_name: Any, *args: Any, **kwargs: Any) -> Callable[[Handler], Handler]:
        """Return a decorator that passes a function to `add_event_handler`, with these arguments."""

        def decorate(handler: Handler) -> Handler:
            self.add_event_handler(event_name, handler, *args, **kwargs)
            return handler

        return decorate

    def remove_event_handler(self, handler: Callable, event_name: Any) -> None:
        """Detach `handler` from the event `event_name`."""
        for event, _ in Trigger.of(event_name).parts:
            self._handlers[event] = [entry for entry in self._handlers[event] if entry[0] != handler]

    def has_event_handler(self, handler: Callable, event_name: Any = None) -> bool:
        """Return whether `handler` is attached to `event_name` or, by default, to any event."""
        events = self._handlers if event_name is None else dict(Trigger.of(event_name).parts)
        return any(entry[0] == handler for event in events for entry in self._handlers.get(event, []))

    def fire_event(self, event_name: Hashable, *details: Any) -> None:
        """Call the handlers of `event_name` whose filters pass. They get `details` before their own arguments."""
        for _, call, passes in self._handlers[event_name]:
            if passes is None or passes(self, self._count_for(event_name)):
                call(*details)

    def _count_for(self, event: Hashable) -> int:
        if event is Events.GET_BATCH_STARTED:  # its iteration has not been counted yet
            return self.state.iteration + 1
        return self.state.epoch if event in _BY_EPOCH else self.state.iteration

    def terminate(self) -> None:
        """End the run after this iteration. A later `run` carries on from there."""
        self.should_terminate = True

    def terminate_epoch(self) -> None:
        """End the epoch after this iteration, and go on with the next."""
        self.should_terminate_single_epoch = True

    def set_data(self, data: Iterable[Any]) -> None:
        """Take the next batches from the start of `data`."""
        self.state.dataloader = data
        self._drop_iterator()
        self._size = self._exact_length(data)
        if self._sharing:
            self._sharing.data, self._sharing.same_data = data, None

    def state_dict(self) -> dict[str, Any]:
        """Return the counts, the position in the data, and the state of the process function."""
        data = self.state.dataloader
        cursor = {
            "in_epoch": self._in_epoch,
            "taken": self._consumed,
            "shuffle": self._shuffle_state,
            "generators": {name: generator.get_state() for name, generator in _generators(data).items()},
            "size": self._size,
            "estimate": self._estimate,
            "sampler_epoch": getattr(sampler_of(data), "epoch", None),
        }
        step = self.process_function.state_dict() if hasattr(self.process_function, "state_dict") else None
        return {name: getattr(self.state, name) for name in _SAVED} | {"cursor": cursor, "step": step}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Make the next `run` carry on from `saved`, a `state_dict()`, with the batches that were still to come."""
        for name in _SAVED:
            setattr(self.state, name, saved[name])
        self._pending_cursor = cursor = saved["cursor"]
        self._in_epoch = cursor["in_epoch"]
        self._consumed = cursor["taken"]
        self._shuffle_state = cursor["shuffle"]
        self._estimate = cursor.get("estimate")
        self._batches = None
        self._restart = False
        if saved["step"] is not None:
            self.process_function.load_state_dict(saved["step"])  # type: ignore[attr-defined]

    def run(
        self,
        data: Iterable[Any] | None = None,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        epoch_length: int | None = None,
    ) -> State:
        """Run, and return the state. A run that was stopped or loaded carries on, and one that ended starts afresh.

        Args:
            data: The batches. By default they are those of the last run.
            max_epochs: The number of epochs, by default one.
            max_iters: The number of iterations, in place of `max_epochs`.
            epoch_length: The iterations of an epoch, by default one pass over `data`.
        """
        self._prepare(data, max_epochs, max_iters, epoch_length)
        started = time.perf_counter()
        try:
            with self._running():
                self.fire_event(Events.STARTED)
                while not (self.should_terminate or self._finished()):
                    self._run_epoch()
                if self.should_terminate:
                    self.fire_event(Events.TERMINATE)
                self.state.times["COMPLETED"] = time.perf_counter() - started
                self._restart = self._finished()
                self.fire_event(Events.COMPLETED)
        except BaseException as error:
            if not self._handlers[Events.EXCEPTION_RAISED]:
                raise
            self.fire_event(Events.EXCEPTION_RAISED, error)
        finally:
            if not isinstance(self.state.dataloader, Iterator):
                self._batches = None  # lets a loader's workers go
        return self.state

    @contextmanager
    def stepping(self, data: Any = None) -> Iterator[Callable[[Any], Any]]:
        """Yield a function that runs one iteration on a batch, for an engine that takes turns with another.

        Args:
            data: The loader of those batches. Its sampler tells which samples are padding.
        """
        if data is not None:
            self.state.dataloader = data
        with self._running():
            yield self._step

    def _step(self, batch: Any) -> Any:
        self.state.batch = batch
        self.state.iteration += 1
        self.fire_event(Events.ITERATION_STARTED)
        self.state.output = self.process_function(self, batch)
        self.fire_event(Events.ITERATION_COMPLETED)
        return self.state.output

    def _running(self) -> AbstractContextManager:
        return getattr(self.process_function, "running", nullcontext)(self)

    def _drop_iterator(self) -> None:
        self._batches = None
        self._consumed = 0

    def _prepare(self, data: Any, max_epochs: int | None, max_iters: int | None, length: int | None) -> None:
        if max_epochs is not None and max_iters is not None:
            raise InputError("Pass max_epochs or max_iters, not both.")
        state = self.state
        if self._restart:
            state.iteration = state.epoch = 0
            state.epoch_length = self._in_epoch = self._estimate = None
            state.max_epochs, state.max_iters = 1, None
            self._drop_iterator()
        if max_epochs is not None or max_iters is not None:
            state.max_epochs, state.max_iters = max_epochs, max_iters
        if data is not None and data is not state.dataloader:
            state.dataloader, self._batches = data, None
        if state.dataloader is None:
            if not (length or state.epoch_length):
                raise InputError("run needs data, or an epoch_length to run without any.")
            state.dataloader = itertools.repeat(None)
        self._size = self._exact_length(state.dataloader)
        if self._pending_cursor:
            self._restore(self._pending_cursor)
        if length:
            self._estimate = None
        elif state.epoch_length is None and _is_stream(state.dataloader):
            self._estimate = self._shared_length(state.dataloader)
        state.epoch_length = length or state.epoch_length or self._size or self._estimate
        self.should_terminate = self.should_terminate_single_epoch = self._restart = False

    def _restore(self, cursor: dict[str, Any]) -> None:
        self._pending_cursor = None
        for name, generator in _generators(self.state.dataloader).items():
            if name in cursor["generators"]:
                generator.set_state(cursor["generators"][name])
        sampler = sampler_of(self.state.dataloader)
        if sampler is not None and cursor["sampler_epoch"] is not None:
            sampler.set_epoch(cursor["sampler_epoch"])
        old_size = cursor["size"]
        if self._size and old_size and old_size == self.state.epoch_length:  # fewer processes change the size
            self.state.epoch_length = self._size
            self._consumed = self._consumed * self._size // old_size
            if self._in_epoch:
                self._in_epoch = self._in_epoch * self._size // old_size

    def _shared_length(self, data: Any) -> int | None:
        return self._sharing.length(_length(data)) if self._sharing else _length(data)

    def _exact_length(self, data: Any) -> int | None:
        return None if _is_stream(data) else self._shared_length(data)

    def _ends_with_data(self) -> bool:
        """Return whether an epoch lasts until the data ends, and not for a number of batches."""
        return self.state.epoch_length in (None, self._estimate)

    def _epoch_is_full(self) -> bool:
        if not self._ends_with_data():
            return self._in_epoch == self.state.epoch_length
        if self._estimate is None or self._consumed < max(_ENDLESS_FACTOR * self._estimate, _ENDLESS_BATCHES):
            return False
        log.warning(
            "The data has not ended after %d batches, though its len() is %d. Further epochs have that length. "
            "Pass epoch_length for data without an end.",
            self._consumed,
            self._estimate,
        )
        self._estimate = None
        return True

    def _iterate(self, data: Any) -> Iterator[Any]:
        return self._sharing.batches(iter(data)) if self._sharing else iter(data)

    def _finished(self) -> bool:
        state = self.state
        if state.max_iters is not None:
            return state.iteration >= state.max_iters
        return self._in_epoch is None and state.epoch >= (state.max_epochs or 0)

    def _run_epoch(self) -> None:
        state, fire = self.state, self.fire_event
        started = time.perf_counter()
        if self._in_epoch is None:
            state.epoch += 1
            self._in_epoch = 0
            fire(Events.EPOCH_STARTED)
        while not (self._epoch_is_full() or self.should_terminate_single_epoch):
            if self.should_terminate:
                return
            if state.iteration == state.max_iters:
                break
            fire(Events.GET_BATCH_STARTED)
            state.batch = None
            batch = self._next_batch()
            if batch is _END:
                break
            state.batch = batch
            state.iteration += 1
            try:
                fire(Events.GET_BATCH_COMPLETED)
                fire(Events.ITERATION_STARTED)
                state.output = self.process_function(self, state.batch)
            except BaseException:
                state.iteration -= 1  # so that a resumed run does this batch again
                raise
            self._in_epoch += 1
            self._consumed += 1
            fire(Events.ITERATION_COMPLETED)
        if self.should_terminate_single_epoch:
            self.should_terminate_single_epoch = False
            fire(Events.TERMINATE_SINGLE_EPOCH)
        starts_anew = self._estimate is not None and self._ends_with_data()  # also after `terminate_epoch`
        if starts_anew or self._consumed == self._size:
            self._drop_iterator()
        self._in_epoch = None
        state.times["EPOCH_COMPLETED"] = time.perf_counter() - started
        fire(Events.EPOCH_COMPLETED)

    def _next_batch(self) -> Any:
        if self._batches is None:
            self._batches = self._open()
        batch = next(self._batches, _END)
        if batch is not _END:
            return batch
        self.fire_event(Events.DATALOADER_STOP_ITERATION)
        if self._consumed == 0:
            raise InputError(
                "The data gave no batch. If it is an iterator or a generator, it can be read only once: "
                "pass a list or a DataLoader to run several epochs."
            )
        self._drop_iterator()
        return _END if self._ends_with_data() else self._next_batch()

    def _open(self) -> Iterator[Any]:
        data = self.state.dataloader
        if self._sharing and self._sharing.team.size > 1:
            self._sharing.agree([])  # a handler may have drawn random numbers in one process alone
        generators = {"global": torch.default_generator, **_generators(data)}
        current = {name: generator.get_state() for name, generator in generators.items()}
        if self._consumed == 0:
            self._shuffle_state = current
            return self._iterate(data)
        if isinstance(data, Iterator):
            return self._iterate(data)  # it cannot be replayed: the caller gives what is still to come
        # Shuffle as before, and pass over the batches that are done.
        for name, generator in generators.items():
            generator.set_state(self._shuffle_state.get(name, current[name]))
        batches = self._iterate(data)
        for _ in itertools.islice(batches, self._consumed):
            pass
        for name, generator in generators.items():
            generator.set_state(current[name])
        return batches


def _generators(data: Any) -> dict[str, torch.Generator]:
    """Return the generators that a DataLoader shuffles with, if it does not use the global one."""
    owners = {"loader": data, "sampler": getattr(data, "sampler", None)}
    generators = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
    return {name: generator for name, generator in generators.items() if isinstance(generator, torch.Generator)}


def _call(handler: Callable, first: tuple, args: tuple, kwargs: dict, *details: Any) -> None:
    handler(*first, *details, *args, **kwargs)


def _takes_engine(handler: Callable, args: tuple, kwargs: dict) -> bool:
    for first in ((None,), ()):
        try:
            inspect.signature(handler).bind(*first, *args, **kwargs)
            return bool(first)
        except TypeError:
            continue
        except ValueError:  # a builtin without a signature
            return True
    raise InputError(f"{handler!r} cannot be called with the arguments given, with or without the engine.")


def _is_stream(data: Any) -> bool:
    """Return whether the batches come from an IterableDataset. Each worker batches its own share, so len() may err."""
    return isinstance(data, IterableDataset) or isinstance(getattr(data, "dataset", None), IterableDataset)


def _length(data: Any) -> int | None:
    try:
        return (len(data) or None) if isinstance(data, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None
