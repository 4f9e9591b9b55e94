"""Candidates that change their input in place, against twins that do not."""

import copy

import pytest
import torch
from torch import fx, nn
from torch.nn import functional as F

from netcarve import InputError
from netcarve.compat.nni import mutables
from netcarve.compat.nni.darts import DartsMutator
from netcarve.compat.nni.fixed import FixedArchitecture
from netcarve.kernels.in_place import may_overwrite
from netcarve.methods.darts.proxyless import BinaryGates
from netcarve.methods.oneshot.prefixes import Prefixes
from netcarve.models import darts_supernet, shufflenet
from netcarve.models.macro import macro_supernet
from netcarve.models.nb201 import nb201_supernet
from netcarve.space import InputChoice, LayerChoice, Repeat, extract
from netcarve.space.checking import check_space


class Shift(nn.Module):
    def forward(self, x, by=1):
        x += by
        return x


def hooked():
    layer = nn.Identity()
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].neg_())
    return layer


PLAIN_LAYERS = {
    "relu": (lambda: nn.ReLU(inplace=True), F.relu),
    "sequence": (lambda: nn.Sequential(nn.Identity(), nn.Sequential(nn.SiLU(inplace=True))), F.silu),
    "dropout": (lambda: nn.Dropout(1.0, inplace=True), lambda x: 0 * x),
}
CANDIDATES = PLAIN_LAYERS | {"own": (Shift, lambda x: x + 1), "hook": (hooked, torch.neg)}
each_candidate = pytest.mark.parametrize(("make", "twin"), CANDIDATES.values(), ids=CANDIDATES)


def agree(mine, textbook, *leaves):
    """Compare values and gradients on an input that the backward pass needs unchanged."""
    source, results = torch.randn(2, 3, 4, 4, requires_grad=True), []
    for function in (mine, textbook):
        y = function(source.tanh())
        results.append([y, *torch.autograd.grad(y.square().sum(), [source, *leaves])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@each_candidate
def test_a_mixed_layer_choice(make, twin):
    w, conv = torch.rand(3, requires_grad=True), nn.Conv2d(3, 3, 1)
    (choice := LayerChoice([conv, make(), nn.Identity()])).mix(w)
    agree(choice, lambda x: w[0] * conv(x) + w[1] * twin(x) + w[2] * x, w, conv.weight)


def test_a_mixed_layer_choice_with_several_arguments():
    (choice := LayerChoice([Shift(), Shift()])).mix(torch.tensor([0.5, 0.5]))
    agree(lambda x: choice(x, 2) + choice(x=x), lambda x: 2 * x + 3)


@each_candidate
def test_a_mixed_repeat(make, twin):
    (repeat := Repeat([make(), make()], (0, 2))).mix(w := torch.rand(3, requires_grad=True))
    agree(repeat, lambda x: w[0] * x + w[1] * twin(x) + w[2] * twin(twin(x)), w)


@each_candidate
@pytest.mark.parametrize(("reduction", "scale"), [("sum", 1), ("mean", 0.5)])
def test_a_node_whether_selected_extracted_or_mixed(make, twin, reduction, scale):
    node = InputChoice(2, 2, reduction, layers=[make(), nn.Identity()])
    for network in (node, extract(node)):
        agree(lambda x, network=network: network([x, x]), lambda x: scale * (twin(x) + x))
    node.mix(w := torch.rand(2, requires_grad=True))
    agree(lambda x: node([x, x]), lambda x: scale * (w[0] * twin(x) + w[1] * x), w)


def test_a_traced_node_keeps_its_copy():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.node = InputChoice(2, 2, layers=[nn.ReLU(inplace=True), nn.Identity()])

        def forward(self, x):
            return self.node([x, x])

    agree(fx.symbolic_trace(extract(Twice())), lambda x: x.relu() + x)


@pytest.mark.parametrize(("make", "twin"), PLAIN_LAYERS.values(), ids=PLAIN_LAYERS)
def test_a_selected_or_extracted_plain_layer_spares_its_input(make, twin):
    choice = LayerChoice([make(), nn.Identity()])
    for network in (choice, extract(choice)):
        agree(lambda x, network=network: network(x) + x, lambda x: twin(x) + x)


@each_candidate
def test_a_pair_of_gates(make, twin):
    gates = BinaryGates(choice := LayerChoice([make(), nn.Identity()], "pair"))
    gates.drawn["pair"] = [0, 1]

    def mine(x):
        gates.mix()
        return choice(x)

    def textbook(x):
        first, second = gates.mixtures()["pair"]
        return first * twin(x) + second * x

    agree(mine, textbook, *gates.rows)


@each_candidate
def test_nnis_mutators(make, twin):
    choice = mutables.LayerChoice([make(), nn.Identity()], key="key")
    FixedArchitecture(both := copy.deepcopy(choice), {"key": [True, True]}).reset()
    agree(both, lambda x: twin(x) + x)
    (mutator := DartsMutator(choice)).reset()
    first, second = mutator.status()["key"]
    agree(choice, lambda x: first * twin(x) + second * x)


def test_a_block_that_changes_its_input_is_never_skipped():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Shift()

        def forward(self, x):
            return self.block(x) + x

    prefixes = Prefixes(model := Network(), 1e6)
    with prefixes.sharing():
        for _ in range(2):
            prefixes.begin("batch", 1)
            assert model(torch.zeros(1)) == 2


def test_a_path_that_cannot_train_is_refused_by_its_label():
    def space(before):
        choice = LayerChoice([nn.Identity(), Shift()], "middle")
        return nn.Sequential(nn.Conv2d(1, 2, 4), before, choice, nn.Flatten())

    check_space(space(nn.BatchNorm2d(2)), (1, 4, 4), 2)
    with pytest.raises(InputError, match="'middle' changes its input in place"):
        check_space(space(nn.ReLU()), (1, 4, 4), 2)


def test_the_built_in_spaces_need_no_copies():
    for model in (
        darts_supernet(channels=2, layers=3, nodes=1),
        shufflenet((1, 8, 8), 3, width=0.0625),
        nb201_supernet(channels=2, cells=1),
        macro_supernet(channels=2),
    ):
        assert not any(may_overwrite([module]) for module in model.modules())
