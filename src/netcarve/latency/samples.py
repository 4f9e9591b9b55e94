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
_MOST_MACS, _MOST_VALUES = 12e6, 150_000
_TASKS = (((1, 28, 28), 6e6), ((3, 32, 32), 20e6), ((3, 32, 32), 2e6), ((3, 64, 64), 30e6), ((3, 128, 128), 60e6))
_OTHERS = (("shufflenet", 4e6), ("darts", 2e6), ("capsnet", 4e6), ("macro", 2e7))


class Sample(NamedTuple):
    network: nn.Module
    input_shape: tuple[int, ...]
    whole: bool = False


class _Joined(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, x], 1)


class _Shuffled(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.transpose(1, 3).contiguous()


def _convolution(kind: str, dice: random.Random) -> Sample:
    while True:
        inputs = dice.choice({"stem": (1, 3), "ragged": (9, 10, 18, 22, 30)}.get(kind, _WIDTHS))
        kernel = dice.choice({"pointwise": (1,), "dense": (3,), "ragged": (1, 3)}.get(kind, (3, 3, 5, 5, 7)))
        groups = inputs if kind == "depthwise" or (kind == "ragged" and kernel == 3 and dice.random() < 0.6) else 1
        outputs, side = inputs if groups > 1 else dice.choice(_WIDTHS), dice.choice(_SIDES[6 * (kind == "stem") :])
        stride = dice.choice((1, 1, 2)) if kernel > 1 else 1
        small = max(outputs, inputs * stride**2) * side**2 <= _MOST_VALUES
        if small and inputs // groups * outputs * kernel**2 * max(side, 8) ** 2 <= _MOST_MACS:
            conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
            after = dice.choice(([], [nn.BatchNorm2d(outputs), nn.ReLU()], [nn.BatchNorm2d(outputs), nn.SiLU()]))
            return Sample(nn.Sequential(conv, *after), (inputs, side * stride, side * stride))


def _others(dice: random.Random) -> Iterator[Sample]:
    """Each follows a light convolution, so that it gets its input in the layout that it would in a network."""
    for widths, sides in (((6, 12), (14, 32)), ((24, 40), (8, 28)), ((32, 64, 128), (4, 7)), ((16, 48), (16, 32))):
        channels, side = dice.choice(widths), dice.choice(sides)
        pools = (nn.MaxPool2d(2), nn.MaxPool2d(3, 1, 1), nn.AdaptiveMaxPool2d(1))
        means = (nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.AdaptiveAvgPool2d(1))
        unfolded = nn.Sequential(nn.MaxPool2d(2), nn.BatchNorm2d(channels), nn.ReLU())
        for layer in (*pools, *means, unfolded, elastic.Residual(nn.SiLU()), _Joined(), _Shuffled(), nn.Identity()):
            yield Sample(nn.Sequential(nn.Conv2d(8, channels, 1), layer), (8, side, side))
        yield Sample(nn.Sequential(nn.Flatten(), nn.Linear(channels * side, 8 * side)), (channels * side, 1, 1))
        yield Sample(nn.Upsample(3 * side, mode="bicubic"), (3, side, side))


def _networks(dice: random.Random) -> Iterator[Sample]:
    for shape, macs in _TASKS:
        task = Shapes(shape, 10)
        options = scaling.options_around(centre := scaling.reference(task, Limits(int(macs))))
        for path in (centre, *({label: dice.choice(values) for label, values in options.items()} for _ in range(3))):
            yield Sample(elastic.network(path, shape, 10), shape, True)
    for name, macs in _OTHERS:
        space = catalogue.SPACES[name](Shapes((3, 32, 32), 10), Limits(int(macs)))
        yield Sample(space.network(space.baseline()), (3, 32, 32), True)


def samples() -> Iterator[Sample]:
    """One at a time, to keep the process small. Their weights come from PyTorch's own generator."""
    dice = random.Random(0)
    for kind, count in {"stem": 20, "dense": 40, "pointwise": 24, "depthwise": 24, "ragged": 12}.items():
        yield from (_convolution(kind, dice) for _ in range(count))
    yield from _others(dice)
    yield from _networks(dice)
