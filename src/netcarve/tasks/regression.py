"""The task in which a picture has one or more numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from netcarve.outputs import class_scores
from netcarve.tasks.base import BuiltInTask, LossFunction
from netcarve.tasks.intervals import mean_interval

VALUES = "values"  # as `scores`: the outputs are in the labels' own units, as an exported model's are
_SUSPECT_DEVIATIONS = 3
_DEVIATIONS_PER_MEDIAN = 1.4826  # a normal distribution's deviation over its median absolute one
_SAME_ANSWER = 0.15  # of a standard deviation


class Regression(BuiltInTask):
    """Each output is one number. A network learns the numbers standardised, and its export gives them as they were.

    Wherever a run speaks of accuracy, this task gives R², or 0 if that is negative.

    Args:
        classes: The names of the numbers.
        scores: "values" for an exported model.
        mean: Each number's mean in the training split.
        std: Each number's standard deviation there.
    """

    label_kind = "regression"
    probe_scale = 1

    def __init__(
        self, classes: Sequence[str], scores: str = "logits", mean: Sequence[float] = (0,), std: Sequence[float] = (1,)
    ) -> None:
        super().__init__(classes, scores)
        self._statistics = {torch.device("cpu"): torch.tensor([mean, std], dtype=torch.float32)}

    def _statistics_on(self, device: torch.device) -> Tensor:
        if device not in self._statistics:
            self._statistics[device] = self._statistics[torch.device("cpu")].to(device)
        return self._statistics[device]

    def _squared_errors(self, outputs: Any, labels: Tensor) -> Tensor:
        """Return each picture's, in units of the training split's variance."""
        outputs = class_scores(outputs).float()
        standardised = self.encode(outputs) if self.scores == VALUES else outputs
        return (standardised - self.encode(labels)).square().mean(1)

    def loss(self, label_smoothing: float = 0.0) -> LossFunction:
        """Return the mean squared error."""
        return self.search_loss

    def search_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self._squared_errors(outputs, labels).mean()

    def encode(self, labels: Tensor) -> Tensor:
        mean, std = self._statistics_on(labels.device)
        return (labels - mean) / std

    def correct(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each picture's part in R². It may be negative."""
        return 1 - self._squared_errors(outputs, labels)

    def probabilities(self, outputs: Tensor) -> Tensor:
        """Return the numbers in their own units, which can serve as another network's labels."""
        mean, std = self._statistics_on(outputs.device)
        return outputs if self.scores == VALUES else outputs * std + mean

    def answers(self, outputs: Tensor) -> np.ndarray:
        return self.probabilities(outputs).double().numpy()

    def as_text(self, label: Any) -> str:
        return "|".join(f"{value:.5g}" for value in label)

    def errors(self, outputs: Tensor, labels: np.ndarray) -> np.ndarray:
        """Return each picture's absolute error."""
        return np.abs(self.answers(outputs) - labels).mean(1)

    def doubts(self, outputs: Tensor, labels: np.ndarray) -> np.ndarray:
        """A half stands for three robust standard deviations of the model's errors."""
        distances = np.abs(self.answers(outputs) - labels)
        far = _SUSPECT_DEVIATIONS * _DEVIATIONS_PER_MEDIAN * np.median(distances, 0) + 1e-30
        return (distances / (distances + far)).max(1)

    def metrics(self, outputs: Tensor, labels: np.ndarray) -> dict[str, Any]:
        """Return "mae", "rmse" and "r2". For several numbers they are means, and "mae_each" and so on are lists."""
        differences = self.answers(outputs) - labels
        each = {
            "mae": np.abs(differences).mean(0),
            "rmse": np.sqrt(np.square(differences).mean(0)),
            "r2": 1 - self._unexplained(outputs, labels).mean(0),
        }
        figures: dict[str, Any] = {name: float(values.mean()) for name, values in each.items()}
        if len(self.classes) > 1:
            figures |= {f"{name}_each": values.tolist() for name, values in each.items()}
        return {"accuracy": max(0.0, figures["r2"]), **figures}

    def _unexplained(self, outputs: Tensor, labels: np.ndarray) -> np.ndarray:
        """Return the squared errors over these labels' variance. A number that does not vary counts as unexplained."""
        variances = labels.astype(float).var(0)
        squares = np.square(self.answers(outputs) - labels)
        return np.divide(squares, variances, out=np.ones_like(squares), where=variances > 0)

    def intervals(self, outputs: Tensor, labels: np.ndarray, groups: np.ndarray) -> dict[str, list[float]]:
        r2 = mean_interval(1 - self._unexplained(outputs, labels).mean(1), groups)
        mae = mean_interval(self.errors(outputs, labels), groups)
        return {"accuracy_interval": np.clip(r2, 0, 1).tolist(), "mae_interval": np.clip(mae, 0, None).tolist()}

    def chance(self, labels: np.ndarray) -> float:
        return 0.0

    def agreement(self, first: Tensor, second: Tensor) -> float:
        return float((self._squared_errors(first, self.probabilities(second)) <= _SAME_ANSWER**2).float().mean())
