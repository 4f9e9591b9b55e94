"""A worse score makes a worse pick, for every method. No score is patched: the data and the spaces are rigged."""

import json

import numpy as np
import pytest
import torch
from support import shapes, write_resnet
from torch import nn
from torch.nn import functional as F

import netcarve
from netcarve.methods.catalogue import METHODS
from netcarve.space import LayerChoice

pytestmark = pytest.mark.usefixtures("method_alone")
QUIET = {"device": "cpu", "progress": False}
LEARNT = {"arch_rate": 0.05, "periods": 4, "warmup": 0}
# The options with which each method that trains a supernet is sure of its pick in a few dozen steps.
TRAINED = {
    **{name: {"evaluations": 27} for name in ("spos", "fairnas", "sandwich")},
    "enas": {"arch_rate": 0.05, "arch_every": 1, "arch_samples": 8, "evaluations": 4},
    **dict.fromkeys(("darts", "pcdarts", "dartspt", "drnas", "gdas"), LEARNT),
    "pdarts": LEARNT | {"add_layers": [0, 0, 0], "keep": [3, 2, 2]},
    "betadarts": LEARNT | {"beta_weight": 0.5},
    "proxyless": LEARNT | {"arch_every": 1, "portion": 0.5},
}
ZERO_COST = ["naswot", "synflow", "params", "macs"]


def colours(count=192, side=4):
    """Return pictures whose brightest channel is mostly their class, so that each channel adds to the accuracy."""
    rng = np.random.default_rng(0)
    labels = np.arange(count) % 3
    means = rng.integers(0, 120, (count, 1, 1, 3)) + 80 * np.eye(3, dtype=int)[labels, None, None]
    return (means + rng.integers(0, 40, (count, side, side, 3))).astype(np.uint8), labels


class InEveryPlace(nn.ModuleList):
    """The sum of three choices, in whose lists each candidate comes first, second and third in turn."""

    def __init__(self, candidates_for):
        super().__init__()
        for place, label in enumerate("abc"):
            named = list(candidates_for(place).items())
            self.append(LayerChoice(dict(named[place:] + named[:place]), label))

    def forward(self, x):
        return sum(choice(x) for choice in self)


class Reader(nn.Module):
    """Scores one class by its channel, times a sign that no training can change."""

    def __init__(self, channel, sign):
        super().__init__()
        self.channel, self.sign = channel, sign
        self.bias = nn.Parameter(torch.zeros(3))

    def forward(self, x):
        brightness = x[:, self.channel].mean((1, 2))[:, None]
        return self.sign * F.pad(brightness, (self.channel, 2 - self.channel)) + 0.01 * self.bias


def readers(layers=1):
    """P-DARTS needs a depth to grow, which is ignored."""
    signs = {"best": 1, "blind": 0, "wrong": -1}
    return InEveryPlace(lambda channel: {name: Reader(channel, sign) for name, sign in signs.items()})


def widths():
    """The widest candidate has the most weights, MACs, flow and activations."""

    def unit(width):
        return nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 3, 1))

    body = InEveryPlace(lambda _: {"best": unit(24), "narrow": unit(6), "starved": unit(1)})
    return nn.Sequential(body, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def candidates(run):
    """Return the event of each candidate that the run scored, by its architecture."""
    events = map(json.loads, (run.path / "events.jsonl").read_text().splitlines())
    return {json.dumps(e["architecture"], sort_keys=True): e for e in events if e["event"] == "candidate"}


def assert_that_scores_fall_as_losses_rise(run, other):
    """The runs differ only in their losses, so the rest of a candidate's score is the same in both."""
    first = candidates(run)
    second = candidates(other)
    shared = first.keys() & second.keys()
    assert len(shared) >= 3
    for key in shared:
        better, worse = sorted([first[key], second[key]], key=lambda event: event["loss"])
        assert better["score"] >= worse["score"]
        assert better["score"] > worse["score"] or better["loss"] == worse["loss"]
    assert any(first[key]["loss"] != second[key]["loss"] for key in shared)


def test_every_method_has_a_test_here():
    assert set(METHODS) <= {*TRAINED, *ZERO_COST, "carve", "transfer"}


@pytest.mark.parametrize("method", TRAINED)
def test_a_supernets_method_picks_the_candidate_that_helps_wherever_it_stands(method):
    options = TRAINED[method] | {"share": 1}
    run = netcarve.search(colours(), method=method, space=readers, options=options, epochs=6, augment="none", **QUIET)
    assert dict(run.architecture) == dict.fromkeys("abc", "best")


def test_spos_does_so_by_the_papers_accuracy_too():
    options = {"recipe": "paper", "evaluations": 27, "share": 1}
    run = netcarve.search(colours(900), method="spos", space=readers, options=options, epochs=1, **QUIET)
    assert dict(run.architecture) == dict.fromkeys("abc", "best")


@pytest.mark.parametrize("method", ZERO_COST)
def test_a_zero_cost_method_picks_the_widest_candidate_wherever_it_stands(method):
    options = {"evaluations": 27, "share": 1}
    run = netcarve.search(colours(), method=method, space=widths, options=options, epochs=1, **QUIET)
    assert dict(run.architecture) == dict.fromkeys("abc", "best")


def test_carve_scores_a_higher_loss_lower_and_picks_the_highest_score():
    images, labels = shapes(240, (8, 8))
    rigged = np.random.default_rng(0).permutation(labels)
    runs = [
        netcarve.search((images, y), out=out, epochs=2, max_macs="30k", augment="none", **QUIET)
        for out, y in (("true", labels), ("rigged", rigged))
    ]
    assert_that_scores_fall_as_losses_rise(*runs)
    for run in runs:
        best = max(candidates(run).values(), key=lambda event: event["score"])
        assert run.result["architecture"] == best["architecture"]


def test_transfer_cuts_off_the_stage_that_destroys_the_signal():
    def search(name, last_gain):
        weights = write_resnet(f"{name}.safetensors", last_gain)
        flags = {"method": "transfer", "pretrained": weights, "epochs": 1, "max_macs": "1G"}
        return netcarve.search(colours(60, 12), out=name, **flags, **QUIET)

    sound = search("sound", 1.0)
    blind = search("blind", 0.0)
    favourite = next(iter(candidates(blind).values()))  # the guess, before any measurement
    assert favourite["loss"] > 2 * next(iter(candidates(sound).values()))["loss"]
    assert favourite["architecture"]["end"] == "head" and blind.architecture["end"] == "layer3.0.downsample.0"
