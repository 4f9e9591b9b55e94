"""A recipe's schedules and optimizers, against plain PyTorch."""

import copy

import pytest
import torch
from support import context_for, same_state, shapes, small_net
from torch.nn import functional as F

from netcarve.training.optimizers import OPTIMIZERS, load_part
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


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_takes_a_state_from_another_layout(name):
    def step(model, optimizer):
        torch.manual_seed(1)
        for group in optimizer.param_groups:
            group["lr"] = 0.1
        for weight in model.parameters():
            weight.grad = torch.empty_like(weight).copy_(torch.randn(weight.shape))
        optimizer.step()

    model = small_net()
    step(model, optimizer := OPTIMIZERS[name](model, Recipe(1, 2)))
    moved = copy.deepcopy(model).to(memory_format=torch.channels_last)
    successor = OPTIMIZERS[name](moved, Recipe(1, 2))
    load_part(successor, copy.deepcopy(optimizer.state_dict()))
    step(model, optimizer)
    step(moved, successor)
    same_state(moved, model, atol=1e-5, rtol=1e-4)
