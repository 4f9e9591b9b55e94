"""Each method finds a planted best operation, and does what defines it."""

import collections
import copy
import math
import random

import numpy as np
import pytest
import torch
from support import context_for, shapes
from torch import nn
from torch.nn import functional as F

import netcarve
from netcarve.engine import Events
from netcarve.limits import Limits
from netcarve.methods import proxies
from netcarve.methods.catalogue import METHODS
from netcarve.methods.oneshot.enas import Controller
from netcarve.models.own import space_class
from netcarve.models.space import Shapes
from netcarve.space import BatchNorm2d, Conv2d, InputChoice, LayerChoice, Linear, ValueChoice, Zero
from netcarve.space.paths import labelled


class Blur(nn.Module):
    def forward(self, x):
        return x.mean((2, 3), keepdim=True).expand_as(x)


def unit(inputs=6, kernel=3):
    return nn.Sequential(nn.Conv2d(inputs, 6, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(6), nn.ReLU())


class Beside(nn.ModuleList):
    def forward(self, x):
        return self[0](x) + self[1](x)


def planted():
    """Only `conv` lets the shapes through, and it is neither the first nor the last candidate."""
    both = Beside(LayerChoice({"blur": Blur(), "conv": unit(), "dead": nn.Hardtanh(-2, -1)}, label) for label in "ab")
    head = nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(6, 3)
    return nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), both, *head)


class Reader(nn.Module):
    """Scores one class, a bar across or a bar down: with the right sign, the wrong one or none."""

    def __init__(self, label, sign):
        super().__init__()
        self.label, self.sign, self.bias = label, sign, nn.Parameter(torch.zeros(3))

    def forward(self, x):
        bar = x[:, 0].mean(2 - self.label).amax(1, keepdim=True) - 2
        return self.sign * F.pad(bar, (self.label, 2 - self.label)) + 0.1 * self.bias


def readers():
    signs = {"blind": 0, "right": 0.5, "wrong": -0.5}
    return Beside(LayerChoice({name: Reader(i, sign) for name, sign in signs.items()}, "ab"[i]) for i in (0, 1))


LEARNT = {"arch_rate": 0.05, "periods": 8}
PLANTED = {
    **{name: {"evaluations": 9} for name in ("fairnas", "sandwich", "naswot", "synflow", "params", "macs")},
    **dict.fromkeys(("drnas", "gdas", "dartspt"), LEARNT),
    "betadarts": LEARNT | {"beta_weight": 0.5},
    "proxyless": LEARNT | {"warmup": 2, "arch_every": 1, "portion": 0.5},
    "enas": {"arch_rate": 0.02, "arch_every": 2, "arch_samples": 8, "evaluations": 2},
}


@pytest.mark.parametrize("name", PLANTED)
@pytest.mark.usefixtures("method_alone")
def test_it_finds_the_planted_operation(name, shapes_npz):
    learns = METHODS[name].searcher is None or name == "enas"
    arguments = {
        "space": readers if learns else planted,
        "method": name,
        "options": PLANTED[name] | {"share": 1},
        "epochs": 5,
    }
    arguments |= {"device": "cpu", "progress": False}
    run = netcarve.search(shapes_npz, **arguments)
    assert dict(run.architecture) == dict.fromkeys("ab", "right" if learns else "conv")


def method_on(name, build=planted, steps=4, macs=None, **options):
    kind, space = METHODS[name], space_class(build)(Shapes((1, 8, 8), 3), Limits(macs))
    return kind(space, context_for(*shapes(16, (8, 8)), 8, steps), kind.all_defaults() | {"share": 1} | options)


def passes_of(method):
    """Each training pass: its step, its path, its pictures and its scores."""
    seen, found = [], labelled(method.model)
    method.model.register_forward_hook(
        lambda _, inputs, y: seen.append((method.step, {k: c.selection for k, c in found}, inputs[0], y.detach()))
    )
    method._train_supernet()
    return seen


def test_fairnas_trains_each_candidate_once_in_a_step_on_one_batch():
    passes = passes_of(method := method_on("fairnas"))
    assert len(passes) == 3 * method.step == 12
    for step in range(4):
        _, paths, batches, _ = zip(*passes[3 * step : 3 * step + 3])
        assert all(sorted(path[label] for path in paths) == ["blur", "conv", "dead"] for label in "ab")
        assert all(torch.equal(batch, batches[0]) for batch in batches)
    assert len({tuple(path.values()) for _, path, _, _ in passes}) > 3  # the decks are shuffled apart


def widths():
    width, kernel = ValueChoice([4, 8, 2], "width"), ValueChoice([3, 5, 1], "kernel")
    head = nn.AdaptiveMaxPool2d(1), nn.Flatten(), Linear(width, 3)
    return nn.Sequential(Conv2d(1, width, kernel, bias=False), BatchNorm2d(width), nn.ReLU(), *head)


