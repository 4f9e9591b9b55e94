"""Lets code that was written for PyTorch's usual layout run on channels-last tensors, which `view` may refuse."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from netcarve.patching import patch_forward

_thread = threading.local()


def call_with_copying_views(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function of PyTorch. If it is a `view` that the tensor's layout does not allow, view a copy."""
    if function in (Tensor.view, Tensor.view_as) and not args[0].is_contiguous():
        try:
            return function(*args, **kwargs)
        except RuntimeError:
            args = (args[0].contiguous(), *args[1:])
    return function(*args, **kwargs)


class CopyingViews(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return call_with_copying_views(function, *args, **(kwargs or {}))


def run_leniently(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """Call a function within which a `view` copies where it must."""
    if getattr(_thread, "lenient", False):
        return forward(*inputs, **options)
    _thread.lenient = True
    try:
        with CopyingViews():
            return forward(*inputs, **options)
    finally:
        _thread.lenient = False


def strict_views() -> AbstractContextManager:
    """Suspend `lenient_views`, for code that does not need it and is quicker without."""
    return torch._C.DisableTorchFunction() if getattr(_thread, "lenient", False) else nullcontext()


def _is_users(module: nn.Module) -> bool:
    return not type(module).__module__.startswith(("torch.", "netcarve."))


def lenient_forward(module: nn.Module) -> Callable[..., Any]:
    """Return a module's `forward`. If it is a user's, a `view` in it copies where it must."""
    return functools.partial(run_leniently, module.forward) if _is_users(module) else module.forward


@contextmanager
def lenient_views(model: nn.Module) -> Iterator[None]:
    """Within this block, a `view` in the forward of a user's module copies where it must."""
    with patch_forward({module: lenient_forward(module) for module in model.modules() if _is_users(module)}):
        yield
