"""The `resnet` space and its runs, on made-up weights in timm's form."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from finetune import ResNet18
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import count_by_hooks, photos, weights
from torch import nn

import netcarve
from netcarve.limits import Limits
from netcarve.models.resnet import weights as stored
from netcarve.models.resnet.space import RESNET18, ResNetSpace
from netcarve.models.space import Shapes
from netcarve.space import extract, sample


@pytest.fixture(scope="session")
def timm(tmp_path_factory):
    """A folder as the hub has it, and the plain network of its weights."""
    torch.manual_seed(0)
    model, folder = ResNet18(), tmp_path_factory.mktemp("resnet18")
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = 1
        nn.init.uniform_(norm.weight, 0.2, 1), nn.init.normal_(norm.bias, std=0.2)
    model.layer2[1].bn1.weight.data[::2] = model.layer2[1].bn1.bias.data[::2] = 0
    with torch.no_grad():
        model(torch.randn(8, 3, 64, 64))
    save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "README.md").write_text("---\nlicense: cc0-1.0\n---\n")
    return folder, model.eval()


@torch.no_grad()
def test_at_full_size_it_is_the_network_of_the_weights(timm):
    (space := ResNetSpace(Shapes((3, 64, 64), 1000), Limits())).weights = stored.fetch(str(timm[0]))
    assert space.weights.whole == RESNET18 and space.weights.licence == "cc0-1.0"
    supernet, x, whole = space.supernet().eval(), torch.randn(2, 3, 64, 64), RESNET18 | {"resolution": 64}
    # Half of the channels inside this block are dead, so the better half is all of it.
    for network in (extract(supernet, whole), space.network(whole).eval()):
        torch.testing.assert_close(timm[1].fc(network[:-1](x)), timm[1](x), atol=1e-4, rtol=1e-3)
    narrow, inner = space.network(whole | {"stage2.width": 64}).eval(), torch.randn(2, 128, 8, 8)
    torch.testing.assert_close(narrow.stage2[1](inner), timm[1].layer2[1](inner), atol=1e-4, rtol=1e-3)
    assert ResNetSpace(Shapes((3, 224, 224), 1000), Limits()).cost(RESNET18) == (11_689_512, 1_814_073_344)


@settings(max_examples=8)
@given(st.integers(0, 99), st.sampled_from(["basic", "bottleneck"]), st.sampled_from([(3, 32, 32), (1, 50, 30)]))
def test_the_cost_is_what_hooks_count(seed, block, shape):
    space = ResNetSpace(Shapes(shape, 5), Limits())
    with torch.device("meta"):
        path = sample(space.supernet(), seed) | {"block": block}
        assert space.cost(path) == count_by_hooks(space.network(path), shape)


@given(st.floats(1e7, 2e9), st.floats(4e5, 2e7))
def test_the_shortlist_is_within_the_limits(macs, params):
    space = ResNetSpace(Shapes((3, 120, 160), 5), Limits(int(macs), int(params)))
    assert all(space.cost(path).macs <= macs and space.cost(path).params <= params for path in space.shortlist())


def test_a_search_keeps_the_weights_says_so_and_resumes_exactly(timm, broken_up):
    asked = {
        "pretrained": timm[0],
        "space": "resnet",
        "epochs": 2,
        "max_macs": "12M",
        "max_params": "1M",
        "device": "cpu",
        "progress": False,
    }
    run = netcarve.search(photos(), out="whole", **asked)
    assert (
        run.result["method"] == "transfer" and run.macs <= 12e6 and run.params <= 1e6 and run.result["candidates"] == 3
    )
    assert run.accuracy["test"] > 0.8
    assert json.loads(Path("whole/model/model.json").read_text())["pretrained"]["licence"] == "cc0-1.0"
    assert torch.equal(load_file("whole/model/model.safetensors")["stem_conv1.weight"], timm[1].conv1.weight)
    gray = photos()[0].mean(3).astype(np.uint8), photos()[1]
    assert netcarve.train(gray, "whole", out="again", **asked | {"epochs": 1}).architecture == run.architecture
    _, phases = broken_up(2, netcarve.search, photos(), out="broken", resume="auto", **asked)
    assert weights("broken") == weights("whole") and set(phases) == {"search", "finish"}


def test_bad_weights_are_explained(timm):
    tensors = load_file(timm[0] / "model.safetensors")
    save_file({key: value for key, value in tensors.items() if key.startswith(("conv1", "layer1"))}, "cut.safetensors")
    torch.save({}, "pickled.pth")
    shutil.copytree(timm[0], "good")
    for given_, more, message in (
        ("cut.safetensors", {}, "not one of timm's plain ResNets"),
        ("pickled.pth", {}, "never loaded"),
        ("missing.safetensors", {}, "There are no weights"),
        ("resnet50", {}, "download https://huggingface.co/timm/resnet50.a1_in1k"),
        ("good", {"max_macs": "1M"}, "No ResNet fits"),
        ("good", {"space": "darts"}, "do not fit the space darts"),
        ("good", {"method": "spos"}, "Only auto and transfer"),
        ("none", {"method": "transfer"}, "needs pretrained weights"),
    ):
        with pytest.raises(netcarve.InputError, match=message):
            netcarve.search(photos(9), pretrained=given_, progress=False, **{"space": "resnet"} | more)
    assert not Path("runs").exists()
