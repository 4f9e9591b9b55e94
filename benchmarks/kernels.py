"""Forward and backward time of each kernel, against its plain twin in the fastest way that PyTorch has.

    python benchmarks/kernels.py [--eager]

The kernels run in float32 and in bfloat16. With --eager nothing is compiled, which saves some minutes.
"""

import argparse
import copy
import statistics
import time

import numpy as np
import plain_pytorch
import torch
from measuring import print_row
from torch import nn

from netcarve import kernels
from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Split
from netcarve.engine import host
from netcarve.models.backbones import ARCHITECTURES
from netcarve.models.backbones.layers import InvertedResidual
from netcarve.training.muon import Muon

ROUNDS = 15


def conv(inputs, outputs, kernel, stride=1, dilation=1, groups=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 * dilation, dilation, groups, bias=False)


def with_norm(layer):
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.SiLU())


def bottleneck(channels, kernel):
    return InvertedResidual(channels, 6 * channels, channels, kernel, 1, nn.ReLU6, gated=False, tf=False)


# Each with its batch, its input channels and the side of its input.
LAYERS = {
    "Stem 3 to 32 with its pool": (nn.Sequential(conv(3, 32, 3), nn.MaxPool2d(2)), 256, 3, 32),
    "3x3, 32 channels": (conv(32, 32, 3), 256, 32, 16),
    "3x3, 128 channels": (conv(128, 128, 3), 256, 128, 4),
    "3x3, 512 channels": (conv(512, 512, 3), 32, 512, 3),
    "3x3 of stride 2, 64 to 128": (conv(64, 128, 3, 2), 32, 64, 24),
    "1x1, 96 to 576": (conv(96, 576, 1), 32, 96, 14),
    "1x1, with batch norm and SiLU": (with_norm(conv(96, 576, 1)), 32, 96, 14),
    "Depthwise 3x3, 96 channels": (conv(96, 96, 3, groups=96), 256, 96, 8),
    "Depthwise 3x3, with batch norm and SiLU": (with_norm(conv(96, 96, 3, groups=96)), 256, 96, 8),
    "Depthwise 5x5, 96 channels": (conv(96, 96, 5, groups=96), 256, 96, 8),
    "Max pool": (nn.MaxPool2d(2), 256, 32, 16),
    "Inverted bottleneck, 24 channels": (bottleneck(24, 3), 32, 24, 56),
    "The same, frozen batch norms": (bottleneck(24, 3).eval(), 32, 24, 56),
    "The same, all frozen": (bottleneck(24, 3).eval().requires_grad_(False), 32, 24, 56),
}


def medians(works):
    times = {name: [] for name in works}
    for _ in range(ROUNDS + 2):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[2:]) for name, each in times.items()}


def pass_of(layer, x, way, learns):
    is_picture = x.shape[1] == 3
    x = x.to(torch.bfloat16 if way.bfloat16 else torch.float32, copy=True).requires_grad_(learns and not is_picture)
    leaves = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]

    def work():
        with way.precision():
            y = layer(x)
        if leaves:
            torch.autograd.grad(y, leaves, y.detach())

    return work


def compare(name, ways, peak):
    layer, batch, channels, side = LAYERS[name]
    learns = all(parameter.requires_grad for parameter in layer.parameters())
    x = plain_pytorch.channels_last(torch.randn(batch, channels, side, side))
    flops = (3 if learns else 1) * plain_pytorch.forward_flops(lambda: layer(x))
    works = {str(way): pass_of(way.prepare(copy.deepcopy(layer)), x, way, learns) for way in ways}
    layer.to(memory_format=torch.channels_last)
    works |= {bfloat16: pass_of(layer, x, plain_pytorch.Way(bfloat16, False), learns) for bfloat16 in (False, True)}
    with kernels.accelerated(layer):
        seconds = medians(works)
    exact, reduced = seconds.pop(False), seconds.pop(True)
    best = min(seconds, key=seconds.get)
    best_exact = min(each for way, each in seconds.items() if "fp32" in way)
    speeds = f"{best_exact / exact:.1f}x", f"{seconds[best] / min(exact, reduced):.1f}x"
    share = f"{flops / min(exact, reduced) / peak:.0%}" if flops else ""
    print_row(name, f"{batch} of {side}x{side}", f"{1000 * seconds[best]:.1f} ms, {best}", *speeds, share)


def against_twin(name, work):
    def twin():
        with kernels.using("plain"):
            work()

    seconds = medians({"twin": twin, "kernel": work})
    speed = f"{seconds['twin'] / seconds['kernel']:.1f}x"
    print_row(name, "", f"{1000 * seconds['twin']:.1f} ms, eager fp32", speed, speed, "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--eager", action="store_true")
    is_eager = parser.parse_args().eager
    ways = [way for way in plain_pytorch.ways().values() if not (way.compiled and is_eager)]
    peak = plain_pytorch.peak()
    print(f"Kernels: {kernels.describe()}. The machine's peak is {peak / 1e9:.0f} GFLOP/s.")
    print_row("kernel", "pictures", "fastest PyTorch", "speed, all in float32", "speed, each at its best", "of peak")
    for name in LAYERS:
        compare(name, ways, peak)

    pixels = np.random.default_rng(0).integers(256, size=(64, 224, 224, 3), dtype="u1")
    feed = Feed(Split(pixels, np.arange(64), np.arange(64)), torch.device("cpu"), [0.5] * 3, [0.25] * 3, True)
    batches = feed.training(32, Augmentation(mirror=True, scale=0.3, rotate=15, colour=0.2), seed=0)
    against_twin("Making a batch: 32 of 224x224, cropped, rotated, recoloured", lambda: next(batches))
    network = ARCHITECTURES["mobilenetv4_conv_small"](3, 10).blocks.to(memory_format=torch.channels_last)
    for parameter in network.parameters():
        parameter.grad = torch.randn_like(parameter)
    against_twin("Muon's update of MobileNetV4's blocks", Muon(network).step)


if __name__ == "__main__":
    with host.keeping_memory(True):
        main()
