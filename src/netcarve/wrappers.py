"""Sees through DataParallel, DistributedDataParallel and `torch.compile`."""

from collections.abc import Iterator

from torch import nn


def wrappers(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the model, and what lies inside each wrapper around it."""
    yield model
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        yield from wrappers(model.module)
    elif "_orig_mod" in model._modules:
        yield from wrappers(model.get_submodule("_orig_mod"))


def unwrapped(model: nn.Module) -> nn.Module:
    return list(wrappers(model))[-1]
