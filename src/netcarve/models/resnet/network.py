"""An elastic ResNet.

block          "basic" or "bottleneck" (fixed within one space)
resolution     the side to which a first layer resizes the picture, which keeps its proportions
stages         how many of the four stages there are
stageN.depth   its blocks
stageN.width   the channels inside its blocks. Those between blocks stay whole, since shortcuts join them.
"""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from netcarve.models.elastic import shrunk
from netcarve.space import BatchNorm2d, Conv2d, Cost, LayerChoice, Repeat, ValueChoice
from netcarve.space.blocks import Block as Operation
from netcarve.space.blocks import convolution, with_folding
from netcarve.space.layers import Size
from netcarve.space.paths import Options

STEM = 64
STAGES = ("stage1", "stage2", "stage3", "stage4")
EXPANSION = {"basic": 1, "bottleneck": 4}


def size_labels(stages: Sequence[str]) -> list[str]:
    return [f"{name}.{key}" for name in stages for key in ("depth", "width")]


def outputs(block: str, stage: int) -> int:
    """The channels after a stage, counted from 1. Stage 0 is the stem."""
    return STEM * 2 ** (stage - 1) * EXPANSION[block] if stage else STEM


def resized(input_shape: Sequence[int], resolution: int) -> tuple[int, int]:
    _, height, width = input_shape
    factor = resolution / math.sqrt(height * width)
    if abs(factor - 1) < 0.03:
        return height, width
    return max(1, round(height * factor)), max(1, round(width * factor))


def _convolutions(block: str, inputs: Any, inner: Any, made: int, stride: int) -> list[tuple[Any, Any, int, int]]:
    """Of a block's body: inputs, outputs, kernel and stride."""
    if block == "basic":
        return [(inputs, inner, 3, stride), (inner, made, 3, 1)]
    return [(inputs, inner, 1, 1), (inner, inner, 3, stride), (inner, made, 1, 1)]


class Block(nn.Module):
    """Its layers have timm's names."""

    def __init__(self, block: str, inputs: int, inner: Size, made: int, stride: int) -> None:
        super().__init__()
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for number, sizes in enumerate(_convolutions(block, inputs, inner, made, stride), 1):
            if number > 1:
                layers[f"act{number - 1}"] = nn.ReLU()
            layers[f"conv{number}"], layers[f"bn{number}"] = Conv2d(*sizes, bias=False), BatchNorm2d(sizes[1])
        self.body, self.downsample = nn.Sequential(layers), nn.Sequential()
        if (inputs, stride) != (made, 1):
            self.downsample.extend([nn.Conv2d(inputs, made, 1, stride, bias=False), nn.BatchNorm2d(made)])

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.downsample(x)).relu()


def build(input_shape: Sequence[int], classes: int, options: Options) -> nn.Sequential:
    (block,) = options["block"]

    def resize(resolution: int) -> nn.Module:
        size = resized(input_shape, resolution)
        return nn.Identity() if size == tuple(input_shape[1:]) else nn.Upsample(size, mode="bicubic")

    def stage(number: int) -> nn.Module:
        inner, depth = (
            ValueChoice(options[f"stage{number}.{key}"], f"stage{number}.{key}") for key in ("width", "depth")
        )
        before, made = outputs(block, number - 1), outputs(block, number)
        first = Block(block, before, inner, made, 1 + (number > 1))
        return Repeat(lambda index: Block(block, made, inner, made, 1) if index else first, depth)

    def by_count(modules: Mapping[int, nn.Module]) -> LayerChoice:
        return LayerChoice({count: modules.get(count, nn.Identity()) for count in options["stages"]}, "stages")

    stem = OrderedDict[str, nn.Module](
        conv1=nn.Conv2d(input_shape[0], STEM, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(STEM),
        act=nn.ReLU(),
        pool=nn.MaxPool2d(3, 2, 1),
    )
    for label in (
        "block",
        *(f"{name}.{key}" for name in STAGES[max(options["stages"]) :] for key in ("depth", "width")),
    ):
        stem["conv1"].add_module(label.replace(".", "_"), ValueChoice(options[label], label))  # no layer reads these
    parts = OrderedDict[str, nn.Module](
        resize=LayerChoice({side: resize(side) for side in options["resolution"]}, "resolution"),
        stem=nn.Sequential(stem),
    )
    for number, name in enumerate(STAGES, 1):
        parts[name] = by_count(dict.fromkeys(range(number, 5), stage(number)))
    parts |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}
    parts["head"] = by_count({count: nn.Linear(outputs(block, count), classes) for count in options["stages"]})
    return nn.Sequential(parts)


def blocks(architecture: Mapping[str, Any], input_shape: Sequence[int], classes: int) -> list[Operation]:
    """By arithmetic alone."""
    block, size = architecture["block"], resized(input_shape, architecture["resolution"])
    found = [
        Operation("input", *input_shape),
        *[Operation("resize", input_shape[0], *size)] * (size != tuple(input_shape[1:])),
    ]

    def unit(inputs: int, made: int, kernel: int, stride: int, *after: str) -> None:
        found.append(convolution(inputs, made, kernel, size, stride))
        found.extend(Operation(kind, made, *size) for kind in ("norm", *after))

    size = shrunk(size, 2)
    unit(input_shape[0], STEM, 7, 2, "relu")
    found.append(Operation("max_pool", STEM, *(size := shrunk(size, 2)), 9))
    for number, name in enumerate(STAGES[: architecture["stages"]], 1):
        inputs, made, stride = outputs(block, number - 1), outputs(block, number), 1 + (number > 1)
        for _ in range(architecture[f"{name}.depth"]):
            body = _convolutions(block, inputs, architecture[f"{name}.width"], made, stride)
            for place, sizes in enumerate(body, 1):
                size = shrunk(size, sizes[3])
                unit(*sizes, *["relu"] * (place < len(body)))
            if (inputs, stride) != (made, 1):
                unit(inputs, made, 1, stride)
            found += [Operation("sum", made, *size), Operation("relu", made, *size)]
            inputs, stride = made, 1
    head = [Operation("average_pool", made, 1, 1, math.prod(size)), Operation("product", classes, 1, 1, made)]
    return with_folding([*found, *head, Operation("output", classes, 1, 1)])


def cost(architecture: Mapping[str, Any], input_shape: Sequence[int], classes: int) -> Cost:
    """Each channel has a batch norm's two parameters, and each class a bias."""
    layers = [b for b in blocks(architecture, input_shape, classes) if b.inputs or b.kind == "product"]
    return Cost(
        sum((layer.reads + 2) * layer.channels for layer in layers) - classes,
        sum(layer.reads * layer.channels * layer.height * layer.width for layer in layers),
    )
