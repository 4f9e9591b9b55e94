import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from netcarve import InputError
from netcarve.models.pretrained import load_model, model_source
from netcarve.models.space import Shapes

SHAPES = Shapes((3, 8, 8), 4)


def build(input_shape, classes):
    features = [nn.Conv2d(input_shape[0], 6, 3), nn.BatchNorm2d(6), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(6, classes))


def prefixed(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


@pytest.mark.parametrize(
    "save",
    [
        save_file,
        torch.save,
        lambda state, path: torch.save({"epoch": 3, "model_state_dict": prefixed("module._orig_mod.", state)}, path),
        lambda state, path: torch.save({"state_dict": prefixed("model.", state)}, path),
        lambda state, path: save_file({key: tensor.half() for key, tensor in state.items()}, path),
    ],
)
def test_weights_load_with_their_own_channels_and_head(save):
    trained = build((1, 8, 8), 7).half().float().eval()
    save(trained.state_dict(), "saved")
    loaded = load_model(build, "saved", SHAPES)
    x = torch.rand(2, 1, 8, 8)
    assert torch.equal(loaded.module(x), trained(x))
    assert (loaded.source, loaded.channels, loaded.is_stock, loaded.size) == ("python:build", 1, False, None)


def test_a_module_is_copied_with_what_it_declares():
    class Net(nn.Sequential):
        classes = ("cat", "dog")
        mean = (0.1, 0.2, 0.3)
        std = (0.5,)

        def forward(self, x):
            return {"logits": super().forward(x)}

    net = Net(*build((3, 8, 8), 2)).double()
    loaded = load_model(net, None, Shapes((1, 8, 8), 4))
    assert net.training and net[0].weight.dtype == torch.float64
    assert (loaded.channels, loaded.classes, loaded.mean, loaded.std) == (3, ["cat", "dog"], [0.1, 0.2, 0.3], [0.5] * 3)
    x = torch.rand(2, 3, 8, 8)
    assert torch.equal(loaded.module(x), net.float().eval()(x)["logits"])


def test_a_file_may_name_a_function_a_class_or_a_module():
    Path("mine.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self, num_classes):\n"
        "        super().__init__(nn.Flatten(), nn.Linear(192, num_classes))\n"
        "def build():\n"
        "    return Net(4)\n"
        "net = Net(4)\n"
    )
    assert model_source("mine.py") == os.path.abspath("mine.py") + ":build"
    random_state = torch.get_rng_state()
    digests = {
        load_model(model_source(name), None, SHAPES).digest for name in ("mine.py", "mine.py:Net", "mine.py:net")
    }
    assert len(digests) == 1
    assert torch.equal(torch.get_rng_state(), random_state)


def test_bad_models_and_weights_are_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    monkeypatch.setitem(sys.modules, "transformers", None)
    state = build(*SHAPES).state_dict()
    state["extra"] = state.pop("0.bias")
    state["1.weight"] = torch.ones(5)
    torch.save(state, "other.pt")
    torch.save(build(*SHAPES), "whole.pt")
    torch.save({"epoch": 1}, "empty.pt")
    Path("text.pt").write_text("not weights")
    for model, weights, message in (
        (
            build,
            "other.pt",
            r"Missing: 0.bias. Unexpected: extra. Of another shape: 1.weight \(\[5\] in the file, \[6\]",
        ),
        (build, "whole.pt", r"pickled .*Sequential.*torch.save\(model.state_dict\(\)"),
        (build, "empty.pt", "holds no state dict"),
        (build, "text.pt", "neither a safetensors file"),
        (build, "absent.pt", "There is no file absent.pt"),
        (nn.Linear(5, 4), None, "cannot take pictures of 3x8x8.*--image-size"),
        (nn.Conv2d(3, 4, 1), None, r"returns the shape \[2, 4, 8, 8\]"),
        (lambda: 3, None, "must return an nn.Module"),
        ("resnet18", None, "--pretrained resnet18"),
        ("other.pt", None, "goes to --weights"),
        ("timm:convnext_tiny", None, "`timm` extra"),
        ("hf:microsoft/resnet-50", None, "`transformers` extra"),
        ("timm:resnet18", "other.pt", "do not fit timm:resnet18"),
    ):
        with pytest.raises(InputError, match=message):
            load_model(model, weights, SHAPES)
