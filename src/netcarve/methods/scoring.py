"""Scores a network, or a supernet's path, on the validation split with batch norm recalibrated."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.data.batches import Batch, Feed
from netcarve.engine import Accuracy, Events, Loss, create_supervised_evaluator
from netcarve.engine.snapshots import scratch_buffers
from netcarve.kernels import accelerated
from netcarve.methods.context import Context
from netcarve.outputs import class_scores
from netcarve.space.paths import selected

CALIBRATION, SCORED = 256, 1000  # pictures for each candidate
_SHARPEN = 1.5  # undoes the caution that label smoothing teaches, so that the loss follows the error


class Score(NamedTuple):
    accuracy: float
    loss: float


def cost_in_pictures(train: int, validation: int) -> float:
    """Scoring one candidate plainly, in pictures trained on."""
    return (min(CALIBRATION, train) + min(SCORED, validation)) / 3


def front(entries: Iterable[dict[str, Any]], picked: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The scored candidates that no cheaper one beat in the supernet, and the winner."""
    found, best = [], -1.0
    for entry in sorted(entries, key=lambda e: (e["macs"], -e["supernet_accuracy"])):
        if entry["architecture"] == picked or entry["supernet_accuracy"] > best:
            found.append(entry | {"picked": entry["architecture"] == picked})
        best = max(best, entry["supernet_accuracy"])
    return found


def loss_of(outputs: Any, labels: Tensor) -> Tensor:
    return F.cross_entropy(class_scores(outputs).float() * _SHARPEN, labels)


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
        with accelerated(model):
            engine.run(batches(context.train, count, context.memory.micro_batch))
    finally:
        for norm, momentum in zip(norms, momenta):
            norm.momentum = momentum


def score(
    model: nn.Module, context: Context, architecture: Mapping[str, Any] | None = None, count: int = SCORED
) -> Score:
    """Weights, statistics, selections and mode are all as before afterwards."""
    metrics = {"accuracy": Accuracy(), "loss": Loss(loss_of)}
    with scratch_buffers(model), selected(model, architecture):
        recalibrate(model, context)
        evaluator = create_supervised_evaluator(model, metrics, amp_mode=context.runtime.amp_mode)
        with accelerated(model):
            return Score(**evaluator.run(batches(context.validation, count, context.memory.micro_batch)).metrics)
