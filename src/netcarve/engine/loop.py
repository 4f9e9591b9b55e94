"""The loop: call a function on each batch, and fire events around it."""

import inspect
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from netcarve.engine import ignite
from netcarve.engine.cursor import END, Cursor, restore_shuffling
from netcarve.engine.events import Events
from netcarve.engine.handlers import can_call
from netcarve.engine.sharing import Sharing
from netcarve.engine.state import State
from netcarve.errors import InputError

log = logging.getLogger(__name__)
_progress_log = logging.getLogger("netcarve.engine.progress")
_progress_log.setLevel(logging.WARNING)  # a search has hundreds of runs
# As in Ignite, these values of `should_terminate` and `should_terminate_single_epoch` leave an event out.
_SKIP_COMPLETED, _SKIP_EPOCH_COMPLETED = "skip_completed", "skip_epoch_completed"


class Engine(ignite.PassesForIgnite):
    """Runs a function on each batch of some data, and fires `Events` around it.

    Args:
        process_function: Is called as `process_function(engine, batch)`, and its result becomes `state.output`.
            It may have a `running(engine)` context manager, which surrounds each run; `state_dict()` and
            `load_state_dict()`, which join the engine's own; and a `sharing`, which keeps several processes in step.

    Attributes:
        state: Where the run stands.
        state_dict_user_keys: The names of further attributes of `state` that `state_dict` is to hold.
        logger: Tells of each run and epoch, once its level is set to INFO.
    """

    def __init__(self, process_function: Callable[["Engine", Any], Any]) -> None:
        if not can_call(process_function, self, None):
            raise InputError(f"An engine needs a function of (engine, batch), but was given {process_function!r}.")
        super().__init__()
        self.process_function = process_function
        self.state_dict_user_keys: list[str] = []
        self.logger = _progress_log
        self.should_terminate: bool | str = False
        self.should_terminate_single_epoch: bool | str = False
        self.should_interrupt = False
        sharing = self._hook("sharing")
        self._cursor = Cursor(sharing if isinstance(sharing, Sharing) else None)
        self._saved_cursor: dict[str, Any] | None = None  # a checkpoint's, until there is data for it
        self._head_start = 0  # batches of the next epoch that a state in Ignite's form counts as done
        self._has_completed = self._is_interrupted = False
        self._run_started = self._epoch_started = 0.0

    def _hook(self, name: str) -> Any:
        """Return an attribute of the process function, or None. One that a mock would make up does not count."""
        is_defined = inspect.getattr_static(self.process_function, name, None) is not None
        return getattr(self.process_function, name) if is_defined else None

    def terminate(self, skip_completed: bool = False) -> None:
        """End the run after this iteration, with `TERMINATE` and, unless skipped, `COMPLETED`. `run` carries it on."""
        self.should_terminate = _SKIP_COMPLETED if skip_completed else True

    def terminate_epoch(self, skip_epoch_completed: bool = False) -> None:
        """End the epoch after this iteration, with `TERMINATE_SINGLE_EPOCH` and, unless skipped, `EPOCH_COMPLETED`.

        If an epoch is one pass over the data, the next one begins at its start.
        """
        self.should_terminate_single_epoch = _SKIP_EPOCH_COMPLETED if skip_epoch_completed else True

    def interrupt(self) -> None:
        """Return from `run` after this iteration, with `INTERRUPT`. The next `run` goes on as if nothing had been."""
        self.should_interrupt = True

    def set_data(self, data: Iterable[Any]) -> None:
        """Take the next batches from the start of `data`. The length of an epoch stays."""
        self.state.dataloader = data
        self._cursor.rewind()
        self._cursor.measure(data)
        if sharing := self._cursor.sharing:
            sharing.data, sharing.same_data = data, None

    def state_dict(self) -> dict[str, Any]:
        """Return the counts, the position in the data, and the state of the process function."""
        limit = "max_epochs" if self.state.max_iters is None else "max_iters"
        names = ("iteration", "epoch", "epoch_length", limit, *self.state_dict_user_keys)
        place = {"in_epoch": self._in_epoch, "head_start": self._head_start}
        save_step = self._hook("state_dict")
        return {
            **{name: getattr(self.state, name) for name in names},
            "cursor": self._cursor.state_dict(self.state.dataloader) | place,
            "step": save_step() if save_step else None,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Make the next `run` carry on from `saved`, a `state_dict()`, with the batches that were still to come.

        It may also be in Ignite's form, such as `{"epoch": 3, "max_epochs": 10, "epoch_length": 50}`. That does not
        say where the data stood, so the data starts from its beginning.
        """
        if missing := [name for name in self.state_dict_user_keys if name not in saved]:
            raise InputError(f"The saved state lacks {missing[0]!r}, which is among state_dict_user_keys.")
        state = self.state
        self._saved_cursor = cursor = saved.get("cursor")
        if cursor:
            state.iteration, state.epoch = saved["iteration"], saved["epoch"]
            self._in_epoch, self._head_start = cursor["in_epoch"], cursor.get("head_start", 0)
            self._cursor.load_state_dict(cursor)
        else:
            state.iteration, state.epoch = ignite.counts_of(saved)
            self._in_epoch, self._head_start = None, state.iteration % (saved.get("epoch_length") or 1)
            self._cursor = Cursor(self._cursor.sharing)
        for name in ("epoch_length", "max_epochs", "max_iters", *self.state_dict_user_keys):
            setattr(state, name, saved.get(name))
        self._has_completed = self._is_interrupted = False
        if saved.get("step") is not None:
            self._hook("load_state_dict")(saved["step"])

    def run(
        self,
        data: Iterable[Any] | None = None,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        epoch_length: int | None = None,
    ) -> State:
        """Run, and return the state. A run that was stopped or loaded carries on, and one that ended starts afresh.

        To start a stopped run afresh, set its `state.max_epochs` (or `max_iters`) to None. To lengthen one that has
        ended, raise that.

        Args:
            data: The batches. By default they are those of the last run. Without any, each batch is None.
            max_epochs: The number of epochs, by default one.
            max_iters: The number of iterations, in place of `max_epochs`.
            epoch_length: The iterations of an epoch, by default one pass over `data`.
        """
        self._prepare(data, max_epochs, max_iters, epoch_length)
        try:
            with self._running():
                self._run()
        except BaseException as error:
            if not self._handlers[Events.EXCEPTION_RAISED]:
                raise
            self.fire_event(Events.EXCEPTION_RAISED, error)
        finally:
            if not (self._is_interrupted or isinstance(self.state.dataloader, Iterator)):
                self._cursor.close()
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
        return (self._hook("running") or nullcontext)(self)

    def _prepare(self, data: Any, max_epochs: int | None, max_iters: int | None, length: int | None) -> None:
        if max_epochs is not None and max_iters is not None:
            raise InputError("Pass max_epochs or max_iters, not both.")
        state = self.state
        if data is not None and data is not state.dataloader:
            state.dataloader = data
            self._cursor.close()
        if state.dataloader is None:
            length = length or state.epoch_length
            if not length:
                raise InputError("run needs data, or an epoch_length to run without any.")
        has_limit = state.max_epochs is not None or state.max_iters is not None
        if not has_limit or (self._has_completed and self._finished()):
            self._start_afresh(max_epochs)
        if max_epochs is not None or max_iters is not None:
            state.max_epochs, state.max_iters = max_epochs, max_iters
        cursor = self._cursor
        cursor.measure(state.dataloader)
        if self._saved_cursor:
            self._restore(self._saved_cursor)
        if length:
            cursor.estimate = None
        elif state.epoch_length is None:
            cursor.estimate_from(state.dataloader)
        state.epoch_length = length or state.epoch_length or cursor.size or cursor.estimate
        if not self._is_interrupted:
            self.should_terminate = self.should_terminate_single_epoch = self.should_interrupt = False
        self._has_completed = False

    def _start_afresh(self, max_epochs: int | None) -> None:
        state = self.state
        if state.max_epochs and max_epochs and max_epochs > state.max_epochs:
            log.warning(
                "This engine has ended, so it starts again at epoch 1, where Ignite's would go on from epoch %d. "
                "To go on, raise state.max_epochs before the run. To start again quietly, set it to None.",
                state.epoch + 1,
            )
        state.iteration = state.epoch = self._head_start = 0
        state.epoch_length = self._in_epoch = self._saved_cursor = None
        state.max_epochs, state.max_iters = 1, None
        self._cursor = Cursor(self._cursor.sharing)
        self._is_interrupted = False

    def _restore(self, saved: dict[str, Any]) -> None:
        self._saved_cursor = None
        restore_shuffling(self.state.dataloader, saved)
        size, old_size = self._cursor.size, saved["size"]
        if size and old_size and old_size == self.state.epoch_length:  # fewer processes change the size
            self.state.epoch_length = size
            self._cursor.taken = self._cursor.taken * size // old_size
            if self._in_epoch:
                self._in_epoch = self._in_epoch * size // old_size

    def _finished(self) -> bool:
        state = self.state
        if state.max_iters is not None:
            return state.iteration >= state.max_iters
        return self._in_epoch is None and state.epoch >= (state.max_epochs or 0)

    def _run(self) -> None:
        was_interrupted, self._is_interrupted = self._is_interrupted, False
        if not was_interrupted:
            self._run_started = self._epoch_started = time.perf_counter()
            self.logger.info("The run starts after %d iterations.", self.state.iteration)
            self.fire_event(Events.STARTED)
        elif self._in_epoch is not None:
            self._run_epoch()  # even after the last of `max_iters`, its events are still to come
        while not (self.should_terminate or self.should_interrupt or self._finished()):
            self._run_epoch()
        if self.should_terminate:
            self.fire_event(Events.TERMINATE)
        elif self.should_interrupt:
            self.fire_event(Events.INTERRUPT)
            self.should_interrupt, self._is_interrupted = False, True
            return
        self._has_completed = True
        self._complete(Events.COMPLETED, self._run_started, is_skipped=self.should_terminate == _SKIP_COMPLETED)

    def _complete(self, event: Events, started: float, is_skipped: bool) -> None:
        """End an epoch or the run. Its handlers see the time so far, and afterwards their own time counts too."""
        self.state.times[event.name] = time.perf_counter() - started
        if not is_skipped:
            self.fire_event(event)
        self.state.times[event.name] = seconds = time.perf_counter() - started
        self.logger.info("%s: epoch %d, in %.3f seconds.", event.name, self.state.epoch, seconds)

    def _run_epoch(self) -> None:
        state = self.state
        if self._in_epoch is None:
            state.epoch += 1
            self._in_epoch, self._head_start = self._head_start, 0
            self._epoch_started = time.perf_counter()
            self.fire_event(Events.EPOCH_STARTED)
        while not (self.should_interrupt or self._epoch_is_full() or self.should_terminate_single_epoch):
            if self.should_terminate:
                return
            if state.iteration == state.max_iters or not self._run_iteration():
                break
        if not self.should_interrupt:
            self._end_epoch()

    def _end_epoch(self) -> None:
        cursor = self._cursor
        is_one_pass = self._ends_with_data() or self.state.epoch_length == cursor.size
        request, self.should_terminate_single_epoch = self.should_terminate_single_epoch, False
        if request:
            self.fire_event(Events.TERMINATE_SINGLE_EPOCH)
        if cursor.taken == cursor.size:
            cursor.rewind(has_run_out=True)
        elif request and is_one_pass and not isinstance(self.state.dataloader, Iterator):
            cursor.rewind()
        self._in_epoch = None
        self._complete(Events.EPOCH_COMPLETED, self._epoch_started, is_skipped=request == _SKIP_EPOCH_COMPLETED)

    def _ends_with_data(self) -> bool:
        """Return whether an epoch lasts until the data ends, and not for a number of batches."""
        return self.state.epoch_length in (None, self._cursor.estimate)

    def _epoch_is_full(self) -> bool:
        if self._ends_with_data():
            return self._cursor.gives_up_on_end(self.state.dataloader)
        return self._in_epoch == self.state.epoch_length

    def _run_iteration(self) -> bool:
        """Process the next batch. Return False if the data has ended instead, and with it the epoch."""
        state = self.state
        has_data = state.dataloader is not None
        if has_data:
            self.fire_event(Events.GET_BATCH_STARTED)
        state.batch = None
        batch = self._next_batch()
        if batch is END:
            return False
        state.batch = batch
        state.iteration += 1
        try:
            if has_data:
                self.fire_event(Events.GET_BATCH_COMPLETED)
            self.fire_event(Events.ITERATION_STARTED)
            state.output = self.process_function(self, state.batch)
        except BaseException:
            state.iteration -= 1  # so that a resumed run does this batch again
            raise
        self._in_epoch = (self._in_epoch or 0) + 1
        self._cursor.advance()
        self.fire_event(Events.ITERATION_COMPLETED)
        return True

    def _next_batch(self) -> Any:
        state, cursor = self.state, self._cursor
        if cursor.has_run_out:
            cursor.has_run_out = False
            self.fire_event(Events.DATALOADER_STOP_ITERATION)
        batch = cursor.fetch(state.dataloader)
        if batch is not END:
            return batch
        was_empty = cursor.taken == 0
        self.fire_event(Events.DATALOADER_STOP_ITERATION)
        if was_empty:
            raise InputError(
                "The data gave no batch. If it is an iterator or a generator, it can be read only once: "
                "pass a list or a DataLoader to run several epochs."
            )
        cursor.rewind()
        if state.epoch_length is None:
            state.epoch_length = cursor.estimate = self._in_epoch or None
        return END if self._ends_with_data() else self._next_batch()
