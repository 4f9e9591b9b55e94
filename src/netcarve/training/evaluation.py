"""Evaluates a network, or a supernet's path, in the middle of a run, when its batch norms' statistics are stale."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.data.batches import Batch, Feed
from netcarve.engine import Engine, Events, create_supervised_evaluator, single_process
from netcarve.engine.nested import map_tensors
from netcarve.engine.placement import own_loss
from netcarve.engine.snapshots import scratch_buffers
from netcarve.kernels import accelerated
from netcarve.outputs import class_scores
from netcarve.space.paths import labelled, select, selected
from netcarve.tasks import Task
from netcarve.training.context import Context
from netcarve.training.prediction import predict
from netcarve.training.trainer import has_own_loss

CALIBRATION_PICTURES = 256  # of the training split, to recalibrate one candidate
VALIDATION_PICTURES = 1000  # to score it
CURVE_PICTURES = VALIDATION_PICTURES // 4  # for one point of a supernet's learning curve


class Evaluation(NamedTuple):
    accuracy: float
    loss: float

    @staticmethod
    def from_totals(totals: Tensor) -> "Evaluation":
        """Average what `create_evaluator`'s steps have added up. This reads from the device."""
        right, loss, count = totals.cpu().tolist()
        return Evaluation(max(0.0, right / count), loss / count)


def cost_in_pictures(train: int, validation: int) -> float:
    """Return how many pictures could be trained on in the time of one evaluation, given the splits' sizes."""
    return (min(CALIBRATION_PICTURES, train) + min(VALIDATION_PICTURES, validation)) / 3


class CurveTimer:
    """Spaces the points of a supernet's learning curve so that they cost a hundredth of its training."""

    def __init__(self, context: Context, step: int) -> None:
        pictures_between = 100 * cost_in_pictures(CALIBRATION_PICTURES, CURVE_PICTURES)
        self.period = max(1, pictures_between // context.recipe.batch_size)
        self.last = step

    def is_due(self, step: int) -> bool:
        if step - self.last < self.period:
            return False
        self.last = step
        return True


def batch_norms(model: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    return [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


def at_least_two(batch: Batch) -> Batch:
    """Double a batch of one picture, which has no variance for batch norm to divide by."""
    x, y = batch
    return batch if len(x) > 1 else (torch.cat([x, x]), torch.cat([y, y]))


def fixed_batches(feed: Feed, count: int, size: int) -> Iterator[Batch]:
    """Yield the same `count` pictures every time, unaugmented, in batches of about `size` and never of one."""
    pictures = feed.some(count)
    pieces = min(math.ceil(len(pictures) / size), len(pictures) // 2)
    return map(pictures.plain, np.array_split(np.arange(len(pictures)), max(1, pieces)))


def create_evaluator(model: nn.Module, task: Task, amp_mode: str | None, **options: Any) -> Engine:
    """Return an evaluator whose output is a batch's number of right answers, its summed loss and its size.

    The loss is the model's own, if it has one. A batch without labels has no output.
    """
    model_loss = own_loss(model) if has_own_loss(model) else None

    def totals(x: Tensor, labels: Tensor | None, outputs: Any) -> Tensor | None:
        if labels is None:
            return None
        outputs = map_tensors(lambda y: y.float() if y.is_floating_point() else y, outputs)
        scores = class_scores(outputs)
        loss = model_loss(x, outputs, labels) if model_loss else task.search_loss(scores, labels)
        return torch.stack([task.correct(scores, labels).sum(), loss * len(labels), loss.new_full((), len(labels))])

    return create_supervised_evaluator(model, output_transform=totals, amp_mode=amp_mode, **options)


def recalibrate(model: nn.Module, context: Context, count: int = CALIBRATION_PICTURES) -> None:
    """Set every batch norm on the active path to the mean statistics of `count` unaugmented training pictures."""
    momenta = {norm: norm.momentum for norm in batch_norms(model)}
    engine = create_supervised_evaluator(model, amp_mode=context.runtime.amp_mode)
    sizes: list[int] = []

    @engine.on(Events.ITERATION_STARTED)
    def average() -> None:
        sizes.append(len(engine.state.batch[0]))
        for norm in momenta:
            norm.training = True
            # This momentum makes the running statistics a mean over all pictures so far.
            norm.momentum = sizes[-1] / sum(sizes)

    try:
        with accelerated(model), single_process():  # so that every process has the same statistics
            engine.run(fixed_batches(context.train, count, context.memory.micro_batch))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum


def evaluate(
    model: nn.Module, context: Context, path: Mapping[str, Any] | None = None, count: int = VALIDATION_PICTURES
) -> Evaluation:
    """Recalibrate the batch norms for a path, and evaluate it on `count` validation pictures.

    Without a path, the active one runs. Weights, statistics, selections and mode are as before afterwards.
    """
    with scratch_buffers(model), selected(model, path):
        recalibrate(model, context)
        evaluator = create_evaluator(model, context.task, context.runtime.amp_mode)
        with accelerated(model), evaluator.stepping() as step:
            batches = fixed_batches(context.validation, count, context.memory.micro_batch)
            return Evaluation.from_totals(sum(map(step, batches)))


def outputs_for(model: nn.Module, feed: Feed, batch_size: int) -> Tensor:
    """Return the outputs for a feed's unaugmented pictures, on the CPU. The batch norms are taken as they are."""
    with accelerated(model):
        return predict(model, (x for x, _ in feed.in_order(batch_size)), feed.device)


def evaluate_with_batch_stats(
    model: nn.Module, context: Context, paths: Iterable[Mapping[str, Any] | None], batches: Sequence[Batch]
) -> list[Evaluation]:
    """Evaluate each path with every batch normalised by its own statistics, which needs no recalibration.

    None stands for the active path.
    """
    choices = labelled(model)
    batches = [at_least_two(batch) for batch in batches]
    evaluator = create_evaluator(model, context.task, context.runtime.amp_mode)
    evaluations = []
    with (
        scratch_buffers(model),
        selected(model, None),
        accelerated(model),
        single_process(),
        evaluator.stepping() as step,
    ):
        for norm in batch_norms(model):
            norm.training = True
        for path in paths:
            if path is not None:
                select(choices, path)
            evaluations.append(Evaluation.from_totals(sum(map(step, batches))))
    return evaluations
