"""The interface of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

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
        classes: The names of the network's outputs.
        scores: What the network returns: "logits", or "lengths", which are probabilities already.

    Attributes:
        label_kind: How the data's labels are read. Under "classes" a label is an index into `classes`. Under
            "multilabel" and "regression" it is a row of floats, with one for each output.
        probe_scale: Turns what `encode` gives into outputs of the size that training leads to.
        temperature: Once a finished model is calibrated, what its logits are divided by.
    """

    label_kind: ClassVar[str] = "classes"
    probe_scale: ClassVar[float] = 6
    temperature: float | None = None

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

    def decode(self, outputs: Tensor) -> list[Prediction]:
        """Return each picture's likeliest class. It is used only if `label_kind` is "classes"."""
        labels = outputs.argmax(1)
        probabilities = self.probabilities(outputs).gather(1, labels[:, None])[:, 0]
        return [Prediction(*pair) for pair in zip(labels.tolist(), probabilities.tolist())]

    @abstractmethod
    def metrics(self, outputs: Tensor, labels: np.ndarray) -> dict[str, Any]:
        """Return the figures that result.json and `evaluate` report for one split. "accuracy" is among them."""

    @abstractmethod
    def chance(self, labels: np.ndarray) -> float:
        """Return the accuracy that can be had on these labels without looking at the pictures."""

    def agreement(self, first: Tensor, second: Tensor) -> float:
        """Return the share of the pictures to which two models' outputs give the same answer."""
        return float(np.mean([one.label == other.label for one, other in zip(self.decode(first), self.decode(second))]))


class BuiltInTask(Task):
    """A task whose models netcarve can calibrate, compare, and use to doubt the labels."""

    @abstractmethod
    def answers(self, outputs: Tensor) -> np.ndarray:
        """Return the model's answers, in the form of labels."""

    @abstractmethod
    def as_text(self, label: Any) -> str:
        """Return one picture's label or answer, as a person would write it."""

    @abstractmethod
    def doubts(self, outputs: Tensor, labels: np.ndarray) -> np.ndarray:
        """Rate from 0 to 1 how strongly the model contradicts each label. Above a half, it does."""

    def errors(self, outputs: Tensor, labels: np.ndarray) -> np.ndarray:
        """Return each picture's error, by which two models are compared: 1 for a wrong answer, and else 0."""
        return (self.answers(outputs) != labels).reshape(len(labels), -1).any(1).astype(float)

    def intervals(self, outputs: Tensor, labels: np.ndarray, groups: np.ndarray) -> dict[str, list[float]]:
        """Return the 95% intervals that `metrics` leaves out. The pictures of one group count as one."""
        return {}
