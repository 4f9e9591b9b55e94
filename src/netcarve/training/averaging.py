"""The mean of a network's weights at several moments, which has little of the noise of any one of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.training.optimizers import trainable


class WeightAverage:
    """The mean of a model's trainable weights over the steps at which `add` was called."""

    def __init__(self, model: nn.Module) -> None:
        self.weights = [parameter.detach() for parameter in trainable(model)]
        self.clear()

    def clear(self) -> None:
        self.means: list[Tensor] = []
        self.count = 0

    def add(self) -> None:
        self.count += 1
        if self.means:
            torch._foreach_lerp_(self.means, self.weights, 1 / self.count)
        else:
            self.means = [weight.clone() for weight in self.weights]

    def apply(self) -> None:
        """Give the model the mean weights."""
        torch._foreach_copy_(self.weights, self.means)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the mean weights for the length of a block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for weight, mean in zip(self.weights, self.means):
            kept = weight.clone()
            weight.copy_(mean)
            mean.copy_(kept)

    def state_dict(self) -> dict[str, Any]:
        return {"means": self.means, "count": self.count}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.means = [mean.to(weight.device) for mean, weight in zip(saved["means"], self.weights)]
        self.count = saved["count"]
