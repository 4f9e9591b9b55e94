"""Evening out channels changes no score in floats, and saves a network with one large channel in int8."""

import pytest
import torch
from random_networks import INPUT_SHAPE, random_network
from torch import nn

from netcarve import InputError
from netcarve.export import Calibration
from netcarve.export.litert import simulation
from netcarve.export.litert.conversion import trace
from netcarve.export.litert.equalising import equalised
from netcarve.export.litert.folding import fold
from netcarve.export.targets.litert import LiteRtInt8


def assert_keeps_scores(network, shape, for_micro):
    x = torch.rand(4, *shape)
    with torch.no_grad():
        model = equalised(fold(trace(network, shape), for_micro), [x[:2]])
        torch.testing.assert_close(simulation.run(model, x), network(x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("between", [nn.ReLU(), nn.ReLU6(), nn.SiLU(), nn.ConstantPad2d(1, 2.0), nn.MaxPool2d(3, 2, 1)])
def test_scores_stay_whatever_lies_between_two_layers(between):
    torch.manual_seed(0)
    first = nn.Conv2d(3, 6, 3)
    first.weight.data *= torch.logspace(-1, 2, 6).view(6, 1, 1, 1)
    network = nn.Sequential(first, between, nn.Conv2d(6, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    assert_keeps_scores(network.eval(), (3, 8, 8), for_micro=True)


def test_scores_of_random_networks_stay():
    converted = 0
    for seed in range(30):
        network = random_network(seed)
        try:
            assert_keeps_scores(network, INPUT_SHAPE, for_micro=bool(seed % 2))
        except InputError:  # it has a layer that LiteRT lacks
            continue
        converted += 1
    assert converted >= 5


@pytest.mark.parametrize("between", [nn.Identity(), nn.MaxPool2d(3, 2, 1)])
def test_one_large_channel_does_not_drown_the_others_in_int8(between):
    torch.manual_seed(0)
    first, second = nn.Conv2d(3, 16, 3, bias=False), nn.Conv2d(16, 8, 3, bias=False)
    first.weight.data[0] *= 200
    second.weight.data[:, 0] /= 200
    network, x = nn.Sequential(first, between, second, nn.Flatten()).eval(), torch.randint(256, (16, 3, 8, 8)) / 255
    target = LiteRtInt8(calibration=Calibration([x], lambda model: 1.0))
    with torch.no_grad():
        scores = target.load(target.write(network, (3, 8, 8)), 1)(x)
        assert (scores - network(x)).std() < 0.1 * network(x).std()
