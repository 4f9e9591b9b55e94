"""Networks as .tflite files, run in the real interpreters against PyTorch."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from netcarve import InputError
from netcarve.export import Calibration
from netcarve.export.bundle import as_shipped
from netcarve.export.litert import interpreters
from netcarve.export.targets.litert import LiteRt, LiteRtInt8, Micro
from netcarve.export.targets.onnx import Onnx
from netcarve.limits import Limits
from netcarve.models.catalogue import SPACES
from netcarve.models.space import Shapes

OPTIMISED = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "AVERAGE_POOL_2D", "MAX_POOL_2D", "PAD"}


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class FloatsForMicro(LiteRt):
    for_micro = True


def pictures(count, shape):
    return torch.randint(256, (count, *shape), generator=torch.Generator().manual_seed(0)) / 255


def settled(network, shape):
    """Give the batch norms real statistics, and scales of both signs."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
            if layer.affine:
                nn.init.uniform_(layer.bias, -0.5, 0.5)
                layer.weight.data = torch.randn_like(layer.weight).sign() * (0.5 + torch.rand_like(layer.weight))
    with torch.no_grad():
        network.train()(pictures(8, shape))
    return network.eval()


def assert_same_in_floats(network, shape, target_class=LiteRt):
    x = pictures(2, shape)
    target = target_class()
    with torch.no_grad():
        torch.testing.assert_close(target.load(target.write(network, shape), 1)(x), network(x), rtol=1e-3, atol=2e-4)


def quantised(network, shape, target_class=LiteRtInt8):
    target = target_class(calibration=Calibration([pictures(4, shape)], lambda model: 1.0))
    return target, target.write(network, shape)


@given(st.integers(0, 10**6), st.sampled_from([LiteRt, FloatsForMicro]))
def test_windows_of_any_size_stride_and_padding_give_pytorchs_values(seed, target_class):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = (rng.choice([1, 3, 4]), rng.randint(14, 19), rng.randint(14, 19))
    kernel, window = rng.choice([1, 2, 3, 5, (1, 3)]), rng.choice([2, 3])
    convolution = nn.Conv2d(
        shape[0],
        2 * shape[0],
        kernel,
        stride=rng.choice([1, 2, 2, 3]),
        padding=rng.choice([0, 1, 1, 2]),
        dilation=rng.choice([1, 1, 2]),
        groups=rng.choice([1, shape[0]]),
    )
    geometry = {"stride": rng.choice([1, 2]), "padding": 1, "ceil_mode": rng.random() < 0.5}
    pool = rng.choice(
        [nn.MaxPool2d(window, **geometry), nn.AvgPool2d(window, **geometry, count_include_pad=rng.random() < 0.5)]
    )
    after = [pool, nn.BatchNorm2d(2 * shape[0]), rng.choice([nn.ReLU(), nn.ReLU6(), nn.SiLU()])]
    rng.shuffle(after)
    network = settled(nn.Sequential(convolution, *after, nn.Flatten()), shape)
    assert_same_in_floats(network, shape, target_class)
    quantised(network, shape)  # which compares its simulation with the network


FUNCTIONS = {
    "shuffle": lambda x: x.unflatten(1, (2, 3)).transpose(1, 2).flatten(1, 2),
    "halves": lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
    "shifted slice": lambda x: F.pad(x, (0, 1, 0, 1))[:, :, 1::2, 1::2],
    "gate": lambda x: x * F.hardsigmoid(x.mean((2, 3), keepdim=True)),
    "curves": lambda x: F.hardswish(x) - torch.tanh(x) + F.leaky_relu(x, 0.2),
    "constant map": lambda x: 1 - x * torch.linspace(-1, 1, 7).view(7, 1),
    "softmax": lambda x: x.softmax(1),
    "resize": lambda x: F.interpolate(x, (9, 5), mode="bilinear") + F.interpolate(x, (9, 5)),
    "bicubic": lambda x: F.interpolate(x, (9, 5), mode="bicubic"),
    "largest": lambda x: x.amax((2, 3)),
    "tokens": lambda x: F.linear(x.flatten(2).transpose(1, 2), torch.eye(6) + 0.1)[:, 1],
}
IN_FLOATS_ONLY = {
    "layer norm": lambda x: F.gelu(F.layer_norm(x.permute(0, 2, 3, 1), (6,))),
    "products": lambda x: (x.flatten(2) @ x.flatten(2).transpose(1, 2)).square().sum(1).sqrt(),
}


def through(function):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), Calling(function), nn.Flatten()).eval()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_operation_gives_pytorchs_values_in_floats_and_nearly_so_in_int8(name):
    network, shape = through(FUNCTIONS[name]), (3, 7, 6)
    assert_same_in_floats(network, shape)
    target, content = quantised(network, shape)
    about = target.describe(content)
    assert about["input"] == {
        "shape": [1, 7, 6, 3],
        "type": "int8",
        "scale": pytest.approx(1 / 255),
        "zero_point": -128,
    }
    x, step = pictures(4, shape), about["output"]["scale"]
    with torch.no_grad():
        scores = target.load(content, 1)(x)
        assert (scores - target.twin(x)).abs().max() <= 3.01 * step
        assert (scores - network(x)).abs().max() <= 8 * step


@pytest.mark.parametrize("name", IN_FLOATS_ONLY)
def test_an_operation_without_an_int8_form_is_refused_there_by_its_layer(name):
    network = through(IN_FLOATS_ONLY[name])
    assert_same_in_floats(network, (3, 7, 6))
    with pytest.raises(InputError, match=r"int8 file cannot have the operation \w+, which the layer 1 \(Calling\)"):
        quantised(network, (3, 7, 6))


def test_a_layer_that_litert_lacks_is_refused_by_its_name():
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Mish(), nn.Flatten())
    with pytest.raises(InputError, match=r"no operation for mish, which the layer 1 \(Mish\) uses"):
        LiteRt().write(network, (3, 8, 8))


@pytest.mark.parametrize("name", [name for name in SPACES if name not in ("cuts", "own")])
def test_every_built_in_space_exports(name):
    shape = (3, 32, 32)
    space = SPACES[name](Shapes(shape, 5), Limits(3_000_000) if SPACES[name].info.scales else Limits())
    architecture = space.covering_architectures()[-1]
    network = settled(as_shipped(space.network(architecture), 3), shape)
    assert_same_in_floats(network, shape)
    if name == "capsnet":
        with pytest.raises(InputError, match="int8 file cannot"):
            quantised(network, shape)
    else:
        quantised(network, shape)


def test_the_micro_style_has_only_optimised_operations_and_one_answer_in_three_runtimes():
    pytest.importorskip("tflite_micro")
    shape = (3, 16, 16)
    space = SPACES["elastic"](Shapes(shape, 5), Limits(300_000, ram=20_000))
    architecture = space.baseline() | {"stage1.block": "residual", "stage2.block": "inverted", "head": "wide"}
    target, content = quantised(settled(as_shipped(space.network(architecture), 3), shape), shape, Micro)
    about = target.describe(content)
    assert set(about["operations"]) - OPTIMISED == {"RESHAPE"}

    x = pictures(1, shape)
    interpreter = target.load(content, 1)
    _, on_micro = interpreters.run_on_micro(content, interpreter.as_inputs(x)[0])
    in_onnx = Onnx().load(Onnx().write(target.twin, shape), 1)(x)
    scale, zero_point = about["output"]["scale"], about["output"]["zero_point"]
    for scores in (interpreter(x), in_onnx):
        assert np.abs(scores.numpy() / scale + zero_point - on_micro).max() < 8
