"""Replaces the `forward` of some modules for the length of a block, and leaves their classes and state alone."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def patch_forward(forwards: Mapping[nn.Module, Callable[..., Any]], *, repatch: bool = False) -> Iterator[None]:
    """Make each module call the function that `forwards` gives it.

    A module that is already patched is skipped. With `repatch` it is patched again, and gets its earlier patch back
    at the end.
    """
    earlier = {module: vars(module).get("forward") for module in forwards if repatch or "forward" not in vars(module)}
    for module in earlier:
        vars(module)["forward"] = forwards[module]  # setattr would adopt a replacement that is itself a module
    try:
        yield
    finally:
        for module, forward in earlier.items():
            if forward is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = forward
