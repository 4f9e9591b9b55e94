"""Seeded random graphs of the operations that networks are made of, for 3x32x32 pictures and 5 classes.

A function of `UNARY` or `JOINS` takes a `random.Random` and the shapes of its inputs, and returns a module.
"""

import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from network_families import (
    CLASSES,
    INPUT_SHAPE,
    HardGate,
    LayerNorm2d,
    SqueezeExcitation,
    channel_shuffle,
    randomised,
)
from torch import nn

WIDTHS = (6, 8, 10, 16, 20, 24, 32)
ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Hardswish, nn.Tanh)
MOST_CHANNELS = 96


class Shape(NamedTuple):
    channels: int
    side: int


class Formula(nn.Module):
    """Calls `function(*inputs, **parts)`. The parts are modules, parameters or constants."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.names = list(parts)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(*inputs, **{name: getattr(self, name) for name in self.names})

    def extra_repr(self):
        constants = [f"{name}={value}" for name, value in vars(self).items() if name in self.names]
        return ", ".join([self.function.__name__, *constants])


def divisors(number):
    return [divisor for divisor in (2, 3, 4, 5) if number % divisor == 0] or [1]


def conv(rng, inputs, outputs, kernel=1, stride=1, groups=1):
    """Return a convolution that may have a bias, a norm and an activation."""
    layers = [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=rng.random() < 0.5)]
    norm = rng.choice(["none", "none", "batch", "batch", "batch", "group", "layer"])
    if norm == "batch":
        layers.append(nn.BatchNorm2d(outputs))
    elif norm == "group":
        layers.append(nn.GroupNorm(rng.choice(divisors(outputs)), outputs))
    elif norm == "layer":
        layers.append(LayerNorm2d(outputs))
    if rng.random() < 0.6:
        layers.append(rng.choice(ACTIVATIONS)())
    return nn.Sequential(*layers)


def draw_stride(rng, shape):
    return rng.choice([1, 1, 2]) if shape.side > 4 else 1


def dense(rng, shape):
    return conv(rng, shape.channels, rng.choice(WIDTHS), 3, draw_stride(rng, shape))


def pointwise(rng, shape):
    return conv(rng, shape.channels, rng.choice(WIDTHS), 1, draw_stride(rng, shape))


def depthwise(rng, shape):
    outputs = shape.channels * rng.choice([1, 1, 2, 3])
    return conv(rng, shape.channels, outputs, rng.choice([3, 5]), draw_stride(rng, shape), shape.channels)


def grouped(rng, shape):
    groups = rng.choice(divisors(shape.channels))
    outputs = groups * rng.choice([4, 5, 6, 8])
    return conv(rng, shape.channels, outputs, rng.choice([1, 3]), draw_stride(rng, shape), groups)


def activation(rng, shape):
    return nn.PReLU(shape.channels) if rng.random() < 0.25 else rng.choice(ACTIVATIONS)()


def pool(rng, shape):
    return rng.choice([nn.MaxPool2d, nn.AvgPool2d])(3, draw_stride(rng, shape), 1)


def residual(rng, shape):
    def add_in_place(x, branch):
        out = branch(x)
        out += x
        return F.relu(out, inplace=True)

    hidden = rng.choice(WIDTHS)
    # The branch ends in a batch norm, whose gradient survives a write to its output.
    last = [nn.Conv2d(hidden, shape.channels, 1, bias=False), nn.BatchNorm2d(shape.channels)]
    branch = nn.Sequential(*conv(rng, shape.channels, hidden, 3), *last)
    return Formula(rng.choice([add_in_place, lambda x, branch: x + branch(x)]), branch=branch)


def chunk_and_gate(rng, shape):
    def gate_halves(x, layer):
        value, gate = layer(x).chunk(2, dim=1)
        return value * gate.sigmoid()

    layer = nn.Identity()
    if shape.channels % 2 or shape.channels < 8 or rng.random() < 0.5:
        layer = conv(rng, shape.channels, 2 * rng.choice(WIDTHS))
    return Formula(gate_halves, layer=layer)


def uneven_split(rng, shape):
    def change_first_part(x, sizes, layer):
        first, second = torch.split(x, sizes, dim=1)
        return torch.cat([second, layer(first)], dim=1)

    first = rng.randrange(1, shape.channels)
    layer = conv(rng, first, rng.choice(WIDTHS), 3)
    return Formula(change_first_part, sizes=[first, shape.channels - first], layer=layer)


def channel_slice(rng, shape):
    kept = rng.randint(max(3, shape.channels // 2), shape.channels)
    start = rng.choice([0, rng.randint(0, shape.channels - kept)])
    return Formula(lambda x, start, stop: x[:, start:stop], start=start, stop=start + kept)


def channel_gate(rng, shape):
    if shape.channels >= 8 and rng.random() < 0.5:
        return HardGate(shape.channels)
    return SqueezeExcitation(shape.channels, rng.choice([4, 6, 8]))


def spatial_gate(rng, shape):
    return Formula(lambda x, layer: x * torch.sigmoid(layer(x)), layer=nn.Conv2d(shape.channels, 1, 3, padding=1))


def channel_parameters(rng, shape):
    scale = nn.Parameter(torch.ones(shape.channels))
    shift = nn.Parameter(torch.zeros(rng.choice([(shape.channels, 1, 1), (1, shape.channels, 1, 1)])))
    return Formula(lambda x, scale, shift: x * scale.view(1, -1, 1, 1) + shift, scale=scale, shift=shift)


def shuffle(rng, shape):
    return Formula(channel_shuffle, groups=rng.choice(divisors(shape.channels)))


def called_twice_in_a_row(rng, shape):
    return Formula(lambda x, layer: layer(layer(x)), layer=conv(rng, shape.channels, shape.channels, 3))


def concatenated_with_itself(rng, shape):
    return Formula(lambda x: torch.cat([x, x], 1))


def upsample(rng, shape):
    return nn.Upsample(scale_factor=2, mode="nearest")


def roll_channels(rng, shape):
    return Formula(torch.roll, shifts=rng.choice([1, 2]), dims=1)


def flip_channels(rng, shape):
    return Formula(torch.flip, dims=[1])


def cumsum_channels(rng, shape):
    return Formula(lambda x, count: x.cumsum(1) / count, count=shape.channels // 2)


def pixel_shuffle(rng, shape):
    return nn.Sequential(conv(rng, shape.channels, 4 * rng.choice([6, 8, 10]), 3, 2), nn.PixelShuffle(2))


def matched(rng, shape, wanted):
    """Return the layers that bring a tensor to the shape `wanted`: none if it has that shape."""
    layers = []
    if shape.side > wanted.side:
        layers.append(nn.AvgPool2d(shape.side // wanted.side))
    elif shape.side < wanted.side:
        layers.append(nn.Upsample(scale_factor=wanted.side // shape.side, mode="nearest"))
    if shape.channels != wanted.channels:
        layers.extend(conv(rng, shape.channels, wanted.channels))
    return nn.Sequential(*layers)


def add(rng, first, second):
    return Formula(lambda x, y, match: x + match(y), match=matched(rng, second, first))


def multiply(rng, first, second):
    # Without a bound on one factor, a few products in a row would make huge values.
    return Formula(lambda x, y, match: x * torch.tanh(match(y)), match=matched(rng, second, first))


def concatenate(rng, first, second):
    match = matched(rng, second, Shape(second.channels, first.side))
    return Formula(lambda x, y, match: torch.cat([x, match(y)], 1), match=match)


def concatenation_plus_conv(rng, first, second):
    layer = nn.Conv2d(first.channels, first.channels + second.channels, 1)
    return Formula(lambda x, y, join, layer: join(x, y) + layer(x), join=concatenate(rng, first, second), layer=layer)


def called_on_both(rng, first, second):
    layer = conv(rng, first.channels, rng.choice(WIDTHS), 3)
    return Formula(
        lambda x, y, match, layer: layer(x) + layer(match(y)), match=matched(rng, second, first), layer=layer
    )


# The numbers are relative frequencies.
UNARY = {
    dense: 8,
    pointwise: 6,
    depthwise: 6,
    grouped: 6,
    activation: 3,
    pool: 3,
    residual: 8,
    chunk_and_gate: 2,
    uneven_split: 2,
    channel_slice: 2,
    channel_gate: 3,
    spatial_gate: 2,
    channel_parameters: 3,
    shuffle: 2,
    called_twice_in_a_row: 2,
    concatenated_with_itself: 2,
    upsample: 2,
    # A pruner cannot be expected to follow channels through the last four.
    roll_channels: 0.7,
    flip_channels: 0.7,
    cumsum_channels: 0.7,
    pixel_shuffle: 0.7,
}
JOINS = {add: 4, multiply: 2, concatenate: 4, concatenation_plus_conv: 2, called_on_both: 1}


def draw(rng, frequencies):
    return rng.choices(list(frequencies), list(frequencies.values()))[0]


def draw_head(rng, shape):
    kind = rng.choice(["mean", "average", "maximum", "flatten"])
    if kind == "flatten":
        linear = nn.Linear(shape.channels * 4 * 4, CLASSES)
        shrink = nn.AvgPool2d(shape.side // 4) if shape.side > 4 else nn.Identity()
        return nn.Sequential(shrink, Formula(lambda x: x.reshape(x.size(0), -1)), linear)
    linear = nn.Linear(shape.channels, CLASSES)
    if kind == "mean":
        return nn.Sequential(Formula(torch.mean, dim=(2, 3)), linear)
    pooling = nn.AdaptiveAvgPool2d(1) if kind == "average" else nn.AdaptiveMaxPool2d(1)
    return nn.Sequential(pooling, nn.Flatten(), linear)


class RandomNetwork(nn.Module):
    """A graph in which every step reaches the output. `description` has a line for each step; the repr adds the layers.

    Tensor 0 is the picture, and step `i` makes tensor `i + 1`.
    """

    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.steps = nn.ModuleList()
        self.sources = []
        self.description = f"seed {seed}"
        shapes = [Shape(*INPUT_SHAPE[:2])]
        stem = conv(rng, shapes[0].channels, rng.choice(WIDTHS), 3, 2)
        self.add_step("stem", stem, [0], shapes)
        for remaining in reversed(range(rng.randint(5, 13))):
            self.draw_step(rng, shapes, remaining)
        self.head = draw_head(rng, shapes[-1])

    def draw_step(self, rng, shapes, remaining):
        latest = len(shapes) - 1
        used = {source for sources in self.sources for source in sources}
        loose_ends = [index for index in range(latest) if index not in used]
        must_join = len(loose_ends) > remaining
        if must_join or rng.random() < 0.25:
            sources = [latest, rng.choice(loose_ends or range(latest))]
            operation = draw(rng, JOINS)
            if shapes[latest].channels + shapes[sources[1]].channels > MOST_CHANNELS:
                operation = add
        else:
            can_branch = len(loose_ends) < remaining
            sources = [rng.randint(1, latest) if can_branch and rng.random() < 0.2 else latest]
            operation = draw(rng, UNARY)
            shape = shapes[sources[0]]
            if shape.channels > MOST_CHANNELS // 2:
                operation = rng.choice([pointwise, grouped, residual])
            elif operation is upsample and shape.side > 16:
                operation = pool
        step = operation(rng, *[shapes[source] for source in sources])
        self.add_step(operation.__name__, step, sources, shapes)

    @torch.no_grad()
    def add_step(self, name, step, sources, shapes):
        inputs = [torch.zeros(1, shapes[index].channels, shapes[index].side, shapes[index].side) for index in sources]
        _, channels, side, _ = step.eval()(*inputs).shape
        arguments = ", ".join(f"t{source}" for source in sources)
        self.description += f"\nsteps.{len(self.steps)}: t{len(shapes)} = {name}({arguments}), {channels}x{side}x{side}"
        self.steps.append(step)
        self.sources.append(sources)
        shapes.append(Shape(channels, side))

    def forward(self, x):
        tensors = [x]
        for step, sources in zip(self.steps, self.sources):
            tensors.append(step(*[tensors[source] for source in sources]))
        return self.head(tensors[-1])

    def extra_repr(self):
        return self.description


def random_network(seed):
    """Return a network of 6 to 14 operations and a head, in eval mode. The seed decides its graph and its weights."""
    return randomised(RandomNetwork(seed), seed)
