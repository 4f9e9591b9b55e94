"""Batches as people build them: tensors inside tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Return a copy of the containers in `value`, with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_tensors(function, item)
        return mapped
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, map_tensors(function, getattr(value, field.name)))
    return value


def tensors_in(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return tensors


def to_device(value: Any, device: torch.device, non_blocking: bool = False) -> Any:
    # A copy to the host that does not block would be read before it arrives.
    non_blocking = non_blocking and device.type != "cpu"
    return map_tensors(lambda x: x if x.device == device else x.to(device, non_blocking=non_blocking), value)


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
