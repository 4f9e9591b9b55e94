import copy
import dataclasses
import math

import numpy as np
import pytest
import torch
from support import context_for, same_state, shapes
from torch import nn

from netcarve import InputError
from netcarve.engine import MemoryPlan
from netcarve.limits import Limits
from netcarve.methods import find_best
from netcarve.methods.promise import capacity
from netcarve.methods.scoring import recalibrate, score
from netcarve.models import elastic
from netcarve.models.elastic import scaling
from netcarve.models.space import Shapes
from netcarve.space import Conv2d, LayerChoice, ValueChoice, activate, extract, sample
from netcarve.training.muon import Muon, orthogonalise


def test_evolution_finds_a_planted_best_within_its_budget():
    options, calls = {f"layer{index}": range(4) for index in range(8)}, []

    def evaluate(architecture):
        calls.append(architecture)
        return sum(value == 2 for value in architecture.values())

    best = find_best(options, evaluate, evaluations=200, seed=1, feasible=lambda a: a["layer0"] != 2)
    assert list(best.values())[1:] == [2] * 7
    assert len(calls) == len(set(calls)) == 200 and all(a["layer0"] != 2 for a in calls)


def test_a_small_space_is_exhausted_and_nan_never_wins():
    calls = []
    best = find_best({"a": [0, 1, 2], "b": "xy"}, lambda a: calls.append(a) or [math.nan, 5, 1][a["a"]])
    assert len(calls) == 6 and best["a"] == 1
    with pytest.raises(InputError, match="No feasible"):
        find_best({"a": [0, 1]}, len, feasible=lambda _: False)


@pytest.mark.parametrize("shape", [(8, 72), (40, 9), (16, 16)])
def test_orthogonalise_is_the_quintic_on_the_singular_values(shape):
    u, s, v = torch.linalg.svd(matrix := torch.randn(2, *shape), full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(4):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    torch.testing.assert_close(orthogonalise(matrix), u * s[:, None] @ v, atol=2e-3, rtol=0)


def test_muon_moves_only_the_live_part_and_keeps_its_norm():
    model = LayerChoice([Conv2d(3, ValueChoice([4, 8], "width"), 3, bias=False), nn.Conv2d(3, 4, 3)], "op")
    model.norm = nn.BatchNorm2d(4, affine=False)
    optimizer, (weight, *others) = Muon(model), model.parameters()
    for group in optimizer.param_groups:
        group["lr"] = 0.1
    for path in ({"op": 1, "width": 8}, {"op": 0, "width": 8}, {"op": 0, "width": 4}):
        before, others_before = weight.detach().clone(), copy.deepcopy(others)
        activate(model, path)
        optimizer.zero_grad()
        model(torch.randn(2, 3, 5, 5)).mul(10).sin().sum().backward()
        optimizer.step()
    assert torch.equal(weight[4:], before[4:]) and all(map(torch.equal, others, others_before))
    torch.testing.assert_close(weight[:4].norm(), before[:4].norm())
    assert ((weight - before).norm() / before[:4].norm()).item() == pytest.approx(0.1, rel=0.15)


@pytest.fixture
def context():
    return context_for(*shapes(33), 32, 10)


def test_scoring_equals_plain_recalibration_and_leaves_the_supernet_unchanged(context):
    context = dataclasses.replace(context, memory=MemoryPlan(64, False, 0, 0))  # one batch, as in the plain form
    task = Shapes((1, 12, 12), 3)
    supernet = elastic.build(task.input_shape, 3, scaling.options_around(scaling.reference(task, Limits(3e5))))
    before, (x, y) = copy.deepcopy(supernet), context.train.plain(np.arange(33))
    for seed in range(4):
        found = score(supernet, context, architecture := sample(supernet, seed))
        torch.optim.swa_utils.update_bn([x], network := extract(supernet, architecture))
        scores = network.eval()(x)
        assert found.accuracy == pytest.approx((scores.argmax(1) == y).float().mean().item())
        assert found.loss == pytest.approx(nn.functional.cross_entropy(1.5 * scores, y).item(), rel=1e-3)
    same_state(supernet, before)
    assert all(module.training for module in supernet.modules())
    assert torch.equal(supernet(x), before(x))
    same_state(supernet, before)  # so the momenta are as they were, too


def test_recalibration_forgets_the_old_statistics(context):
    model = nn.Sequential(nn.BatchNorm2d(1))
    model[0].running_mean.fill_(99)
    recalibrate(model, context)
    torch.testing.assert_close(model[0].running_mean[0], context.train.plain(np.arange(33))[0].mean())


@pytest.mark.parametrize(
    "starved",
    [  # each fills the limit, and trained to a loss at least 5% above the centre's on held-out pictures
        {"stage1.width": 8, "stage1.depth": 0, "stage2.block": "residual", "stage2.depth": 3}
        | {"stage3.width": 64, "stage3.depth": 3},
        {"stem.width": 8, "stage1.depth": 0, "stage2.width": 40, "stage2.depth": 1, "stage3.depth": 3},
    ],
)
def test_a_network_that_starves_its_first_stage_has_less_capacity_than_the_centre(starved):
    task = Shapes((1, 28, 28), 10)
    centre = scaling.reference(task, Limits(6_000_000))
    assert elastic.cost(centre | starved, *task).macs == pytest.approx(elastic.cost(centre, *task).macs, rel=0.02)
    assert (
        capacity(centre | starved, elastic.layout(centre | starved, *task))
        < capacity(centre, elastic.layout(centre, *task)) - 0.05
    )
