"""Batches as people build them: tensors inside tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def map_tensors(function: Callable[[Any], Any], value: Any, kinds: tuple[type, ...] = (Tensor,)) -> Any:
    """Return a copy of the containers in `value`, with `function` applied to each tensor, or each of `kinds`."""
    if isinstance(value, kinds):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item, kinds) for item in value]
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_tensors(function, item, kinds)
        return mapped
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, map_tensors(function, getattr(value, field.name), kinds))
    return value


def tensors_in(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return tensors


def copied(batch: Any) -> Any:
    """Return a copy of a batch, with its tensors and arrays."""
    return map_tensors(_copy, batch, (Tensor, np.ndarray))


def _copy(x: Tensor | np.ndarray) -> Tensor | np.ndarray:
    if isinstance(x, np.ndarray):
        return np.copy(x, subok=True)
    if x.is_cpu and x.layout == torch.strided and x.is_pinned():  # only pinned memory is uploaded without blocking
        return torch.empty_like(x, pin_memory=True).copy_(x)
    return x.clone()


def to_device(value: Any, device: torch.device, non_blocking: bool = False, always_copy: bool = False) -> Any:
    # A copy to the host that does not block would be read before it arrives.
    non_blocking = non_blocking and device.type != "cpu"

    def move(x: Tensor) -> Tensor:
        if x.device != device:
            return x.to(device, non_blocking=non_blocking)
        return x.clone() if always_copy else x

    return map_tensors(move, value)


def batch_size(batch: Any) -> int:
    return next((len(x) for x in tensors_in(batch) if x.ndim), 1)


def rows(batch: Any, which: slice | list[int]) -> Any:
    """Return some samples of a batch. Tensors of another length are kept whole."""
    size = batch_size(batch)
    return map_tensors(lambda x: x[which] if x.ndim and len(x) == size else x, batch)


def split(batch: Any, pieces: int) -> list[Any]:
    """Cut a batch into pieces whose sizes differ by at most one."""
    size = batch_size(batch)
    return [rows(batch, slice(size * index // pieces, size * (index + 1) // pieces)) for index in range(pieces)]


def join(pieces: list[Any]) -> Any:
    """Undo `split` on the pieces' outputs. Scalars are averaged."""
    if len(pieces) == 1:
        return pieces[0]
    columns = zip(*map(tensors_in, pieces))
    return map_tensors(lambda x: torch.cat(next(columns)) if x.ndim else sum(next(columns)) / len(pieces), pieces[0])
