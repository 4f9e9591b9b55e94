"""Lets code that was written for PyTorch's usual layout run on channels-last tensors, which `view` may refuse."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_here = threading.local()


class _Lenient(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function in (Tensor.view, Tensor.view_as) and not args[0].is_contiguous():
            try:
                return function(*args, **(kwargs or {}))
            except RuntimeError:
                args = (args[0].contiguous(), *args[1:])
        return function(*args, **(kwargs or {}))


def _leniently(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    if getattr(_here, "lenient", False):
        return forward(*inputs, **options)
    _here.lenient = True
    try:
        with _Lenient():
            return forward(*inputs, **options)
    finally:
        _here.lenient = False


def unwatched() -> AbstractContextManager:
    """For code that needs no leniency, and is quicker without."""
    return torch._C.DisableTorchFunction() if getattr(_here, "lenient", False) else nullcontext()


@contextmanager
def lenient_views(model: nn.Module) -> Iterator[None]:
    """Within this block, a `view` in the forward of a user's module copies where it must."""
    foreign = [m for m in model.modules() if not type(m).__module__.startswith(("torch.", "netcarve."))]
    foreign = [module for module in foreign if "forward" not in vars(module)]
    for module in foreign:
        vars(module)["forward"] = functools.partial(_leniently, module.forward)
    try:
        yield
    finally:
        for module in foreign:
            del vars(module)["forward"]
