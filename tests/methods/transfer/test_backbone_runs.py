"""Runs that start from a backbone, named or by default."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import photos, write_resnet

import netcarve
from netcarve.data.augmentation import are_photographs

QUIET = {"device": "cpu", "progress": False}


def test_a_backbone_keeps_its_first_layer_and_says_where_it_is_from(method_alone):
    Path("backbone").mkdir()
    file = write_resnet("backbone/model.safetensors")
    Path("backbone/README.md").write_text("---\nlicense: cc0-1.0\n---\n")
    run = netcarve.search(photos(48, 32), pretrained="backbone", epochs=1, max_macs="1G", out="run", **QUIET)
    assert run.accuracy["test"] > 0.8 and run.result["original"]["head"] == "replaced"
    assert json.loads(Path("run/model/model.json").read_text())["pretrained"]["licence"] == "cc0-1.0"
    assert any(torch.equal(x, load_file(file)["conv1.weight"]) for x in run.model.parameters())
    again = netcarve.train(photos(48, 32), "run", epochs=1, **QUIET)
    assert again.architecture == run.architecture and again.result["pretrained"] == run.result["pretrained"]


def test_few_photographs_take_the_first_backbone_that_can_be_had(monkeypatch, interrupt, method_alone):
    def notes(out, **more):
        interrupt(1)
        with suppress(KeyboardInterrupt):
            netcarve.search(photos(24, 32), epochs=1, out=out, **QUIET, **more)
        settings = json.loads(Path(out, "settings.json").read_text())
        return settings["space"], " ".join(settings["notes"])

    space, said = notes("offline")
    assert space == "elastic" and "from scratch" in said and "timm/resnet18.a1_in1k cannot be fetched" in said
    Path("weights/timm/resnet18.a1_in1k").mkdir(parents=True)
    write_resnet("weights/timm/resnet18.a1_in1k/model.safetensors")
    monkeypatch.setenv("NETCARVE_WEIGHTS", "weights")
    space, said = notes("local", max_macs="60M")
    assert space == "cuts" and "Trying timm/resnet18.a1_in1k in place of timm/tf_efficientnet_lite0.in1k" in said
    space, said = notes("tight", max_macs="1M")
    assert space == "elastic" and "at least 50M MACs" in said
    assert notes("declined", pretrained="none", max_macs="1M")[0] == "elastic"


def test_a_backbone_shrinks_large_photographs_to_its_usual_side_however_loose_the_limit(interrupt, method_alone):
    weights = write_resnet("resnet.safetensors")
    interrupt(1)
    with suppress(KeyboardInterrupt):
        netcarve.search(photos(18, 400), pretrained=str(weights), epochs=1, max_macs="100G", out="run", **QUIET)
    assert json.loads(Path("run/settings.json").read_text())["data"]["input_shape"] == [3, 224, 224]


def test_noise_and_flat_colours_are_not_photographs():
    noise = np.random.default_rng(0).integers(256, size=(9, 32, 32, 3), dtype=np.uint8)
    assert are_photographs(photos(9, 32)[0])
    assert not are_photographs(noise) and not are_photographs(photos(9, 32)[0] // 128 * 128)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"pretrained": "resnet50"}, "download https://huggingface.co/timm/resnet50.a1_in1k"),
        ({"pretrained": "resnet.safetensors", "max_macs": "1k"}, "No cut of .* fits within"),
        ({"pretrained": "resnet.safetensors", "method": "spos"}, "Only the method transfer"),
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
