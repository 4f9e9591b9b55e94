"""A recipe's schedules and optimizers, against plain PyTorch."""

import copy

import pytest
import torch
from support import context_for, same_state, shapes, small_net
from torch.nn import functional as F

from netcarve.training.recipe import Recipe
from netcarve.training.trainer import Trainer


def test_the_triangle_warms_up_for_a_fiftieth_and_falls_to_zero():
    rates = [Recipe(8, 400, rate=2.0).rate_at(step / 400) for step in range(401)]
    assert rates[0] == pytest.approx(2 / 8 / 20) and rates.index(max(rates)) == 7
    assert rates[200] == pytest.approx(2 * 0.5 / 20) and rates[400] == 0


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_sgd_by_a_recipe_is_pytorchs(schedule):
    recipe = {"optimizer": "sgd", "rate": 0.1, "weight_decay": 0.01, "label_smoothing": 0.1, "max_grad_norm": 0.5}
    context = context_for(*shapes(16, (6, 6)), 8, 5).with_recipe(schedule=schedule, **recipe)
    model = small_net()
    reference = copy.deepcopy(model)
    trainer = Trainer(model, context)

    optimizer = torch.optim.SGD(reference.parameters(), 0.1, 0.9, weight_decay=0.01)
    schedulers = torch.optim.lr_scheduler
    scheduler = (
        schedulers.LinearLR(optimizer, 1, 0, 5) if schedule == "linear" else schedulers.CosineAnnealingLR(optimizer, 5)
    )
    for _, (x, y) in zip(range(5), trainer.batches()):
        optimizer.zero_grad()
        F.cross_entropy(reference(x), y, label_smoothing=0.1).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    trainer.train()
    same_state(model, reference, rtol=1e-3, atol=1e-5)
