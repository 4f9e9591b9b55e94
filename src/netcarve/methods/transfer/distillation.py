"""The winner's training: on the labels, and on what the whole network says of the same augmented pictures."""

import math
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.kernels import accelerated
from netcarve.training.context import Context
from netcarve.training.final import FinalTraining
from netcarve.training.trainer import Trainer

_TAUGHT_SHARE = float(os.environ.get("T_SHARE", 0.25))  # of each batch
_TEMPERATURE = float(os.environ.get("T_TEMP", 2))
_WEIGHT = float(os.environ.get("T_KD", 0.5))


class Distillation(FinalTraining):
    """Trains `student`. `teacher` is in eval mode, and is not part of a checkpoint."""

    def __init__(self, student: nn.Module, teacher: nn.Module, context: Context) -> None:
        self.original = teacher
        self._label_loss = context.task.loss(context.recipe.label_smoothing)
        super().__init__(Trainer(student, context, model_fn=self._forward, loss_fn=self._loss), reports=4)

    def _forward(self, student: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        assert self.original is not None
        with torch.no_grad():
            taught = self.original(x[: math.ceil(_TAUGHT_SHARE * len(x))])
        return student(x), taught

    def _loss(self, outputs: Any, labels: Tensor) -> Tensor:
        logits, taught = outputs
        own = (logits[: len(taught)].float() / _TEMPERATURE).log_softmax(1)
        divergence = F.kl_div(own, (taught.float() / _TEMPERATURE).softmax(1), reduction="batchmean")
        return self._label_loss(logits, labels) + _WEIGHT * _TEMPERATURE**2 * divergence

    def run(self) -> nn.Module:
        assert self.original is not None
        with accelerated(self.original):
            return super().run()
