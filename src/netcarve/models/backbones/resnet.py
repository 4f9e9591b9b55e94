"""ResNets (He et al., 2015, arXiv:1512.03385). A bottleneck block takes its stride in the 3x3 convolution."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn


class Stage(NamedTuple):
    """The number of a stage's blocks, the channels inside them, and the channels between them."""

    depth: int
    inner: int
    outputs: int


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    if inputs == outputs and stride == 1:
        return nn.Identity()
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, inner: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, inner, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(inner)
        self.conv2 = nn.Conv2d(inner, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)
        self.act = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        y = self.act(self.bn1(self.conv1(x)))
        y = self.bn2(self.conv2(y))
        return self.act(y + self.downsample(x))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, inner: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, inner, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(inner)
        self.conv2 = nn.Conv2d(inner, inner, 3, stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(inner)
        self.conv3 = nn.Conv2d(inner, outputs, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)
        self.act = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        y = self.act(self.bn1(self.conv1(x)))
        y = self.act(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        return self.act(y + self.downsample(x))


Block = type[BasicBlock] | type[Bottleneck]


def _stage(block: Block, inputs: int, stage: Stage, stride: int) -> nn.Sequential:
    first = block(inputs, stage.inner, stage.outputs, stride)
    others = [block(stage.outputs, stage.inner, stage.outputs, 1) for _ in range(stage.depth - 1)]
    return nn.Sequential(first, *others)


class ResNet(nn.Module):
    """A ResNet of four stages, after a stem of `stem` channels."""

    def __init__(self, block: Block, stem: int, stages: Sequence[Stage], channels: int, classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, stem, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(stem)
        self.act = nn.ReLU()
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = _stage(block, stem, stages[0], stride=1)
        self.layer2 = _stage(block, stages[0].outputs, stages[1], stride=2)
        self.layer3 = _stage(block, stages[1].outputs, stages[2], stride=2)
        self.layer4 = _stage(block, stages[2].outputs, stages[3], stride=2)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(stages[3].outputs, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.act(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.pool(x).flatten(1))


def resnet(block: Block, depths: Sequence[int], channels: int, classes: int) -> ResNet:
    """Build a ResNet with the paper's widths."""
    expansion = 4 if block is Bottleneck else 1
    stages = [Stage(depth, width, width * expansion) for depth, width in zip(depths, (64, 128, 256, 512))]
    return ResNet(block, 64, stages, channels, classes)


def resnet_like(tensors: Mapping[str, Tensor], channels: int, classes: int) -> ResNet:
    """Build a ResNet with the depths and widths of a state dict. Whether all of it fits is left to the caller."""
    block: Block = BasicBlock
    last_conv = "conv2"
    if "layer1.0.conv3.weight" in tensors:
        block = Bottleneck
        last_conv = "conv3"
    stages = []
    for layer in ("layer1", "layer2", "layer3", "layer4"):
        depth = len([key for key in tensors if re.fullmatch(rf"{layer}\.\d+\.conv1\.weight", key)])
        stages.append(Stage(depth, _width(tensors, f"{layer}.0.conv1"), _width(tensors, f"{layer}.0.{last_conv}")))
    return ResNet(block, _width(tensors, "conv1"), stages, channels, classes)


def _width(tensors: Mapping[str, Tensor], conv: str) -> int:
    """Return a convolution's output channels, or 1 if it is missing."""
    weight = tensors.get(f"{conv}.weight")
    return 1 if weight is None or weight.ndim != 4 else len(weight)
