"""Sees through DataParallel, DistributedDataParallel and `torch.compile`."""

from collections.abc import Iterator

from torch import nn


def wrappers(model: nn.Module) -> Iterator[nn.Module]:
    """The model, and what lies inside each wrapper around it."""
    yield model
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        yield from wrappers(model.module)
    elif (inner := model._modules.get("_orig_mod")) is not None:
        yield from wrappers(inner)


def unwrapped(model: nn.Module) -> nn.Module:
    return list(wrappers(model))[-1]
