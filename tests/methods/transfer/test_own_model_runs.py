"""Runs that cut down a network which the user has trained."""

import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import count_by_hooks, shapes, weights
from torch.nn import functional as F

import netcarve
from netcarve.display import summaries

SOURCE = """
import torch
from torch import nn

def unit(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

class Net(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        self.stem = unit(channels, 24, 2)
        self.block = nn.Sequential(unit(24, 32), unit(32, 24))
        self.last = unit(24, 16)
        self.fc = nn.Linear(16, classes)

    def forward(self, x):
        x = self.stem(x)
        x = self.last(x + self.block(x))
        return self.fc(x.amax((2, 3)).cumsum(1))

def build(input_shape, classes):
    return Net(input_shape[0], classes)
"""
IMAGES, LABELS = shapes(150)
DATA = (IMAGES, LABELS)
OUTPUT_OF_CLASS = [2, 0, 1]
QUIET = {"device": "cpu", "progress": False}
ASKED = {"epochs": 2, "max_macs": "250k", **QUIET}


def as_trained(images):
    """The network was trained on pictures in -1..1."""
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder with net.py and net.safetensors, and the network, whose outputs are not in the classes' order."""
    folder = tmp_path_factory.mktemp("own")
    (folder / "net.py").write_text(SOURCE)
    torch.manual_seed(0)
    network = runpy.run_path(str(folder / "net.py"))["build"]((1, 12, 12), 3)
    optimizer = torch.optim.Adam(network.parameters(), 0.003)
    images, labels = shapes(48, seed=1)
    for _ in range(50):
        optimizer.zero_grad()
        F.cross_entropy(network(as_trained(images)), torch.tensor(OUTPUT_OF_CLASS)[labels]).backward()
        optimizer.step()
    save_file(network.state_dict(), folder / "net.safetensors")
    return folder, network.eval()


@pytest.fixture(scope="module")
def flags(trained):
    return {"model": f"{trained[0]}/net.py:build", "weights": trained[0] / "net.safetensors"}


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    return netcarve.search(DATA, out=tmp_path_factory.mktemp("runs") / "cut", **flags, **ASKED)


def test_the_head_and_the_normalisation_are_found_out_and_told(run):
    settings = json.loads((run.path / "settings.json").read_text())
    assert (settings["data"]["mean"], settings["data"]["std"]) == ([0.5], [0.5])
    assert "scaled to -1..1" in " ".join(settings["notes"])
    assert run.result["original"]["head"] == "kept"
    assert "another order: '1', '2', '0'." in " ".join(run.result["warnings"])
    images, labels = shapes(60, seed=2)
    answers = run.model(torch.from_numpy(images).permute(0, 3, 1, 2) / 255).argmax(1)
    assert np.mean(answers.numpy() == labels) > 0.9


def test_the_original_stands_beside_the_result(run, trained):
    original = run.result["original"]
    assert (original["params"], original["macs"]) == count_by_hooks(trained[1], (1, 12, 12))
    assert run.macs <= 250_000 < original["macs"] and original["accuracy"]["test"] > 0.9
    assert list(original["stays_whole"]) == ["last.0"]
    reason = "Left whole: last.0, since netcarve cannot follow its channels through cumsum."
    for text in ("\n".join(summaries.result(run.result, run.path)), (run.path / "report.html").read_text()):
        assert "Beside the original" in text and reason in text and f"{original['latency_ms']:.3g} ms" in text


def test_the_model_folder_needs_nothing_of_the_users(run):
    source = (run.path / "model" / "model.py").read_text()
    assert set(re.findall(r"^(?:import|from) (\w+)", source, re.MULTILINE)) <= {
        "json",
        "pathlib",
        "torch",
        "safetensors",
    }
    x = torch.rand(2, 1, 12, 12)
    torch.testing.assert_close(runpy.run_path(str(run.path / "model" / "model.py"))["load"]()(x), run.model(x))


@pytest.mark.unabridged
def test_a_module_gives_the_same_run_as_its_file_and_is_left_as_it_was(run, trained, broken_up, method_alone):
    network = trained[1]
    before = {key: x.clone() for key, x in network.state_dict().items()}
    _, phases = broken_up(5, netcarve.search, DATA, model=network, out="module", resume="auto", **ASKED)
    assert weights("module") == weights(run.path) and "finish" in phases
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_another_point_of_the_front_and_int8(run):
    shutil.copytree(run.path, "copy")
    point = next(point for point in run.front if not point["picked"])
    picked = netcarve.export_run("copy", pick=point["id"], int8=True, data=DATA, epochs=1, progress=False)
    assert picked.macs == point["macs"] < run.macs
    assert (picked.path / "model" / "model.int8.onnx").exists()


def test_other_classes_get_a_new_head(flags, method_alone):
    two = LABELS < 2
    other = netcarve.search((IMAGES[two], LABELS[two]), **flags, **ASKED | {"epochs": 1})
    assert other.result["original"]["about_head"] == "The head has 3 outputs for 2 classes, so it is replaced."
    assert other.model(torch.rand(1, 1, 12, 12)).shape == (1, 2)


def test_inspect_says_what_can_be_cut_and_what_cannot(flags):
    facts = netcarve.inspect(DATA, **flags, progress=False)
    assert facts["model"]["blocks"] == ["block"]
    assert facts["model"]["groups"] == ["stem.0 (24 channels)", "block.0.0 (32 channels)"]
    assert "Left whole: last.0, since" in summaries.inspection(facts, "data")[-1]
    with pytest.raises(netcarve.InputError, match="give it with its pictures"):
        netcarve.inspect("PDARTS", **flags)


def test_an_architecture_does_not_run_the_code_that_it_names(run):
    with pytest.raises(netcarve.InputError, match="Give that again with --model"):
        netcarve.train(DATA, run.path, **ASKED)
    assert not Path("runs").exists()


def test_code_with_other_layers_than_the_run_had_is_refused(flags, interrupt, method_alone):
    Path("net.py").write_text(SOURCE)
    interrupt(1)
    with pytest.raises(KeyboardInterrupt):
        netcarve.search(DATA, out="run", **flags | {"model": "net.py"}, **ASKED)
    Path("net.py").write_text(SOURCE.replace("x + self.block(x)", "self.block(x)"))
    with pytest.raises(netcarve.InputError, match="has other layers than when it was cut"):
        netcarve.resume("run", data=DATA, progress=False)
