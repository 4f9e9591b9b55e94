import copy
import dataclasses

import numpy as np
import pytest
import torch
from support import context_for, same_state, shapes
from torch import nn

from netcarve.engine import MemoryPlan
from netcarve.limits import Limits
from netcarve.models import elastic
from netcarve.models.elastic import scaling
from netcarve.models.space import Shapes
from netcarve.space import extract, sample
from netcarve.training.evaluation import evaluate, recalibrate


@pytest.fixture
def context():
    return context_for(*shapes(33), 32, 10)


def test_scoring_equals_plain_recalibration_and_leaves_the_supernet_unchanged(context):
    context = dataclasses.replace(context, memory=MemoryPlan(64, False, 0, 0))  # one batch, as in the plain form
    task = Shapes((1, 12, 12), 3)
    supernet = elastic.build(task.input_shape, 3, scaling.options_around(scaling.reference(task, Limits(3e5))))
    before, (x, y) = copy.deepcopy(supernet), context.train.plain(np.arange(33))
    for seed in range(4):
        found = evaluate(supernet, context, architecture := sample(supernet, seed))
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