def test_the_sandwich_distils_the_largest_path_into_the_smallest_and_two_others():
    method = method_on("sandwich", widths, steps=1)
    before, (x, labels) = copy.deepcopy(method.model), next(method._trainer.batches())
    (_, largest, _, teacher), *students = passes_of(method)
    assert (largest, students[0][1], len(students)) == ({"width": 8, "kernel": 5}, {"width": 2, "kernel": 1}, 3)
    lessons = [-(teacher.softmax(1) * scores.log_softmax(1)).sum(1).mean() for *_, scores in students]
    wanted = (F.cross_entropy(teacher, labels, label_smoothing=0.2) + sum(lessons)) / 4
    torch.testing.assert_close(method._trainer.engine.state.output, wanted)
    assert torch.equal(students[0][2], x)
    assert (method.model[0].full.weight != before[0].full.weight).all()  # not only the last path's part


def test_the_controller_of_enas_learns_to_draw_what_is_rewarded():
    method, rng = method_on("enas", arch_rate=0.02), random.Random(0)
    for _ in range(40):
        paths, log_p, entropy, _ = method.controller(rng, 8)
        method.reinforce(torch.tensor([float(path == {"a": "dead", "b": "blur"}) for path in paths]), log_p, entropy)
    assert sum(method.path(rng) == {"a": "dead", "b": "blur"} for _ in range(50)) > 30

    paths, log_p, *_ = Controller({"a": range(2), "b": range(3)})(rng, 200)
    assert sum(dict(zip(map(str, paths), log_p.exp().tolist())).values()) == pytest.approx(1)


def tuned_once(method, rows):
    """The gradient that one step of the logits gets from these, and the batch that it is of."""
    stage, gradients = method.stage, []
    for row, values in zip(stage.rows, rows):
        row.data.copy_(torch.tensor(values))
    stage.tuner.add_event_handler(Events.ITERATION_COMPLETED, lambda: gradients.extend(r.grad for r in stage.rows))
    with stage.tuner.stepping() as stage._tune:
        stage.before_step()
    return gradients, stage.tuner.state.batch


ROWS = [[0.3, 0.9, -0.4], [0.1, 1.5, 0.2]]


def gated_loss(model, batch, gates):
    """In plain PyTorch, with a list of (place, gate) for each choice."""
    x = model[1](model[0](batch[0]))
    x = sum(gate * choice.candidates[place](x) for choice, terms in zip(model[2], gates) for place, gate in terms)
    return F.cross_entropy(model[3:](x), batch[1])


def test_beta_darts_adds_the_gradient_of_logsumexp():
    found = []
    for weight in (0.0, 50.0):
        torch.manual_seed(0)
        method = method_on("betadarts", steps=1, periods=2, beta_weight=weight)
        method.stage.period, method.stage.open = 1, True
        found.append(torch.stack(tuned_once(method, ROWS)[0]))
    torch.testing.assert_close(found[1] - found[0], 50 * torch.tensor(ROWS).softmax(1) / 2)


def test_drnas_draws_from_a_dirichlet_whose_mean_it_picks_by():
    logits = method_on("drnas").stage.logits
    logits.rows[0].data.copy_(torch.tensor([2.0, 0.0, -1.0]))
    beta, draws = np.array([3, 1, math.exp(-1)]), []
    for seed in range(500):
        logits.begin(seed, 0, False)
        draws.append(logits.mixtures()["a"].numpy())
    assert np.array_equal(logits.mixtures()["a"], draws[-1])
    mean = beta / beta.sum()
    assert np.mean(draws, 0) == pytest.approx(mean, abs=0.03) and logits.probabilities()["a"] == pytest.approx(mean)
    assert np.var(draws, 0) == pytest.approx(mean * (1 - mean) / (beta.sum() + 1), rel=0.3)


def test_gdas_runs_one_candidate_whose_gate_learns_straight_through():
    method, ran = method_on("gdas"), collections.Counter()
    model, logits = method.stage.model, method.stage.logits
    for label, choice in labelled(model):
        for layer in choice.candidates:
            layer.register_forward_hook(lambda *_, label=label: ran.update([label]))
    method.stage._begin = lambda tuning: tuning and logits.begin(3, 0.5, True)
    gradients, batch = tuned_once(method, ROWS)
    assert ran == {"a": 1, "b": 1}
    rows = torch.tensor(ROWS, requires_grad=True)
    soft = ((rows.log_softmax(1) + torch.tensor(np.array([*logits.noise.values()])).float()) / 5.05).softmax(1)
    gates = [[(int(y.argmax()), 1 - y.max().detach() + y.max())] for y in soft]
    (wanted,) = torch.autograd.grad(gated_loss(model, batch, gates), rows)
    assert wanted.abs().max() > 1e-5
    torch.testing.assert_close(torch.stack(gradients), wanted)

    logits.rows[0].data.copy_(torch.tensor(ROWS[0]))
    counts = np.bincount([logits.begin(seed, 0, False) or logits.drawn["a"][0] for seed in range(600)])
    assert counts / 600 == pytest.approx(torch.tensor(ROWS[0]).softmax(0).numpy(), abs=0.06)


