"""Meters, and moving a batch."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from netcarve.engine import nested


def to_device(obj: Any, device: Any) -> Any:
    """Return `obj`, which may be nested lists, tuples and dicts, with its tensors on `device`."""
    return nested.to_device(obj, torch.device(device))


class AverageMeter:
    """Keeps the latest value (`val`) and the mean (`avg`) of the metric `name`, and prints them in the format `fmt`."""

    def __init__(self, name: str, fmt: str = ":f") -> None:
        self.name, self.fmt = name, fmt
        self.reset()

    def reset(self) -> None:
        self.val: Any = 0
        self.avg: Any = 0
        self.sum: Any = 0
        self.count = 0

    def update(self, val: Any, n: int = 1) -> None:
        """Add the value `val`, which is a mean over `n` samples."""
        self.val = val
        self.sum = self.sum + val * n
        self.count += n
        self.avg = self.sum / self.count

    def __str__(self) -> str:
        return f"{self.name} {self.val:{self.fmt[1:]}} ({self.avg:{self.fmt[1:]}})"

    def summary(self) -> str:
        return f"{self.name}: {self.avg:{self.fmt[1:]}}"


class AverageMeterGroup:
    """Holds an `AverageMeter` for each metric, as an item and as an attribute."""

    def __init__(self) -> None:
        self.meters: OrderedDict[str, AverageMeter] = OrderedDict()

    def update(self, data: Mapping[str, Any]) -> None:
        """Add each value in `data` to the meter of its name."""
        for name, value in data.items():
            self.meters.setdefault(name, AverageMeter(name)).update(value)

    def __getitem__(self, name: str) -> AverageMeter:
        return self.meters[name]

    def __getattr__(self, name: str) -> AverageMeter:
        if name not in vars(self).get("meters", {}):
            raise AttributeError(f"There is no meter {name!r}.")
        return self.meters[name]

    def __str__(self) -> str:
        return "  ".join(map(str, self.meters.values()))

    def summary(self) -> str:
        return "  ".join(meter.summary() for meter in self.meters.values())
