"""Copies of the state that a failed or non-finite step must not leave changed."""

import functools
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._utils import _unflatten_dense_tensors

Slot = tuple[dict[str, Any], str]


def buffer_slots(model: nn.Module) -> list[Slot]:
    """Return the places where a model keeps its buffers. Unlike the tensors, the places outlast a move."""
    return [(m._buffers, name) for m in model.modules() for name, x in m._buffers.items() if x is not None]


def _places(tensors: list[Tensor]) -> list[tuple]:
    return [(id(tensor), tensor.data_ptr(), tensor.shape) for tensor in tensors]


class _Copy:
    """Flat memory for some tensors of one device and dtype, with a view of it in the shape of each."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.flat = tensors[0].new_empty(sum(tensor.numel() for tensor in tensors))
        self.views = _unflatten_dense_tensors(self.flat, tensors)


class Snapshot:
    """The values of some tensors. Once it is made, taking and restoring them costs a GPU only a few launches."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        tensors = list(tensors)
        self._places = _places(tensors)
        groups: dict[tuple, list[Tensor]] = {}
        for tensor in tensors:
            groups.setdefault((tensor.device, tensor.dtype), []).append(tensor.detach())
        self._groups = list(groups.values())
        self._saved = list(map(_Copy, self._groups))
        self.take()

    @functools.cached_property
    def _scratch(self) -> list[_Copy]:
        return list(map(_Copy, self._groups))

    def is_of(self, tensors: list[Tensor]) -> bool:
        """Return whether these are still the tensors, in the same memory, that the snapshot follows."""
        return _places(tensors) == self._places

    def take(self) -> None:
        """Save the values that the tensors have now."""
        for group, saved in zip(self._groups, self._saved):
            torch._foreach_copy_(saved.views, group)

    def restore(self) -> None:
        for group, saved in zip(self._groups, self._saved):
            torch._foreach_copy_(group, saved.views)

    def restore_if(self, flag: Tensor) -> None:
        """Put the values back if a flag on their device is set, without reading it."""
        for group, saved, now in zip(self._groups, self._saved, self._scratch):
            if saved.flat.device == flag.device:
                torch._foreach_copy_(now.views, group)
                torch.where(flag, saved.flat, now.flat, out=now.flat)
                torch._foreach_copy_(group, now.views)

    def changes(self) -> list[Tensor]:
        """Return how far the tensors have moved since the snapshot, as flat floats."""
        changes = []
        for group, saved, scratch in zip(self._groups, self._saved, self._scratch):
            torch._foreach_copy_(scratch.views, group)
            before, now = saved.flat, scratch.flat
            difference = now - before if before.is_floating_point() else now.long() - before.long()
            changes.append(torch.where(now == before, 0, difference) * 1.0)  # an infinity less itself would be NaN
        return changes

    def restore_changed(self, changes: list[Tensor]) -> None:
        """Set the tensors to their saved values plus `changes`."""
        for group, saved, scratch, change in zip(self._groups, self._saved, self._scratch, changes):
            scratch.flat.copy_(saved.flat + (change if saved.flat.is_floating_point() else change.round().long()))
            torch._foreach_copy_(group, scratch.views)


@contextmanager
def scratch_buffers(model: nn.Module) -> Iterator[None]:
    """Let a model work on copies of its buffers, so that its batch-norm statistics stay as they are."""
    kept = [(table, name, table[name]) for table, name in buffer_slots(model)]
    for table, name, tensor in kept:
        table[name] = tensor.clone()
    try:
        yield
    finally:
        for table, name, tensor in kept:
            table[name] = tensor


def random_state(device: torch.device) -> dict[str, Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if device.type in ("cuda", "mps", "xpu"):
        state[device.type] = getattr(torch, device.type).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type], device)


@contextmanager
def scratch_random(device: torch.device) -> Iterator[None]:
    """Put PyTorch's random state back at the end of a block."""
    before = random_state(device)
    try:
        yield
    finally:
        set_random_state(before, device)


def all_random_state(device: torch.device) -> dict[str, Any]:
    """Return the random states of PyTorch, Python and NumPy, in a form that loads without running code."""
    name, keys, *rest = np.random.get_state()
    return {"torch": random_state(device), "python": random.getstate(), "numpy": (name, [*map(int, keys)], *rest)}


def set_all_random_state(saved: Any, device: torch.device) -> None:
    set_random_state(saved["torch"], device)
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
