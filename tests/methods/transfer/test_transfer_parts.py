"""The ranking, the repair, the head's order, the distillation and the fit to a latency, each against known answers."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from support import context_for, shapes
from torch import nn

from netcarve.data.dataset import Dataset, Split
from netcarve.limits import Limits
from netcarve.limits.predictor import Predictor
from netcarve.methods.transfer import head
from netcarve.methods.transfer.distillation import distillation_loss
from netcarve.methods.transfer.method import Transfer
from netcarve.methods.transfer.normalisation import find_normalisation
from netcarve.methods.transfer.recipes import adapted_recipe
from netcarve.models.cuts.original import Original
from netcarve.models.cuts.space import CutSpace
from netcarve.models.pretrained import load_model
from netcarve.models.space import Shapes
from netcarve.space import cost
from netcarve.training.prediction import as_input
from netcarve.training.recipe import Recipe

SHAPES = Shapes((1, 12, 12), 3)


def two_layers(width=8):
    layers = nn.Conv2d(1, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3), nn.ReLU()
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3))
    network.classes = ["0", "1", "2"]
    return network.requires_grad_(False)


def transfer(network, limits=None, candidates=1, **changes):
    space = CutSpace(SHAPES, limits or Limits(), {}, Original(load_model(network, None, SHAPES)))
    context = dataclasses.replace(context_for(*shapes(48), 16, 1), shortlist=[space.baseline()], **changes)
    return Transfer(space, context, {"candidates": candidates})


def test_channels_rank_by_what_they_do_on_the_pictures_and_not_by_their_weights():
    network = two_layers()
    network[0].bias.fill_(1)
    network[0].weight[[1, 4]] *= 10
    network[0].bias[[1, 4]] = -1000  # the largest filters never fire
    network[2].weight[:, 6] = 0  # and nothing reads this one
    assert set(transfer(network).importance.ranking["0 (8 channels)"][-3:]) == {1, 4, 6}


def test_the_next_layer_takes_over_the_work_of_lost_channels_that_others_repeat():
    network = two_layers()
    network[0].weight[4:] = 2 * network[0].weight[:4]
    network[0].bias[4:] = 2 * network[0].bias[:4]
    method = transfer(network)
    method.importance.ranking["0 (8 channels)"] = list(range(8))
    cut = method.space.whole | {"0 (8 channels)": 4}
    x, _ = next(method.context.train.in_order(8))

    def error(other):
        return float((other(x).detach() - network(x)).norm() / network(x).norm())

    assert error(method.build_network(cut)) < 0.05 * error(method.space.network(cut))


@pytest.mark.parametrize("slowdown", [0.7, 1.5])
def test_the_winner_is_fitted_to_its_measured_latency_however_wrong_the_prediction(slowdown):
    predictor = Predictor(1, {"dense.macs": 1e-6, "stem.macs": 1e-6}, headroom=0.93)

    def timer(network):
        return slowdown * 1e-6 * cost(network, SHAPES.input_shape).macs

    method = transfer(two_layers(96), Limits(latency_ms=2, predictor=predictor), candidates=2, timer=timer)
    [winner] = method.search()
    assert 0.75 * 2 < timer(method.space.network(winner)) <= 0.97 * 2


def logits_for(answers):
    return torch.eye(3)[answers]


def test_a_head_that_names_the_classes_is_ordered_by_their_names():
    assert head.by_names(3, ["b", "c", "a"], "abc").order == [2, 0, 1]
    assert head.by_names(3, ["x", "y", "z"], "abc") is None
    assert head.by_names(4, None, "abc").order is None


def test_a_head_without_names_is_judged_by_its_answers():
    labels = torch.arange(90) % 3
    same = head.by_evidence(logits_for(labels), labels, "abc", 1.0)
    assert (same.order, same.is_surprising) == ([0, 1, 2], False)
    swapped = head.by_evidence(logits_for(torch.tensor([1, 0, 2])[labels]), labels, "abc", 1.0)
    assert (swapped.order, swapped.is_surprising) == ([1, 0, 2], True)
    unrelated = head.by_evidence(logits_for(torch.arange(90) // 30), labels, "abc", 1.0)
    assert (unrelated.order, unrelated.is_surprising) == (None, True)


def test_two_classes_that_are_merely_confused_are_not_swapped():
    labels = torch.tensor([0] * 20 + [1] * 20 + [2] * 60)
    answers = torch.tensor([0] * 9 + [1] * 11 + [1] * 9 + [0] * 11 + [2] * 60)
    assert head.by_evidence(logits_for(answers), labels, "abc", 0.8).order == [0, 1, 2]


def test_the_teacher_is_followed_only_where_it_knows_better():
    student = torch.tensor([[0.5, 0.5], [0.5, 0.5], [0.1, 0.9]]).log()
    teacher = torch.tensor([[0.8, 0.2], [0.3, 0.7]]).log()
    divergence = 0.8 * math.log(0.8 / 0.5) + 0.2 * math.log(0.2 / 0.5)
    assert float(distillation_loss(student, teacher, torch.tensor([0, 0, 0]))) == pytest.approx(divergence / 2)


def test_the_optimizer_suits_the_network():
    def recipe(network, step_macs):
        space = transfer(network).space
        return adapted_recipe(Recipe(32, optimizer="adam", rate=0.03), space, space.whole, step_macs)

    normalised = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), *two_layers()[4:])
    assert recipe(normalised, 1e6).optimizer == "muon"
    assert (recipe(normalised, 1).optimizer, recipe(normalised, 1).rate) == ("adam", 0.03)
    assert recipe(two_layers(), 1e6).optimizer == "adam" and recipe(two_layers(), 1e6).rate < 0.01


@pytest.mark.parametrize(("mean", "std"), [(0.0, 1.0), (0.5, 0.5), (0.0, 1 / 255)])
def test_the_first_batch_norm_tells_how_pictures_were_normalised(mean, std):
    images, labels = shapes(60)
    network = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8, momentum=1), *two_layers()[4:])
    network((as_input(shapes(60, seed=1)[0]) - mean) / std)
    split = Split(images, np.arange(60), labels)
    found = find_normalisation(transfer(network).space, Dataset(split, split, split, ("0", "1", "2"), ()))
    assert (found.mean, found.std) == ([mean], [std])


class Awkward(nn.Module):
    """Has names that netcarve or Python use themselves, and a layer that reads only a learnt query."""

    classes = ("0", "1", "2")

    def __init__(self):
        super().__init__()
        self.add_module("in", nn.Conv2d(1, 16, 3))
        self.meta = nn.Conv2d(16, 16, 3, 2)
        self.query = nn.Parameter(torch.randn(1, 1, 16))
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.head = nn.Conv2d(16, 3, 1)

    def forward(self, x):
        tokens = self.meta(self.get_submodule("in")(x).relu()).flatten(2).mT
        pooled, _ = self.attention(self.query.expand(len(x), -1, -1), tokens, tokens)
        return self.head(pooled.mT[..., None]).mean((2, 3))


def flattening():
    network = nn.Sequential(nn.Conv2d(1, 512, 3), nn.ReLU(), nn.Flatten(), nn.Linear(51_200, 3))
    network.classes = Awkward.classes
    return network


@pytest.mark.parametrize("build", [Awkward, flattening])
def test_unusual_networks_are_ranked_and_repaired_in_little_memory(build):
    method = transfer(build())
    space = method.space
    [workload] = Transfer.workloads(space, {}, [space.whole])
    assert workload.extra_bytes < 10**7
    halved = space.whole | {label: size // 2 for label, size in space.trace().sizes.items()}
    assert method.score(space.whole).loss < 1e-3 < method.score(halved).loss < math.inf


def test_training_mode_keeps_the_function_that_the_trained_statistics_gave():
    network = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), *two_layers()[3:]).eval()
    network.classes = Awkward.classes
    network[1].running_mean.normal_()
    network[1].running_var.uniform_(0.1, 9)
    method = transfer(network)
    x, _ = next(method.context.train.in_order(48))
    torch.testing.assert_close(method.build_network(method.space.whole).train()(x), network(x), atol=1e-4, rtol=1e-4)


def test_without_batch_norms_the_answers_tell_the_normalisation_also_of_code_that_views():
    class Threshold(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(3 * 12 * 12, 2)
            self.fc.weight.data = torch.tensor([[-1.0], [1.0]]).repeat(1, 3 * 12 * 12)
            self.fc.bias.data = torch.tensor([1.0, -1.0]) * 3 * 12 * 12 * 100  # at 100 of 255

        def forward(self, x):
            return self.fc(x.view(len(x), -1))

    labels = np.arange(20) % 2
    images = np.broadcast_to((50 + 100 * labels).astype(np.uint8)[:, None, None, None], (20, 12, 12, 3)).copy()
    split = Split(images, np.arange(20), labels)
    colour = Shapes((3, 12, 12), 2)
    space = CutSpace(colour, Limits(), {}, Original(load_model(Threshold(), None, colour)))
    assert find_normalisation(space, Dataset(split, split, split, ("dark", "bright"), ())).std == [1 / 255] * 3
