import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from seeded_weights import seeded_pictures, seeded_state
from support import oracles, write_resnet

from netcarve import InputError
from netcarve.models.backbones import ARCHITECTURES
from netcarve.models.pretrained import backbone_source, load_backbone


def seeded(name):
    with torch.device("meta"):
        network = ARCHITECTURES[name](3, 4)
    network.load_state_dict(seeded_state(network), assign=True)
    return network.eval()


@torch.no_grad()
def assert_outputs_of(name, network):
    expected = torch.tensor([oracles("timm")[name]["outputs"]])
    torch.testing.assert_close(network(seeded_pictures(38, 35)), expected, rtol=0, atol=1e-4 * expected.abs().max())


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name not in ("resnet101", "resnet152")])
def test_it_has_timms_parameters_and_outputs(name):
    network = seeded(name)
    assert sum(p.numel() for p in network.parameters()) == oracles("timm")[name]["params"]
    assert_outputs_of(name, network)


def test_a_file_is_recognised_by_its_tensors_and_its_config():
    save_file(seeded("efficientnet_lite0").state_dict(), "model.safetensors")
    bare = load_backbone(os.path.abspath("model.safetensors"), 3)
    assert_outputs_of("tf_efficientnet_lite0", bare.module)
    assert (bare.mean, bare.size, bare.licence) == ([0.5] * 3, (224, 224), "not stated")

    config = {"architecture": "efficientnet_lite0", "pretrained_cfg": {"mean": [0.1, 0.2, 0.3]}}
    Path("config.json").write_text(json.dumps(config))
    described = load_backbone(os.getcwd(), 3)
    assert_outputs_of("efficientnet_lite0", described.module)
    assert described.mean == [0.1, 0.2, 0.3]

    Path("config.json").write_text('{"architecture": "efficientnet_blur"}')
    with pytest.raises(InputError, match="--model timm:efficientnet_blur"):
        load_backbone(os.getcwd(), 3)


def test_a_narrow_resnet_without_a_head_loads_for_gray_pictures():
    path = os.path.abspath(write_resnet("narrow.safetensors"))
    colour = load_backbone(path, 3)
    gray = load_backbone(path, 1)
    x = torch.rand(2, 1, 20, 20)
    torch.testing.assert_close(gray.module(x), colour.module(x.expand(2, 3, 20, 20)))
    assert gray.mean is None and gray.digest != colour.digest

    tensors = load_file(path)
    del tensors["layer2.0.bn1.bias"]
    save_file(tensors, "cut.safetensors")
    with pytest.raises(InputError, match=r"Missing: layer2\.0\.bn1\.bias\."):
        load_backbone(os.path.abspath("cut.safetensors"), 3)


def test_names_of_backbones():
    for name, repository in {
        "lite0": "timm/tf_efficientnet_lite0.in1k",
        "EfficientNet-Lite3": "timm/tf_efficientnet_lite3.in1k",
        "efficientnet_lite0.ra_in1k": "timm/efficientnet_lite0.ra_in1k",
        "mobilenetv3_small": "timm/mobilenetv3_small_100.lamb_in1k",
        "mobilenetv4_conv_small.e1200_r224_in1k": "timm/mobilenetv4_conv_small.e1200_r224_in1k",
        "ResNet101": "timm/resnet101.a1_in1k",
        "resnet26.bt_in1k": "timm/resnet26.bt_in1k",
        "me/mine": "me/mine",
    }.items():
        assert backbone_source(name) == repository
    for name in ("lite5", "resnet18.pth", "folder/missing.safetensors"):
        with pytest.raises(InputError, match="There are no weights"):
            backbone_source(name)
