"""What a profile measures: single blocks of many sizes, and whole networks that show how blocks add up.

They are the same on every machine, and for all data.
"""

import random
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from netcarve.limits import Limits
from netcarve.models import catalogue, elastic
from netcarve.models.elastic import scaling
from netcarve.models.space import Shapes

COUNT = 192
VERSION = 1  # of this set, so that a cached table of another one is measured again
_SIDES = (2, 3, 4, 6, 7, 8, 12, 14, 16, 24, 28, 32, 56)
_WIDTHS = [width for width in scaling.WIDTHS if width <= 256]
_MOST_MACS = 12e6  # of a single convolution
_MOST_VALUES = 150_000
_CONVOLUTIONS = {"stem": 20, "dense": 40, "pointwise": 24, "depthwise": 24, "ragged": 12}  # how many of each
_ELASTIC_SIZES = (
    ((1, 28, 28), 6e6),
    ((3, 32, 32), 20e6),
    ((3, 32, 32), 2e6),
    ((3, 64, 64), 30e6),
    ((3, 128, 128), 60e6),
)
_OTHER_SPACES = (("shufflenet", 4e6), ("darts", 2e6), ("capsnet", 4e6), ("macro", 2e7))


class Sample(NamedTuple):
    network: nn.Module
    input_shape: tuple[int, ...]
    whole: bool = False


class _Concatenate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, x], 1)


class _Transpose(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.transpose(1, 3).contiguous()


def _convolution(kind: str, rng: random.Random) -> Sample:
    """Draw convolutions of one kind until one is small enough. A ragged one has channels that fill no vector."""
    input_widths = {"stem": (1, 3), "ragged": (9, 10, 18, 22, 30)}.get(kind, _WIDTHS)
    kernels = {"pointwise": (1,), "dense": (3,), "ragged": (1, 3)}.get(kind, (3, 3, 5, 5, 7))
    sides = _SIDES[6:] if kind == "stem" else _SIDES
    while True:
        inputs = rng.choice(input_widths)
        kernel = rng.choice(kernels)
        is_depthwise = kind == "depthwise" or (kind == "ragged" and kernel == 3 and rng.random() < 0.6)
        groups = inputs if is_depthwise else 1
        outputs = inputs if is_depthwise else rng.choice(_WIDTHS)
        side = rng.choice(sides)
        stride = rng.choice((1, 1, 2)) if kernel > 1 else 1
        values = max(outputs, inputs * stride**2) * side**2
        macs = inputs // groups * outputs * kernel**2 * max(side, 8) ** 2
        if values <= _MOST_VALUES and macs <= _MOST_MACS:
            conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
            after = rng.choice(([], [nn.BatchNorm2d(outputs), nn.ReLU()], [nn.BatchNorm2d(outputs), nn.SiLU()]))
            return Sample(nn.Sequential(conv, *after), (inputs, side * stride, side * stride))


def _other_blocks(rng: random.Random) -> Iterator[Sample]:
    """Yield the other blocks, most after a light convolution, so that their input is laid out as in a network."""
    for widths, sides in (((6, 12), (14, 32)), ((24, 40), (8, 28)), ((32, 64, 128), (4, 7)), ((16, 48), (16, 32))):
        channels = rng.choice(widths)
        side = rng.choice(sides)
        pools = (nn.MaxPool2d(2), nn.MaxPool2d(3, 1, 1), nn.AdaptiveMaxPool2d(1))
        means = (nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.AdaptiveAvgPool2d(1))
        unfolded = nn.Sequential(nn.MaxPool2d(2), nn.BatchNorm2d(channels), nn.ReLU())
        others = (elastic.Residual(nn.SiLU()), _Concatenate(), _Transpose(), nn.Identity())
        for layer in (*pools, *means, unfolded, *others):
            yield Sample(nn.Sequential(nn.Conv2d(8, channels, 1), layer), (8, side, side))
        yield Sample(nn.Sequential(nn.Flatten(), nn.Linear(channels * side, 8 * side)), (channels * side, 1, 1))
        yield Sample(nn.Upsample(3 * side, mode="bicubic"), (3, side, side))


def _networks(rng: random.Random) -> Iterator[Sample]:
    for shape, macs in _ELASTIC_SIZES:
        centre = scaling.reference(Shapes(shape, 10), Limits(int(macs)))
        options = scaling.options_around(centre)
        nearby = [{label: rng.choice(values) for label, values in options.items()} for _ in range(3)]
        for path in (centre, *nearby):
            yield Sample(elastic.network(path, shape, 10), shape, True)
    for name, macs in _OTHER_SPACES:
        space = catalogue.SPACES[name](Shapes((3, 32, 32), 10), Limits(int(macs)))
        yield Sample(space.network(space.baseline()), (3, 32, 32), True)


def samples() -> Iterator[Sample]:
    """Yield the samples one at a time, to keep the process small. Their weights come from PyTorch's generator."""
    rng = random.Random(0)
    for kind, count in _CONVOLUTIONS.items():
        yield from (_convolution(kind, rng) for _ in range(count))
    yield from _other_blocks(rng)
    yield from _networks(rng)
