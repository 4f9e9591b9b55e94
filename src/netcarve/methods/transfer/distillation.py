"""The winner's training: on the labels, and on what the whole network says of the same augmented pictures.

The whole network is slower than its cut, and a cut soon does as well on the training pictures. So the teacher sees
only a part of each batch, only early in the training, and is followed only on pictures where it does better. A cut
can thus overtake an original that was trained too little. Tags and numbers are learnt from the labels alone.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.data.dataset import CLASSES
from netcarve.kernels import accelerated
from netcarve.training.context import Context
from netcarve.training.final import FinalTraining
from netcarve.training.trainer import Trainer

_TAUGHT_SHARE = 0.25  # of each batch
_TAUGHT_UNTIL = 1 / 3  # of the training
_WEIGHT = 0.5  # against 1 for the loss on the labels
_STEPS_PER_REPORT = 100  # a report of the validation accuracy takes as long as several steps
_MOST_REPORTS = 4


class Distillation(FinalTraining):
    """Trains `student`. `teacher` is in eval mode, and is not part of a checkpoint."""

    original: nn.Module

    def __init__(self, student: nn.Module, teacher: nn.Module, context: Context) -> None:
        self.original = teacher
        self._label_loss = context.task.loss(context.recipe.label_smoothing)
        reports = min(_MOST_REPORTS, math.ceil(context.recipe.steps / _STEPS_PER_REPORT))
        super().__init__(Trainer(student, context, model_fn=self._forward, loss_fn=self._loss), reports)

    def _forward(self, student: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
        """Return the student's logits, and while it is taught, the teacher's for the first few pictures."""
        if self.trainer.fraction >= _TAUGHT_UNTIL or self.trainer.context.task.label_kind != CLASSES:
            return (student(x),)
        with torch.no_grad():
            taught = self.original(x[: math.ceil(_TAUGHT_SHARE * len(x))])
        return student(x), taught

    def _loss(self, outputs: tuple[Tensor, ...], labels: Tensor) -> Tensor:
        loss = self._label_loss(outputs[0], labels)
        if len(outputs) > 1:
            loss = loss + _WEIGHT * distillation_loss(outputs[0], outputs[1], labels)
        return loss

    def run(self) -> nn.Module:
        with accelerated(self.original):
            return super().run()


def distillation_loss(logits: Tensor, taught: Tensor, labels: Tensor) -> Tensor:
    """Return the mean divergence from the teacher's logits, which are those of the first pictures.

    A picture counts as 0 unless the teacher gives its label a higher probability than the student does.
    """
    student = logits[: len(taught)].float().log_softmax(1)
    teacher = taught.float().log_softmax(1)
    label_columns = labels[: len(taught), None]
    knows_better = teacher.gather(1, label_columns) > student.gather(1, label_columns)
    divergences = F.kl_div(student, teacher, reduction="none", log_target=True)
    return (divergences * knows_better).sum(1).mean()
