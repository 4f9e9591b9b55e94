"""Keeps channels-last and sliced tensors away from the operations that some devices get wrong with them.

- CUDA, before PyTorch 2.14: the gradient of a padded average pool (pytorch/pytorch#188344).
- MPS: the gradients of batch norm and of pools (#175189, #175190), and a convolution's weight (#192212).
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_SENSITIVE = ("convolution", "batch_norm", "pool", "softmax")  # parts of the names of ATen operators
_is_contiguous = False


def is_contiguous() -> bool:
    """Return whether this is inside `contiguous`, where nothing should be made channels-last."""
    return _is_contiguous


@contextmanager
def contiguous() -> Iterator[None]:
    """Within this block, convolutions, batch norms and pools get only contiguous tensors, forward and backward."""
    global _is_contiguous
    before, _is_contiguous = _is_contiguous, True
    try:
        with _ContiguousInputs():
            yield
    finally:
        _is_contiguous = before


def unwatched() -> AbstractContextManager:
    """Suspend what `contiguous` does to each operation, for a block that is timed on the CPU."""
    return _disable_current_modes() if _is_contiguous else nullcontext()


class _ContiguousInputs(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if _is_sensitive(function):
            args = tuple(x.contiguous() if isinstance(x, Tensor) and x.ndim > 2 else x for x in args)
        return function(*args, **(kwargs or {}))


@functools.cache
def _is_sensitive(operator: Any) -> bool:
    return any(part in operator.name() for part in _SENSITIVE)


def padded_average_pool(pool: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return `pool(x)`, by way of the usual layout if the device's gradient may be wrong in channels-last."""
    is_mended = x.is_cpu or (x.is_cuda and torch.__version__ >= (2, 14))  # type: ignore[operator]
    if is_mended or x.ndim != 4 or x.stride(1) != 1 or not x.requires_grad:
        return pool(x)
    y = pool(x.clone(memory_format=torch.contiguous_format))
    return y if _is_contiguous else y.contiguous(memory_format=torch.channels_last)
