"""Quantisation-aware training: a network's int8 form learns to give the scores that it gives in floats.

It needs no labels, so it serves every task, and cannot fit the training pictures any closer than the network has.
"""

import copy
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.data.batches import Feed
from netcarve.data.dataset import Split
from netcarve.engine import Events, create_supervised_trainer, single_process
from netcarve.training.clock import Clock
from netcarve.training.recipe import Recipe

_RATE = 0.01  # in steps of a weight's grid


def train_quantised(
    student: nn.Module,
    teacher: nn.Module,
    pictures: Split,
    recipe: Recipe,
    clock: Clock,
    checks: Sequence[Tensor],
) -> None:
    """Train on the CPU until the clock is up, with the recipe's batch size and augmentation.

    If the student is then no nearer to the teacher on the batches `checks`, the training is undone.
    """
    channels = pictures.store.shape[3]
    feed = Feed(pictures, torch.device("cpu"), [0.0] * channels, [1.0] * channels, False)

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for x, _ in feed.training(recipe.batch_size, replace(recipe.augmentation, mixup=0.0), 0, 0):
            with torch.no_grad():
                scores = teacher(x)
            yield x, scores

    @torch.no_grad()
    def distance() -> float:
        return sum(float(F.mse_loss(student(x), teacher(x))) for x in checks)

    def rate(step: int) -> float:
        return _RATE * max(0.0, 1 - clock.fraction(step))

    before, untrained = distance(), copy.deepcopy(student.state_dict())
    optimizer = torch.optim.Adam(student.parameters(), _RATE, eps=1e-12, fused=True)
    with single_process(), torch.enable_grad():
        engine = create_supervised_trainer(student, optimizer, F.mse_loss, device="cpu", schedule=rate)

        @engine.on(Events.ITERATION_COMPLETED)
        def stop_in_time() -> None:
            if clock.fraction(engine.state.iteration) >= 1:
                engine.terminate()

        engine.run(batches(), max_iters=sys.maxsize)
    if not distance() < before:
        student.load_state_dict(untrained)
