"""The contract of every export format, and a user's own."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT
from torch import nn

import netcarve
from netcarve import InputError, NetcarveError
from netcarve.export import Calibration, Target
from netcarve.export.targets.catalogue import TARGETS, find_target
from netcarve.export.targets.checking import write_checked
from netcarve.export.targets.litert import LiteRtInt8, Micro
from netcarve.export.targets.onnx import Onnx
from netcarve.latency.measure import latency

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
EXAMPLE = f"{ROOT / 'examples' / 'new_target.py'}:TorchScript"
SHAPE = (3, 9, 8)
PICTURES = torch.rand(7, *SHAPE, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(336, 4)).eval()


@pytest.fixture(scope="module", params=[*TARGETS, "litert int8", EXAMPLE], ids=[*TARGETS, "litert int8", "example"])
def target(request):
    target_class = LiteRtInt8 if request.param == "litert int8" else find_target(request.param)
    if issubclass(target_class, Micro):
        pytest.importorskip("tflite_micro")
    about = {"classes": list("abcd"), "scores": "logits", "resize": {"mode": "stretch"}}
    return target_class(about, Calibration([PICTURES], lambda model: 1.0))


@pytest.fixture(scope="module")
def written(target, network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, write_checked(folder, target, network, PICTURES[:2])


def test_the_entry_describes_the_file_and_its_scripts_lie_beside_it(target, written):
    folder, entry = written
    assert all((folder / script.name).read_bytes() == script.read_bytes() for script in target.scripts)
    assert entry["file"] == target.file and entry["bytes"] == (folder / target.file).stat().st_size


def test_the_file_gives_the_networks_scores_at_any_batch_size(target, written, network):
    model = target.load((written[0] / target.file).read_bytes(), 1)
    tolerance = 0.05 if target.quantised else 1e-5
    for size in (1, 2, 7):
        torch.testing.assert_close(model(PICTURES[:size]), network(PICTURES[:size]), rtol=0, atol=tolerance)


def test_a_file_and_a_network_are_timed_without_a_random_draw(target, written, network):
    state = torch.get_rng_state()
    content = (written[0] / target.file).read_bytes()
    for call in (target.timed_file(content, SHAPE, 1), target.timed_network(network, SHAPE, 1)):
        assert 0 < latency(call, 1, 0).best < 1000
    assert torch.equal(torch.get_rng_state(), state)


def test_the_catalogue_uses_each_formats_name_and_each_has_its_own_file():
    assert [target.name for target in TARGETS.values()] == list(TARGETS)
    assert len({target.file for target in TARGETS.values()}) == len(TARGETS)


def test_the_example_exports_a_run(finished, capsys):
    run = netcarve.open_run(shutil.copytree(finished.path, "run"))
    netcarve.export_run(run, format=EXAMPLE)
    assert "timed in TorchScript on one CPU thread" in capsys.readouterr().out
    entry = json.loads((run.path / "model" / "model.json").read_text())["torchscript"]
    assert entry["latency_ms"] > 0 and entry["difference"] < 1e-3
    x = torch.rand(5, 1, 12, 12)
    torch.testing.assert_close(torch.jit.load(run.path / "model" / entry["file"])(x), run.model(x))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: torch.zeros(len(x), 4), "differ from PyTorch's"),
        (lambda x: torch.full((len(x), 4), torch.nan), "differ from PyTorch's"),
        (lambda x: x.view(5), "cannot run the network"),
    ],
)
def test_a_file_that_gives_other_scores_is_not_written(model, message, network):
    class Wrong(Onnx):
        def load(self, content, threads):
            return model

    with pytest.raises(NetcarveError, match=message):
        write_checked(Path("model"), Wrong(), network, PICTURES)
    assert not Path("model").exists()


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("tflite", "Give one of onnx"),
        ("missing.py:Format", "no file"),
        (dict, "derives from netcarve.export.Target"),
        (Target, "must set `name` and `file`"),
        (type("Clash", (Onnx,), {"file": "model.py"}), "its own use"),
    ],
)
def test_a_format_that_cannot_be_used_is_refused(format, message):
    with pytest.raises(InputError, match=message):
        find_target(format)
