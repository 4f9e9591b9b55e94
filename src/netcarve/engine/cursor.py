"""Where a run stands in its data. A resumed run shuffles as before, and passes over the batches that are done."""

import itertools
import logging
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import IterableDataset

from netcarve.engine.sharing import Sharing, sampler_of

log = logging.getLogger(__name__)
END = object()
_ENDLESS_FACTOR = 10  # a stream that gives this many times its len() is taken to have no end,
_ENDLESS_BATCHES = 100  # but not before this many batches


class Cursor:
    """One pass over an engine's data.

    Attributes:
        size: The number of batches in the data, if that is certain.
        estimate: The length of an epoch that lasts until the data ends: a stream's len(), or that of the first epoch.
        taken: The batches of this pass that are done.
        has_run_out: Whether the last pass took all of `size`, and the next has not begun.
    """

    def __init__(self, sharing: Sharing | None) -> None:
        self.sharing = sharing
        self.size: int | None = None
        self.estimate: int | None = None
        self.taken = 0
        self.has_run_out = False
        self._batches: Iterator[Any] | None = None
        self._shuffle_state: dict[str, torch.Tensor] = {}  # the random state that made `_batches`

    def measure(self, data: Any) -> None:
        """Set `size`. Each worker of a stream batches its own share, so a stream's len() may err."""
        self.size = None if _is_stream(data) else self._shared_length(data)

    def estimate_from(self, data: Any) -> None:
        self.estimate = self._shared_length(data) if _is_stream(data) else None

    def _shared_length(self, data: Any) -> int | None:
        return self.sharing.length(_length(data)) if self.sharing else _length(data)

    def rewind(self, has_run_out: bool = False) -> None:
        """Make the next batch the first of a new pass."""
        self._batches = None
        self.taken = 0
        self.has_run_out = has_run_out

    def close(self) -> None:
        """Let go of the data's iterator, and with it a loader's workers. `fetch` finds the place again."""
        self._batches = None

    def fetch(self, data: Any) -> Any:
        """Return the next batch, or `END`. It counts as done only after `advance`."""
        if self._batches is None:
            self._batches = self._open(data)
        return next(self._batches, END)

    def advance(self) -> None:
        if self._batches is not None:  # or the step has changed the data
            self.taken += 1

    def gives_up_on_end(self, data: Any) -> bool:
        """Return whether a stream has run so far past its len() that it seems endless. If so, drop the estimate."""
        if self.estimate is None or self.taken < max(_ENDLESS_FACTOR * self.estimate, _ENDLESS_BATCHES):
            return False
        if _length(data) is None:
            return False
        log.warning(
            "The data has not ended after %d batches, though its len() is %d. Further epochs have that length. "
            "Pass epoch_length for data without an end.",
            self.taken,
            self.estimate,
        )
        self.estimate = None
        return True

    def _open(self, data: Any) -> Iterator[Any]:
        if self.sharing and self.sharing.team.size > 1:
            self.sharing.agree([])  # a handler may have drawn random numbers in one process alone
        generators = {"global": torch.default_generator, **_generators(data)}
        current = {name: generator.get_state() for name, generator in generators.items()}
        if self.taken == 0:
            self._shuffle_state = current
            return self._iterate(data)
        if data is None or isinstance(data, Iterator):
            return self._iterate(data)  # it cannot be replayed: the caller gives what is still to come
        for name, generator in generators.items():
            generator.set_state(self._shuffle_state.get(name, current[name]))
        batches = self._iterate(data)
        for _ in itertools.islice(batches, self.taken):
            pass
        for name, generator in generators.items():
            generator.set_state(current[name])
        return batches

    def _iterate(self, data: Any) -> Iterator[Any]:
        batches = itertools.repeat(None) if data is None else iter(data)
        return self.sharing.batches(batches) if self.sharing else batches

    def state_dict(self, data: Any) -> dict[str, Any]:
        return {
            "taken": self.taken,
            "shuffle": self._shuffle_state,
            "generators": {name: generator.get_state() for name, generator in _generators(data).items()},
            "size": self.size,
            "estimate": self.estimate,
            "has_run_out": self.has_run_out,
            "sampler_epoch": getattr(sampler_of(data), "epoch", None),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Take the saved place. `restore_shuffling` does the rest, once there is data."""
        self.rewind(saved.get("has_run_out", False))
        self.taken = saved["taken"]
        self.estimate = saved.get("estimate")
        self._shuffle_state = saved["shuffle"]


def restore_shuffling(data: Any, saved: dict[str, Any]) -> None:
    """Give a loader the generators and the sampler's epoch of a cursor's `state_dict`."""
    for name, generator in _generators(data).items():
        if name in saved["generators"]:
            generator.set_state(saved["generators"][name])
    sampler = sampler_of(data)
    if sampler is not None and saved["sampler_epoch"] is not None:
        sampler.set_epoch(saved["sampler_epoch"])


def _generators(data: Any) -> dict[str, torch.Generator]:
    """Return the generators that a DataLoader shuffles with, if it does not use the global one."""
    owners = {"loader": data, "sampler": getattr(data, "sampler", None)}
    generators = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
    return {name: generator for name, generator in generators.items() if isinstance(generator, torch.Generator)}


def _is_stream(data: Any) -> bool:
    return isinstance(data, IterableDataset) or isinstance(getattr(data, "dataset", None), IterableDataset)


def _length(data: Any) -> int | None:
    try:
        return (len(data) or None) if isinstance(data, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None
