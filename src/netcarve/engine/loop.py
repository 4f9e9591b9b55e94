"""The loop: call a function on each batch, and fire events around it."""

import functools
import inspect
import itertools
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from netcarve.engine.events import Events, Filter, Trigger
from netcarve.engine.sharing import Sharing, sampler_of
from netcarve.errors import InputError

Handler = TypeVar("Handler", bound=Callable[..., Any])
_BY_EPOCH = {Events.STARTED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED, Events.COMPLETED}
_SAVED = ("iteration", "epoch", "epoch_length", "max_epochs", "max_iters")
_END = object()


@dataclass
class State:
    iteration: int = 0  # from 1, over all epochs
    epoch: int = 0  # from 1
    epoch_length: int | None = None
    max_epochs: int | None = None
    max_iters: int | None = None
    output: Any = None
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
    """Runs `process_function(engine, batch)` over data.

    A process function may have a `running(engine)` context manager, which surrounds each run, and
    `state_dict()` and `load_state_dict()`, which join the engine's own. Its `sharing` keeps several processes in step.
    """

    def __init__(self, process_function: Callable[["Engine", Any], Any]) -> None:
        self.process_function = process_function
        self.state = State()
        self._sharing: Sharing | None = getattr(process_function, "sharing", None)
        self.should_terminate = self.should_terminate_single_epoch = False
        self._handlers: dict[Hashable, list[tuple[Callable, Callable, Filter | None]]] = {e: [] for e in Events}
        self._fresh = True  # whether the next run starts from the beginning
        self._in_epoch: int | None = None  # batches done in the open epoch
        self._batches: Iterator[Any] | None = None
        self._size: int | None = None  # of the data, in batches
        self._taken = 0  # batches done since the data's iterator was made
        self._shuffle: dict[str, torch.Tensor] = {}  # the random state that made it
        self._loaded: dict[str, Any] | None = None  # a checkpoint's cursor, until there is data for it

    def register_events(self, *events: Hashable) -> None:
        for event in events:
            self._handlers.setdefault(event, [])

    def add_event_handler(self, event_name: Any, handler: Callable, *args: Any, **kwargs: Any) -> Handle:
        """Call `handler(engine, *args, **kwargs)` at an event. It may leave out the engine."""
        for event, passes in Trigger.of(event_name).parts:
            if event not in self._handlers:
                raise InputError(f"{event!r} is not an event of this engine. See Events and register_events.")
            given = (None, *args) if event is Events.EXCEPTION_RAISED else args
            first = (self,) if _takes_engine(handler, given, kwargs) else ()
            call = functools.partial(_call, handler, first, args, kwargs)
            self._handlers[event] = [*self._handlers[event], (handler, call, passes)]
        return Handle(lambda: self.remove_event_handler(handler, event_name))

    def on(self, event_name: Any, *args: Any, **kwargs: Any) -> Callable[[Handler], Handler]:
        def decorate(handler: Handler) -> Handler:
            self.add_event_handler(event_name, handler, *args, **kwargs)
            return handler

        return decorate

    def remove_event_handler(self, handler: Callable, event_name: Any) -> None:
        for event, _ in Trigger.of(event_name).parts:
            self._handlers[event] = [entry for entry in self._handlers[event] if entry[0] != handler]

    def has_event_handler(self, handler: Callable, event_name: Any = None) -> bool:
        events = self._handlers if event_name is None else dict(Trigger.of(event_name).parts)
        return any(entry[0] == handler for event in events for entry in self._handlers.get(event, []))

    def fire_event(self, event_name: Hashable, *details: Any) -> None:
        for _, call, passes in self._handlers[event_name]:
            count = self.state.epoch if event_name in _BY_EPOCH else self.state.iteration
            if passes is None or passes(self, count + (event_name is Events.GET_BATCH_STARTED)):
                call(*details)

    def terminate(self) -> None:
        """End the run after this iteration. A later `run` carries on from there."""
        self.should_terminate = True

    def terminate_epoch(self) -> None:
        self.should_terminate_single_epoch = True

    def set_data(self, data: Iterable[Any]) -> None:
        self.state.dataloader, self._batches, self._taken = data, None, 0
        self._size = self._shared_length(data)
        if self._sharing:
            self._sharing.data, self._sharing.same = data, None

    def state_dict(self) -> dict[str, Any]:
        state = self.state
        own = {name: getattr(state, name) for name in _SAVED}
        cursor = {"in_epoch": self._in_epoch, "taken": self._taken, "shuffle": self._shuffle}
        cursor["generators"] = {name: own.get_state() for name, own in _generators(state.dataloader).items()}
        cursor |= {"size": self._size, "sampler_epoch": getattr(sampler_of(state.dataloader), "epoch", None)}
        step: Any = self.process_function
        return own | {"cursor": cursor, "step": step.state_dict() if hasattr(step, "state_dict") else None}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Make the next `run` carry on from a saved point, with the batches that were still to come."""
        for name in _SAVED:
            setattr(self.state, name, saved[name])
        cursor, self._batches, self._fresh = saved["cursor"], None, False
        self._in_epoch, self._taken, self._shuffle = cursor["in_epoch"], cursor["taken"], cursor["shuffle"]
        self._loaded = cursor
        if saved["step"] is not None:
            self.process_function.load_state_dict(saved["step"])  # type: ignore[attr-defined]

    def run(
        self,
        data: Iterable[Any] | None = None,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        epoch_length: int | None = None,
    ) -> State:
        """Run for `max_epochs` (by default one) or `max_iters`.

        A run that was stopped or loaded carries on. One that reached its end starts afresh.
        """
        self._prepare(data, max_epochs, max_iters, epoch_length)
        running: Callable[[Engine], AbstractContextManager] = getattr(self.process_function, "running", nullcontext)
        started = time.perf_counter()
        try:
            with running(self):
                self.fire_event(Events.STARTED)
                while not (self.should_terminate or self._finished()):
                    self._run_epoch()
                if self.should_terminate:
                    self.fire_event(Events.TERMINATE)
                self.state.times["COMPLETED"] = time.perf_counter() - started
                self._fresh = self._finished()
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
        """For an engine that takes turns with another: gives a function that runs one iteration on a batch.

        `data` is the loader of those batches, whose sampler tells of padding.
        """
        self.state.dataloader = self.state.dataloader if data is None else data

        def step(batch: Any) -> Any:
            self.state.batch, self.state.iteration = batch, self.state.iteration + 1
            self.fire_event(Events.ITERATION_STARTED)
            self.state.output = self.process_function(self, batch)
            self.fire_event(Events.ITERATION_COMPLETED)
            return self.state.output

        with getattr(self.process_function, "running", nullcontext)(self):
            yield step

    def _prepare(self, data: Any, max_epochs: int | None, max_iters: int | None, length: int | None) -> None:
        if max_epochs is not None and max_iters is not None:
            raise InputError("Pass max_epochs or max_iters, not both.")
        state = self.state
        if self._fresh:
            state.iteration, state.epoch, state.epoch_length = 0, 0, None
            state.max_epochs, state.max_iters = 1, None
            self._in_epoch, self._taken, self._batches = None, 0, None
        if max_epochs is not None or max_iters is not None:
            state.max_epochs, state.max_iters = max_epochs, max_iters
        if data is not None and data is not state.dataloader:
            state.dataloader, self._batches = data, None
        if state.dataloader is None:
            if not (length or state.epoch_length):
                raise InputError("run needs data, or an epoch_length to run without any.")
            state.dataloader = itertools.repeat(None)
        self._size = self._shared_length(state.dataloader)
        if self._loaded:
            self._restore(self._loaded)
        state.epoch_length = length or state.epoch_length or self._size
        self.should_terminate = self.should_terminate_single_epoch = self._fresh = False

    def _restore(self, cursor: dict[str, Any]) -> None:
        state, before, self._loaded = self.state, cursor["size"], None
        for name, generator in _generators(state.dataloader).items():
            generator.set_state(cursor["generators"].get(name, generator.get_state()))
        if (sampler := sampler_of(state.dataloader)) is not None and cursor["sampler_epoch"] is not None:
            sampler.set_epoch(cursor["sampler_epoch"])
        if self._size and before and self._size != before == state.epoch_length:  # as with fewer processes
            state.epoch_length, self._taken = self._size, self._taken * self._size // before
            self._in_epoch = self._in_epoch and self._in_epoch * self._size // before

    def _shared_length(self, data: Any) -> int | None:
        return self._sharing.length(_length(data)) if self._sharing else _length(data)

    def _iterate(self, data: Any) -> Iterator[Any]:
        return self._sharing.batches(iter(data)) if self._sharing else iter(data)

    def _finished(self) -> bool:
        state = self.state
        if state.max_iters is not None:
            return state.iteration >= state.max_iters
        return self._in_epoch is None and state.epoch >= (state.max_epochs or 0)

    def _run_epoch(self) -> None:
        state, fire, started = self.state, self.fire_event, time.perf_counter()
        if self._in_epoch is None:
            state.epoch += 1
            self._in_epoch = 0
            fire(Events.EPOCH_STARTED)
        while self._in_epoch != state.epoch_length and not self.should_terminate_single_epoch:
            if self.should_terminate:
                return
            if state.iteration == state.max_iters:
                break
            fire(Events.GET_BATCH_STARTED)
            state.batch = None
            if (batch := self._next_batch()) is _END:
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
            self._taken += 1
            fire(Events.ITERATION_COMPLETED)
        if self.should_terminate_single_epoch:
            self.should_terminate_single_epoch = False
            fire(Events.TERMINATE_SINGLE_EPOCH)
        if self._taken == self._size:
            self._batches, self._taken = None, 0
        self._in_epoch = None
        state.times["EPOCH_COMPLETED"] = time.perf_counter() - started
        fire(Events.EPOCH_COMPLETED)

    def _next_batch(self) -> Any:
        state = self.state
        if self._batches is None:
            self._batches = self._open()
        if (batch := next(self._batches, _END)) is not _END:
            return batch
        self.fire_event(Events.DATALOADER_STOP_ITERATION)
        if self._taken == 0:
            raise InputError(
                "The data gave no batch. If it is an iterator or a generator, it can be read only once: "
                "pass a list or a DataLoader to run several epochs."
            )
        self._batches, self._taken = None, 0
        return _END if state.epoch_length is None else self._next_batch()

    def _open(self) -> Iterator[Any]:
        data = self.state.dataloader
        if self._sharing and self._sharing.team.size > 1:
            self._sharing.agree([])  # a handler may have drawn random numbers in one process alone
        generators = {"global": torch.default_generator, **_generators(data)}
        now = {name: generator.get_state() for name, generator in generators.items()}
        if self._taken == 0:
            self._shuffle = now
            return self._iterate(data)
        if isinstance(data, Iterator):
            return self._iterate(data)  # it cannot be replayed: the caller gives what is still to come
        # Shuffle as before, and pass over the batches that are done.
        for name, generator in generators.items():
            generator.set_state(self._shuffle.get(name, now[name]))
        batches = self._iterate(data)
        for _ in itertools.islice(batches, self._taken):
            pass
        for name, generator in generators.items():
            generator.set_state(now[name])
        return batches


def _generators(data: Any) -> dict[str, torch.Generator]:
    """Those that a DataLoader shuffles with, if it does not use the global one."""
    owners = {"loader": data, "sampler": getattr(data, "sampler", None)}
    found = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
    return {name: generator for name, generator in found.items() if isinstance(generator, torch.Generator)}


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


def _length(data: Any) -> int | None:
    try:
        return (len(data) or None) if isinstance(data, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None
