"""Runs that start from a backbone, by the method transfer."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import photos, write_resnet

import netcarve

QUIET = {"device": "cpu", "progress": False}
TRANSFER = {"method": "transfer", **QUIET}


def test_a_backbone_keeps_its_first_layer_and_says_where_it_is_from(method_alone):
    Path("backbone").mkdir()
    file = write_resnet("backbone/model.safetensors")
    Path("backbone/README.md").write_text("---\nlicense: cc0-1.0\n---\n")
    run = netcarve.search(photos(48, 32), pretrained="backbone", epochs=1, max_macs="1G", out="run", **TRANSFER)
    assert run.accuracy["test"] > 0.8 and run.result["original"]["head"] == "replaced"
    assert json.loads(Path("run/model/model.json").read_text())["pretrained"]["licence"] == "cc0-1.0"
    assert any(torch.equal(x, load_file(file)["conv1.weight"]) for x in run.model.parameters())
    again = netcarve.train(photos(48, 32), "run", epochs=1, **QUIET)
    assert again.architecture == run.architecture and again.result["pretrained"] == run.result["pretrained"]


def test_without_a_name_it_takes_the_first_backbone_that_can_be_had(monkeypatch, interrupt, method_alone):
    Path("weights/timm/resnet18.a1_in1k").mkdir(parents=True)
    write_resnet("weights/timm/resnet18.a1_in1k/model.safetensors")
    monkeypatch.setenv("NETCARVE_WEIGHTS", "weights")
    interrupt(1)
    with suppress(KeyboardInterrupt):
        netcarve.search(photos(24, 32), epochs=1, out="run", **TRANSFER)
    notes = json.loads(Path("run/settings.json").read_text())["notes"]
    assert "Trying timm/resnet18.a1_in1k in place of timm/tf_efficientnet_lite0.in1k" in " ".join(notes)


def test_a_backbone_shrinks_large_photographs_to_its_usual_side_however_loose_the_limit(interrupt, method_alone):
    weights = write_resnet("resnet.safetensors")
    interrupt(1)
    with suppress(KeyboardInterrupt):
        netcarve.search(photos(18, 400), pretrained=str(weights), epochs=1, max_macs="100G", out="run", **TRANSFER)
    assert json.loads(Path("run/settings.json").read_text())["data"]["input_shape"] == [3, 224, 224]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"pretrained": "resnet50"}, "download https://huggingface.co/timm/resnet50.a1_in1k"),
        ({"pretrained": "resnet.safetensors", "max_macs": "1k"}, "No cut of .* fits within"),
        ({"pretrained": "resnet.safetensors", "method": "spos"}, "Only auto and transfer"),
        ({"weights": "resnet.safetensors"}, "--weights needs the network"),
        ({"model": "timm:resnet18", "space": "darts"}, "Leave out --space"),
        ({"model": "timm:resnet18", "pretrained": "resnet18"}, "Leave out --pretrained"),
    ],
)
def test_flags_that_cannot_work_are_explained(flags, message):
    write_resnet("resnet.safetensors")
    with pytest.raises(netcarve.InputError, match=message):
        netcarve.search(photos(9), **flags, **QUIET)
    assert not Path("runs").exists()
