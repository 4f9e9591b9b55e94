"""A trained network, with what is known about its inputs and outputs."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

NO_LICENCE = "not stated"


@dataclass(frozen=True, eq=False)
class Pretrained:
    """A trained network. What is not known about it is None."""

    source: str  # as a run's settings store it
    module: nn.Module  # a copy on the CPU, in float32 and eval mode, that returns one tensor
    channels: int  # of the pictures that it takes
    size: tuple[int, int] | None  # the height and width that it was trained at
    mean: list[float] | None  # of pictures in 0..1
    std: list[float] | None
    classes: list[str] | None  # the names of its outputs
    licence: str
    digest: str  # the SHA-256 of its state dict
    is_stock: bool  # it has published weights, not the user's
    gray_statistics: tuple[float, float] | None = None  # a backbone's mean and std, over all channels

    @property
    def about(self) -> dict[str, str]:
        return {"source": self.source, "licence": self.licence, "sha256": self.digest}


def digest_of(module: nn.Module) -> str:
    """Return the SHA-256 of the names, shapes and values in a module's state dict."""
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        if isinstance(tensor, torch.Tensor):
            digest.update(f"{name}{list(tensor.shape)}".encode())
            digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()


def class_names(declared: Any, outputs: int) -> list[str] | None:
    """Return a list that names every output. Placeholders such as LABEL_0 name nothing."""
    if not isinstance(declared, list | tuple) or len(declared) != outputs:
        return None
    names = [str(name) for name in declared]
    if all(re.fullmatch(r"LABEL_\d+", name) for name in names):
        return None
    return names


def per_channel(declared: Any, channels: int) -> list[float] | None:
    """Return a mean or a standard deviation for each channel, if a list or a tuple of them was declared."""
    if not isinstance(declared, list | tuple) or len(declared) not in (1, channels):
        return None
    if not all(isinstance(value, int | float) for value in declared):
        return None
    values = [float(value) for value in declared]
    return values * channels if len(values) == 1 else values


@contextmanager
def fixed_seed() -> Iterator[None]:
    """Initialise layers alike in every run and process, and leave the caller's random numbers as they were."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