def test_proxyless_moves_a_pair_by_the_papers_rule_and_keeps_its_total():
    method = method_on("proxyless", warmup=0)
    model, logits = method.stage.model, method.stage.logits
    method.stage._begin = lambda tuning: tuning and logits.begin(1, 0, True)
    gradients, batch = tuned_once(method, ROWS)
    gates = torch.tensor([[1.0, 0.0]] * 2, requires_grad=True)
    terms = [list(zip(logits.drawn[label], row)) for label, row in zip("ab", gates)]
    (by_gate,) = torch.autograd.grad(gated_loss(model, batch, terms), gates)
    assert by_gate.abs().max() > 1e-4
    for label, before, after, found, slope in zip("ab", torch.tensor(ROWS), logits.rows, gradients, by_gate):
        pair = logits.drawn[label]
        p = before[pair].softmax(0)
        torch.testing.assert_close(found[pair], (slope * p) @ (torch.eye(2) - p))
        torch.testing.assert_close(after[pair].exp().sum(), before[pair].exp().sum())
        assert after[3 - sum(pair)] == before[3 - sum(pair)]


def test_the_term_of_proxyless_is_the_expected_share_of_the_limit():
    logits = method_on("proxyless", macs=100_000).stage.logits
    for row in logits.rows:
        row.data.copy_(torch.tensor([0.0, -99, -99]))
    cheap = logits.penalty()
    logits.rows[0].data.copy_(torch.tensor([0.0, 0.0, -99]))
    assert float(logits.penalty() - cheap) == pytest.approx(0.1 * 0.5 * (6 * 6 * 9 * 64) / 100_000, rel=1e-4)


def test_darts_pt_keeps_what_is_missed_most_and_not_the_largest_logit():
    class Node(nn.Module):
        def __init__(self):
            super().__init__()
            self.edge = LayerChoice({"useless": Blur(), "needed": nn.Identity(), "none": Zero()}, "edge")
            self.node = InputChoice(3, 1, label="node")
            self.bias = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            x = self.node([0 * x, self.edge(x), 0 * x])[:, 0] + self.bias
            across, down = (x.mean(axis).amax(1) - x.mean((1, 2)) for axis in (2, 1))
            return 9 * torch.stack([across - down, down - across, 0 * down + 0.1], 1)

    method = method_on("dartspt", Node)
    method.stage.rows[0].data.copy_(torch.tensor([1.0, 0.0, 0.0]))
    assert dict(method._pick().values) == {"edge": "needed", "node": (1,)}


def test_naswot_is_the_log_determinant_of_agreements_on_the_way_to_the_output():
    class Branched(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(5, 9), nn.Linear(9, 7)

        def forward(self, x):
            hidden = self.first(x).relu()
            return nn.ReLU(inplace=True)(self.second(hidden)) + torch.zeros_like(F.relu(-hidden))[:, :7]

    network, x = Branched(), torch.randn(6, 5)
    bits = torch.cat([network.first(x), network.second(network.first(x).relu())], 1).gt(0).double()
    assert proxies.naswot(network, x) == pytest.approx(float(torch.logdet(bits @ bits.T + (1 - bits) @ (1 - bits).T)))
    assert proxies.naswot(network, x[[0, 0, 1]]) == -math.inf


def test_synflow_is_the_total_flow_once_for_each_layer():
    first, second = nn.Linear(4, 3, bias=False), nn.Linear(3, 2, bias=False)
    flow = float((second.weight.abs() @ first.weight.abs()).sum().detach())
    (norm := nn.BatchNorm1d(3)).running_var.fill_(9)
    assert proxies.synflow(nn.Sequential(first, norm, nn.ReLU(), second), torch.empty(1, 4)) == pytest.approx(2 * flow)


@pytest.mark.parametrize("name", ["gdas", "proxyless", "dartspt", "drnas", "enas", "fairnas", "synflow"])
def test_it_runs_on_a_cell_space(name):
    options = {
        "channels": 2,
        "layers": 3,
        "nodes": 2,
        "operations": ["none", "skip_connect", "dil_conv_3x3"],
        "share": 1,
    }
    options |= {"evaluations": 2} if METHODS[name].searcher else {}
    images, labels = shapes(45, (8, 8))
    run = netcarve.search((images, labels), space="darts", method=name, options=options, epochs=1, progress=False)
    assert "'none'" not in run.result["genotype"] and len(run.architecture["normal"]) == 4
