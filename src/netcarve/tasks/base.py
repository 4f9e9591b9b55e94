"""The interface of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

LossFunction = Callable[[Any, Tensor], Tensor]


class Prediction(NamedTuple):
    """A model's answer for one picture: the index of a class, and its probability."""

    label: int
    probability: float


class Task(ABC):
    """Gives meaning to labels and outputs. No other code picks a class from scores or names a loss.

    Args:
        classes: The class names. A label is an index into them.
        scores: What the network returns: "logits", or "lengths", which are probabilities already.
    """

    def __init__(self, classes: Sequence[str], scores: str = "logits") -> None:
        self.classes = list(classes)
        self.scores = scores

    @abstractmethod
    def loss(self, label_smoothing: float = 0.0) -> LossFunction:
        """Return the training loss: a function from a network's outputs and the labels to their mean loss."""

    @abstractmethod
    def search_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss by which a search compares candidates on held-out pictures."""

    @abstractmethod
    def encode(self, labels: Tensor) -> Tensor:
        """Return the outputs that would be perfect for these labels. A linear probe is fitted to them."""

    @abstractmethod
    def correct(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return whether each picture's answer is right, without reading from the device."""

    @abstractmethod
    def probabilities(self, outputs: Tensor) -> Tensor:
        """Return each picture's probability of each class."""

    @abstractmethod
    def decode(self, outputs: Tensor) -> list[Prediction]:
        """Return each picture's answer."""

    @abstractmethod
    def metrics(self, outputs: Tensor, labels: np.ndarray) -> dict[str, Any]:
        """Return the figures that result.json and `evaluate` report for one split. "accuracy" is among them."""

    @abstractmethod
    def chance(self, labels: np.ndarray) -> float:
        """Return the accuracy that can be had on these labels without looking at the pictures."""
