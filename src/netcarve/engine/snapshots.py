"""Copies of the state that a failed or non-finite step must not leave changed."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

Slot = tuple[dict[str, Any], str]


def buffer_slots(model: nn.Module) -> list[Slot]:
    """Return the places where a model keeps its buffers. Unlike the tensors, the places outlast a move."""
    return [(m._buffers, name) for m in model.modules() for name, x in m._buffers.items() if x is not None]


class Snapshot:
    """The values of some tensors, in one flat copy per device and dtype so that a GPU needs few launches."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        groups: dict[tuple, list[Tensor]] = {}
        for tensor in tensors:
            groups.setdefault((tensor.device, tensor.dtype), []).append(tensor.detach())
        self._groups = [
            (group, _flatten_dense_tensors(group) if len(group) > 1 else group[0].flatten().clone())
            for group in groups.values()
        ]

    def restore(self, where: Tensor | None = None) -> None:
        """Put the values back; with a flag on their device, only if it is set, and without reading it."""
        for group, flat in self._groups:
            if where is not None:
                if flat.device != where.device:
                    continue
                flat = torch.where(where, flat, _flatten_dense_tensors(group))
            torch._foreach_copy_(group, _unflatten_dense_tensors(flat, group))

    def changes(self) -> list[Tensor]:
        """Return how far the tensors have moved since the snapshot, as flat floats."""
        changes = []
        for group, before in self._groups:
            now = _flatten_dense_tensors(group)
            difference = now - before if before.is_floating_point() else now.long() - before.long()
            changes.append(torch.where(now == before, 0, difference) * 1.0)  # an infinity less itself would be NaN
        return changes

    def restore_changed(self, changes: list[Tensor]) -> None:
        """Set the tensors to their saved values plus `changes`."""
        for (group, flat), change in zip(self._groups, changes):
            moved = flat + (change if flat.is_floating_point() else change.round().long())
            torch._foreach_copy_(group, _unflatten_dense_tensors(moved.to(flat.dtype), group))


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
