"""Scores a network, or a supernet's path, on the validation split with batch norm recalibrated."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.data.batches import Batch, Feed
from netcarve.engine import Engine, Events, create_supervised_evaluator, processes, single_process
from netcarve.engine.nested import map_tensors
from netcarve.engine.placement import own_loss
from netcarve.engine.snapshots import scratch_buffers
from netcarve.kernels import accelerated
from netcarve.methods.context import Context
from netcarve.methods.training import loss_for
from netcarve.outputs import class_scores
from netcarve.space import Architecture
from netcarve.space.paths import labelled, select, selected

Result = TypeVar("Result")
CALIBRATION, SCORED = 256, 1000  # pictures for each candidate
_SHARPEN = 1.5  # undoes the caution that label smoothing teaches, so that the loss follows the error


class Score(NamedTuple):
    accuracy: float
    loss: float

    @property
    def likelihood(self) -> float:
        """From 0 to 1. It ranks networks better than accuracy does, which is noisier."""
        return math.exp(-max(self.loss, 0)) if self.loss >= -math.inf else 0.0


class Curve:
    """Says when a supernet's learning curve may have another point, so that those cost a hundredth of its training."""

    def __init__(self, context: Context, step: int) -> None:
        self.period, self.last = (
            max(1, 100 * cost_in_pictures(CALIBRATION, SCORED // 4) // context.recipe.batch_size),
            step,
        )

    def is_due(self, step: int) -> bool:
        if due := step - self.last >= self.period:
            self.last = step
        return due


def cost_in_pictures(train: int, validation: int) -> float:
    """Scoring one candidate plainly, in pictures trained on."""
    return (min(CALIBRATION, train) + min(SCORED, validation)) / 3


def divided(measure: Callable[[Architecture], Result], paths: Sequence[Architecture]) -> dict[Architecture, Result]:
    """Each process measures one of the paths, and all get every result."""
    team = processes.team()
    own = team.own(lambda: measure(paths[team.rank]) if team.rank < len(paths) else None)
    return dict(zip(paths, team.gather(own)))  # type: ignore[arg-type]


def judge(model: nn.Module, amp_mode: str | None, **options: Any) -> Engine:
    """An evaluator whose output is a batch's right answers, its summed loss and its size.

    The loss is the model's own, if it has one.
    """

    def totals(x: Tensor, labels: Tensor | None, outputs: Any) -> Tensor | None:
        if labels is None:
            return None
        outputs = map_tensors(lambda y: y.float() if y.is_floating_point() else y, outputs)
        scores = class_scores(outputs)
        loss = own(x, outputs, labels) if own else F.cross_entropy(scores * _SHARPEN, labels)
        return torch.stack([(scores.argmax(1) == labels).sum(), loss * len(labels), loss.new_full((), len(labels))])

    own = None if loss_for(model) else own_loss(model)
    return create_supervised_evaluator(model, output_transform=totals, amp_mode=amp_mode, **options)


def mean(totals: Tensor) -> Score:
    right, loss, count = totals.cpu().tolist()
    return Score(right / count, loss / count)


def batches(feed: Feed, count: int, size: int) -> Iterator[Batch]:
    """The same pictures every time, in batches of like size and never of one, which batch norm refuses."""
    some = feed.some(count)
    pieces = min(-(-len(some) // size), len(some) // 2)
    return map(some.plain, np.array_split(np.arange(len(some)), max(1, pieces)))


def recalibrate(model: nn.Module, context: Context, count: int = CALIBRATION) -> None:
    """Set every batch norm on the active path to the mean statistics of unaugmented training pictures."""
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    momenta = [norm.momentum for norm in norms]
    engine = create_supervised_evaluator(model, amp_mode=context.runtime.amp_mode)
    sizes: list[int] = []

    @engine.on(Events.ITERATION_STARTED)
    def average() -> None:
        sizes.append(len(engine.state.batch[0]))
        for norm in norms:
            norm.training, norm.momentum = True, sizes[-1] / sum(sizes)

    try:
        with accelerated(model), single_process():  # so that every process has the same statistics
            engine.run(batches(context.train, count, context.memory.micro_batch))
    finally:
        for norm, momentum in zip(norms, momenta):
            norm.momentum = momentum


def glanced(
    model: nn.Module, context: Context, paths: Iterable[Mapping[str, Any] | None], parts: Sequence[Batch]
) -> list[Score]:
    """Each batch is normalised by its own statistics, which needs no calibration. None is the active path."""
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    found, scores = labelled(model), []
    parts = [(x, y) if len(x) > 1 else (torch.cat([x, x]), torch.cat([y, y])) for x, y in parts]
    evaluator = judge(model, context.runtime.amp_mode)
    with (
        scratch_buffers(model),
        selected(model, None),
        accelerated(model),
        single_process(),
        evaluator.stepping() as step,
    ):
        for norm in norms:
            norm.training = True
        for path in paths:
            if path is not None:
                select(found, path)
            scores.append(mean(sum(map(step, parts))))
    return scores


def score(
    model: nn.Module, context: Context, architecture: Mapping[str, Any] | None = None, count: int = SCORED
) -> Score:
    """Weights, statistics, selections and mode are all as before afterwards."""
    with scratch_buffers(model), selected(model, architecture):
        recalibrate(model, context)
        with accelerated(model), judge(model, context.runtime.amp_mode).stepping() as step:
            return mean(sum(map(step, batches(context.validation, count, context.memory.micro_batch))))
