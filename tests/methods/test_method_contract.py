"""What every method must do. A new entry of the catalogue is tested here with no further edit."""

import json
import math

import numpy as np
import pytest
import torch
from support import ROOT, count_by_hooks, shapes, weights, write_resnet
from torch import nn

import netcarve
from netcarve.job.reopening import reopen_search
from netcarve.job.supervisor import RunSupervisor, load_supernet
from netcarve.methods import Method, Score
from netcarve.methods.catalogue import METHODS
from netcarve.own_code import load
from netcarve.space import LayerChoice

EXAMPLE = f"{ROOT / 'examples' / 'new_method.py'}:ShortTraining"
CLASSES = {**METHODS, EXAMPLE: load(EXAMPLE, "method")}
DATA = shapes(90, (8, 8))
SHORT = {"evaluations": 5, "steps": 2, "periods": 2, "warmup": 0, "arch_every": 2, "arch_samples": 2}
every_method = pytest.mark.parametrize("name", CLASSES, ids=lambda name: name.rpartition(":")[2])


def space(layers=1):
    """The widest kernel does not fit the limit in both places. P-DARTS needs a depth to grow, which is ignored."""

    def choice(label):
        units = {f"k{k}": nn.Sequential(nn.Conv2d(4, 4, k, padding="same"), nn.BatchNorm2d(4)) for k in (1, 3, 5)}
        return LayerChoice(units, label)

    head = nn.ReLU(), nn.Dropout(0.1), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), choice("a"), nn.ReLU(), choice("b"), *head)


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    """search(name, out) runs a method on a tiny problem that suits it."""
    root = tmp_path_factory.mktemp("methods")
    problems = {
        "carve": {"max_macs": 40_000},
        "transfer": {"max_macs": 2_000_000, "pretrained": write_resnet(root / "resnet.safetensors")},
    }

    def run(name, out, **more):
        options = {key: value for key, value in SHORT.items() if key in CLASSES[name].all_defaults()}
        problem = problems.get(name, {"max_macs": 40_000, "space": space})
        arguments = {"options": options, "epochs": 3, "device": "cpu", "progress": False} | problem | more
        return netcarve.search(DATA, method=name, out=root / str(list(CLASSES).index(name)) / out, **arguments)

    return run


def events(run, kind):
    lines = (run.path / "events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def check_ships_within_the_limit(run):
    limit = json.loads((run.path / "settings.json").read_text())["request"]["max_macs"]
    assert count_by_hooks(run.model, (1, 8, 8)) == (run.params, run.macs) and run.macs <= limit
    assert all(point["macs"] <= limit for point in [*run.front, *events(run, "candidate")])
    if run.front:
        assert [point["architecture"] for point in run.front if point["picked"]] == [run.result["architecture"]]
    for checkpoint in (run.path / "checkpoints").iterdir():
        torch.load(checkpoint, weights_only=True)


def check_scores_again(run):
    objects = {} if run.result["space"] in ("elastic", "cuts") else {"space": space}
    with reopen_search(run, DATA, "cpu", objects) as finished:
        score = finished.rate(run.architecture)["score"]
        assert not math.isnan(score) and finished.rate(run.architecture)["score"] == score
    for point in run.front:
        if point["picked"]:
            assert score == pytest.approx(point["score"], rel=1e-3)


def parameters(state):
    """A supernet's running statistics are left out: every path recalibrates them before it is scored."""
    return {key: value for key, value in state.items() if "running_" not in key and "num_batches" not in key}


def check_same_run(run, other):
    assert weights(run.path) == weights(other.path)
    for key in ("architecture", "front", "accuracy", "epochs", "warnings"):
        assert run.result[key] == other.result[key]
    if (run.path / "checkpoints" / "supernet.pt").exists():
        first, second = load_supernet(run.path), load_supernet(other.path)
        torch.testing.assert_close(parameters(first.pop("model")), parameters(second.pop("model")), rtol=0, atol=0)
        assert first == second


@every_method
def test_it_keeps_the_limit_scores_again_and_resumes_exactly_from_every_phase(name, search, monkeypatch):
    run = search(name, "unbroken")
    check_ships_within_the_limit(run)
    check_scores_again(run)

    pause, phases = RunSupervisor.pause, []

    def stop_at_the_second_pause_of_each_phase(self):
        phases.append(self.pipeline.phase)
        if phases.count(phases[-1]) == 2:
            self.stop.set()
        pause(self)

    monkeypatch.setattr(RunSupervisor, "pause", stop_at_the_second_pause_of_each_phase)
    for _ in range(4):
        try:
            resumed = search(name, "broken", resume="auto")
            break
        except KeyboardInterrupt:
            continue
    assert [event["phase"] for event in events(resumed, "resumed")] == list(dict.fromkeys(phases))
    assert len(set(phases)) >= 2
    check_same_run(run, resumed)


@every_method
def test_it_is_a_method_that_refuses_an_unknown_option(name, search):
    assert issubclass(CLASSES[name], Method)
    with pytest.raises(netcarve.InputError, match="no option 'colour'"):
        search(name, "refused", options={"colour": 1})


class Idle(Method):
    pass


class Greedy(Method):
    search_share = 0
    score = len


class Wordy(Method):
    def score(self, candidate):
        return "good"


class Silent(Method):
    def search(self):
        pass


class Lavish(Method):
    def search(self):
        return [{"a": "k5", "b": "k5"}]


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Idle, "scores nothing"),
        (Greedy, "search_share of 0"),
        (Wordy, "one number.*not 'good'"),
        (Silent, "Silent.search must return a list"),
        (Lavish, "Lavish.search picked.*over the limit of 40k MACs"),
    ],
)
def test_a_faulty_method_gets_one_message(method, message):
    with pytest.raises(netcarve.InputError, match=message):
        netcarve.search(DATA, method=method, space=space, max_macs=40_000, epochs=1, progress=False)


def test_a_score_may_be_of_numpy_or_pytorch():
    class Smallest(Method):
        def score(self, candidate):
            return Score(np.float32(-self.space.cost(candidate).macs), loss=torch.tensor(1.0))

    run = netcarve.search(DATA, method=Smallest, space=space, options={"share": 1}, epochs=1, progress=False)
    assert dict(run.architecture) == {"a": "k1", "b": "k1"}


def test_one_line_of_the_catalogue_builds_a_method_in(monkeypatch):
    monkeypatch.setitem(METHODS, "short", CLASSES[EXAMPLE])
    options = {"steps": 1, "evaluations": 2, "share": 1}
    run = netcarve.search(DATA, method="short", options=options, max_macs="40k", epochs=1, progress=False)
    assert (run.result["method"], run.result["space"], run.result["candidates"]) == ("short", "elastic", 2)
