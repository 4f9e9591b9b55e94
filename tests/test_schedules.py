import math

import pytest
import torch

from netcarve import InputError
from netcarve.schedules import cosine_decay, cosine_decay_with_warmup, poly_decay


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        (poly_decay(0.1, 20), lambda optimizer: torch.optim.lr_scheduler.PolynomialLR(optimizer, 20, 0.9)),
        (
            cosine_decay(0.1, 20, 0.01),
            lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, 0.01),
        ),
    ],
)
def test_schedules_equal_pytorchs(mine, theirs):
    scheduler = theirs(optimizer := torch.optim.SGD([torch.zeros(1)], 0.1))
    for step in range(21):
        assert type(mine(step)) is float and mine(step) == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert mine(1000) == mine(20)


def test_warmup_then_cosine():
    rate = cosine_decay_with_warmup(0.2, step_each_epoch=10)
    assert [rate(step) for step in (0, 25, 50, 650)] == pytest.approx([0, 0.1, 0.2, 0.1])
    assert rate(1199) == pytest.approx(0.2 * (math.cos(1149 * math.pi / 1200) + 1) / 2)
    assert cosine_decay_with_warmup(0.2, 10, warmup_epochs=0)(0) == 0.2


def test_a_schedule_needs_a_length():
    with pytest.raises(InputError, match="total_steps"):
        poly_decay(0.1, 0)
