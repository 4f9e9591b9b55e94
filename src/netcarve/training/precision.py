"""Chooses what a network computes in on a CPU, by timing each way once on this machine.

A processor's flags do not tell. bfloat16 halves the memory traffic on any of them, and whether its instructions are
quicker than float32's differs from model to model.
"""

import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from netcarve import kernels
from netcarve.data import cache
from netcarve.engine import devices, host
from netcarve.engine.runtime import Runtime
from netcarve.engine.snapshots import scratch_random
from netcarve.errors import InputError
from netcarve.models.backbones.layers import InvertedResidual
from netcarve.models.backbones.resnet import BasicBlock
from netcarve.version import VERSION

_FORMAT = 1  # part of the name of a measurement in the cache
_LEAST_GAIN = 1.1  # less is not worth the rounding, and may be noise
_ROUNDS = 5
_HOPELESS = 2  # a way that takes so many times as long as the best is not timed again
_WIDE_CHANNELS = 192
_LARGEST_KERNEL = 7  # a larger one's work is PyTorch's own matrix products, like a linear layer's


class Arithmetic(NamedTuple):
    """The fields of a `Runtime` that say how a network computes."""

    precision: str
    pytorch_products: bool = False

    def applied_to(self, runtime: Runtime) -> Runtime:
        return replace(runtime, **self._asdict())


def _separable() -> nn.Module:
    sizes = [(24, 144, 24, 3, 1), (24, 144, 96, 5, 2), (96, 576, 96, 3, 1), (96, 576, 160, 5, 2)]
    return nn.Sequential(*(InvertedResidual(*size, nn.ReLU6, gated=False, tf=False) for size in sizes))


def _narrow() -> nn.Module:
    network = nn.Sequential()
    for inputs, outputs in ((32, 32), (32, 64), (64, 128)):
        network += nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs))
        network += nn.Sequential(nn.SiLU(), nn.MaxPool2d(2))
    return network


def _wide() -> nn.Module:
    return nn.Sequential(BasicBlock(64, 64, 64, 1), BasicBlock(64, 128, 128, 2), BasicBlock(128, 256, 256, 2))


def _linear() -> nn.Module:
    return nn.Sequential(nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384))


# For each family of networks, a few typical layers and the shape of a batch for them.
FAMILIES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "separable": (_separable, (16, 24, 28, 28)),
    "narrow": (_narrow, (128, 32, 16, 16)),
    "wide": (_wide, (16, 64, 24, 24)),
    "linear": (_linear, (600, 384)),
}


def _weights(layers: list[Any]) -> int:
    return sum(layer.weight.numel() for layer in layers)


def family_of(network: nn.Module) -> str:
    """Return the family whose speed says most about a network's."""
    convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    linears = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    # The last linear layer is the head, which runs once for each picture.
    by_pytorch = linears[:-1] + [layer for layer in convolutions if min(layer.kernel_size) > _LARGEST_KERNEL]
    if 2 * _weights(by_pytorch) >= _weights(linears[:-1] + convolutions):
        return "linear"
    if any(layer.groups == layer.in_channels > 1 for layer in convolutions):
        return "separable"
    return "wide" if any(layer.in_channels >= _WIDE_CHANNELS for layer in convolutions) else "narrow"


def fastest_arithmetic(runtime: Runtime, family: str) -> Arithmetic:
    """Return how a family of networks should compute. On a card, that is as the runtime has it."""
    if runtime.device != "cpu":
        return Arithmetic(runtime.precision)
    if asked := os.environ.get("NETCARVE_PRECISION"):
        if asked not in ("fp32", "bf16"):
            raise InputError(f"NETCARVE_PRECISION is {asked!r}. Set it to fp32 or bf16, or leave it out.")
        return Arithmetic(asked)
    machine = (devices.processor(), VERSION, str(torch.__version__))

    def fastest() -> Arithmetic:
        seconds = time_each_way(runtime, family)
        return min(seconds, key=lambda way: seconds[way] * (1 if way.precision == "fp32" else _LEAST_GAIN))

    return cache.remembered("precisions", (_FORMAT, machine, runtime.kernels, family), Arithmetic, fastest)


def time_each_way(runtime: Runtime, family: str) -> dict[Arithmetic, float]:
    """Return the least seconds of a forward and backward pass in each way that this machine has. They take turns."""
    build, shape = FAMILIES[family]
    has_kernels = runtime.kernels != "plain" and family != "linear"
    ways = [Arithmetic("fp32")]
    if has_kernels:
        ways.append(Arithmetic("bf16"))
    if devices.pytorch_runs_bfloat16():
        ways.append(Arithmetic("bf16", pytorch_products=has_kernels))
    seconds = dict.fromkeys(ways, math.inf)
    with scratch_random(torch.device("cpu")), kernels.using(runtime.kernels), host.keeping_memory(True):
        network = build().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        x = torch.randn(shape)
        x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
        with kernels.accelerated(network):
            for number in range(_ROUNDS):
                for way in ways:
                    if number < 2 or seconds[way] < _HOPELESS * min(seconds.values()):  # the first pass also sets up
                        seconds[way] = min(seconds[way], _time_pass(network, x, way.applied_to(runtime)))
    return seconds


def _time_pass(network: nn.Module, x: torch.Tensor, runtime: Runtime) -> float:
    x = x.to(torch.bfloat16 if runtime.precision == "bf16" else torch.float32)
    start = time.perf_counter()
    with runtime.computing():
        y = network(x)
    y.backward(y.detach())
    return time.perf_counter() - start
