"""Which cut of the `resnet` space wins, and which of its layers are tuned."""

import dataclasses

import pytest
from support import context_for, shapes, write_resnet

from netcarve.limits import Limits
from netcarve.methods.resnet_transfer.method import ResNetTransfer
from netcarve.methods.scoreboard import Score
from netcarve.models.resnet.space import ResNetSpace
from netcarve.models.resnet.weights import fetch
from netcarve.models.space import Shapes


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    path = write_resnet(tmp_path_factory.mktemp("weights") / "resnet.safetensors")
    return ResNetSpace(Shapes((3, 16, 16), 3), Limits(), weights=fetch(str(path)))


def transfer(space, *shortlist):
    context = context_for(*shapes(9, (16, 16), 3), 8, 1)
    return ResNetTransfer(space, dataclasses.replace(context, shortlist=shortlist), {})


def test_the_stem_is_frozen_and_so_is_a_first_stage_that_was_not_cut(space):
    def frozen(cut):
        parameters = transfer(space, cut).build_network(cut).named_parameters()
        return {name.partition(".")[0] for name, parameter in parameters if not parameter.requires_grad}

    assert frozen(space.whole) == {"stem", "stage1"}
    assert frozen(space.whole | {"stage1.width": 2}) == {"stem"}


@pytest.mark.parametrize(("lead", "resolution"), [(0.01, 32), (0.2, 64)])
def test_four_times_the_macs_must_bring_a_clear_lead(lead, resolution, space):
    large, small = (space.whole | {"resolution": side} for side in (64, 32))
    method = transfer(space, large, small)
    combined = {large: lead, small: 0.0}
    method.score = lambda cut: Score(combined[cut] - method.prior_score(cut), accuracy=1.0)
    assert method.search()[0]["resolution"] == resolution
