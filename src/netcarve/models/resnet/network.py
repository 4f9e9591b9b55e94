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


def stage_channels(block: str, stage: int) -> int:
    """Return the channels after a stage, counted from 1. Stage 0 is the stem."""
    return STEM * 2 ** (stage - 1) * EXPANSION[block] if stage else STEM


def resized(input_shape: Sequence[int], resolution: int) -> tuple[int, int]:
    """Return the height and width at a resolution. A picture that is nearly of that size is left as it is."""
    _, height, width = input_shape
    factor = resolution / math.sqrt(height * width)
    if abs(factor - 1) < 0.03:
        return height, width
    return max(1, round(height * factor)), max(1, round(width * factor))


def _convolutions(block: str, inputs: Any, inner: Any, outputs: int, stride: int) -> list[tuple[Any, Any, int, int]]:
    """Return the inputs, outputs, kernel and stride of each convolution in a block's body."""
    if block == "basic":
        return [(inputs, inner, 3, stride), (inner, outputs, 3, 1)]
    return [(inputs, inner, 1, 1), (inner, inner, 3, stride), (inner, outputs, 1, 1)]


class Block(nn.Module):
    """A residual block, whose layers have timm's names."""

    def __init__(self, block: str, inputs: int, inner: Size, outputs: int, stride: int) -> None:
        super().__init__()
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for number, sizes in enumerate(_convolutions(block, inputs, inner, outputs, stride), 1):
            if number > 1:
                layers[f"act{number - 1}"] = nn.ReLU()
            layers[f"conv{number}"] = Conv2d(*sizes, bias=False)
            layers[f"bn{number}"] = BatchNorm2d(sizes[1])
        self.body = nn.Sequential(layers)
        self.downsample = nn.Sequential()
        if (inputs, stride) != (outputs, 1):
            self.downsample.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.downsample(x)).relu()


def _resize(input_shape: Sequence[int], resolution: int) -> nn.Module:
    size = resized(input_shape, resolution)
    return nn.Identity() if size == tuple(input_shape[1:]) else nn.Upsample(size, mode="bicubic")


def _stage(options: Options, block: str, number: int) -> nn.Module:
    inner = ValueChoice(options[f"stage{number}.width"], f"stage{number}.width")
    depth = ValueChoice(options[f"stage{number}.depth"], f"stage{number}.depth")
    outputs = stage_channels(block, number)
    first = Block(block, stage_channels(block, number - 1), inner, outputs, 2 if number > 1 else 1)
    return Repeat(lambda index: Block(block, outputs, inner, outputs, 1) if index else first, depth)


def build(input_shape: Sequence[int], classes: int, options: Options) -> nn.Sequential:
    """Build the supernet that holds every architecture of `options`, which lists the values of each label."""
    (block,) = options["block"]
    counts = options["stages"]
    conv = nn.Conv2d(input_shape[0], STEM, 7, 2, 3, bias=False)
    for label in ("block", *size_labels(STAGES[max(counts) :])):  # every label is a choice, though no layer reads these
        conv.add_module(label.replace(".", "_"), ValueChoice(options[label], label))
    stem = OrderedDict[str, nn.Module](conv1=conv, bn1=nn.BatchNorm2d(STEM), act=nn.ReLU(), pool=nn.MaxPool2d(3, 2, 1))
    resize = LayerChoice({side: _resize(input_shape, side) for side in options["resolution"]}, "resolution")
    parts = OrderedDict[str, nn.Module](resize=resize, stem=nn.Sequential(stem))
    for number, name in enumerate(STAGES, 1):
        stage = _stage(options, block, number)
        parts[name] = LayerChoice({count: stage if count >= number else nn.Identity() for count in counts}, "stages")
    parts |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}
    parts["head"] = LayerChoice({count: nn.Linear(stage_channels(block, count), classes) for count in counts}, "stages")
    return nn.Sequential(parts)


def _unit(inputs: int, outputs: int, kernel: int, stride: int, size: tuple[int, int]) -> list[Operation]:
    return [convolution(inputs, outputs, kernel, size, stride), Operation("norm", outputs, *size)]


def blocks(architecture: Mapping[str, Any], input_shape: Sequence[int], classes: int) -> list[Operation]:
    """Return, by arithmetic alone, the operations that tracing the network would find."""
    block = architecture["block"]
    size = resized(input_shape, architecture["resolution"])
    operations = [Operation("input", *input_shape)]
    if size != tuple(input_shape[1:]):
        operations.append(Operation("resize", input_shape[0], *size))
    size = shrunk(size, 2)
    operations += [*_unit(input_shape[0], STEM, 7, 2, size), Operation("relu", STEM, *size)]
    size = shrunk(size, 2)
    operations.append(Operation("max_pool", STEM, *size, 9))
    inputs = STEM
    for number, name in enumerate(STAGES[: architecture["stages"]], 1):
        outputs = stage_channels(block, number)
        stride = 2 if number > 1 else 1
        for _ in range(architecture[f"{name}.depth"]):
            body = _convolutions(block, inputs, architecture[f"{name}.width"], outputs, stride)
            for channels, width, kernel, step in body:
                size = shrunk(size, step)
                operations += [*_unit(channels, width, kernel, step, size), Operation("relu", width, *size)]
            last_relu = operations.pop()  # it follows the sum
            if (inputs, stride) != (outputs, 1):
                operations += _unit(inputs, outputs, 1, stride, size)
            operations += [Operation("sum", outputs, *size), last_relu]
            inputs, stride = outputs, 1
    head = [Operation("average_pool", outputs, 1, 1, math.prod(size)), Operation("product", classes, 1, 1, outputs)]
    return with_folding([*operations, *head, Operation("output", classes, 1, 1)])


def cost(architecture: Mapping[str, Any], input_shape: Sequence[int], classes: int) -> Cost:
    layers = [b for b in blocks(architecture, input_shape, classes) if b.inputs or b.kind == "product"]
    # Each channel has a batch norm's two parameters, and each class one bias.
    params = sum((layer.reads + 2) * layer.channels for layer in layers) - classes
    return Cost(params, sum(layer.reads * layer.channels * layer.height * layer.width for layer in layers))
