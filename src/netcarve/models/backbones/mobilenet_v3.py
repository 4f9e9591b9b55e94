"""MobileNetV3 (Howard et al., 2019, arXiv:1905.02244, tables 1 and 2)."""

from typing import NamedTuple

from torch import Tensor, nn

from netcarve.models.backbones.layers import ConvBlock, InvertedResidual, SeparableBlock, conv, norm


class Stage(NamedTuple):
    """A stage of inverted residuals. `inner` lists the expanded channels of each block."""

    kernel: int
    stride: int
    inner: tuple[int, ...]
    outputs: int
    act: type[nn.Module]
    gated: bool


class Layout(NamedTuple):
    """The stride and the gate of the first block, the stages after it, and the head's hidden channels."""

    first_stride: int
    first_gated: bool
    stages: tuple[Stage, ...]
    hidden: int


LARGE = Layout(
    first_stride=1,
    first_gated=False,
    stages=(
        Stage(3, 2, (64, 72), 24, nn.ReLU, gated=False),
        Stage(5, 2, (72, 120, 120), 40, nn.ReLU, gated=True),
        Stage(3, 2, (240, 200, 184, 184), 80, nn.Hardswish, gated=False),
        Stage(3, 1, (480, 672), 112, nn.Hardswish, gated=True),
        Stage(5, 2, (672, 960, 960), 160, nn.Hardswish, gated=True),
    ),
    hidden=1280,
)
SMALL = Layout(
    first_stride=2,
    first_gated=True,
    stages=(
        Stage(3, 2, (72, 88), 24, nn.ReLU, gated=False),
        Stage(5, 2, (96, 240, 240), 40, nn.Hardswish, gated=True),
        Stage(5, 1, (120, 144), 48, nn.Hardswish, gated=True),
        Stage(5, 2, (288, 576, 576), 96, nn.Hardswish, gated=True),
    ),
    hidden=1024,
)
_STEM = 16


def _stage(inputs: int, stage: Stage, tf: bool) -> nn.Sequential:
    blocks = nn.Sequential()
    stride = stage.stride
    for inner in stage.inner:
        blocks.append(InvertedResidual(inputs, inner, stage.outputs, stage.kernel, stride, stage.act, stage.gated, tf))
        inputs = stage.outputs
        stride = 1
    return blocks


class MobileNetV3(nn.Module):
    """MobileNetV3 of the layout `LARGE` or `SMALL`. `tf` is for weights that were trained in TensorFlow."""

    def __init__(self, layout: Layout, channels: int, classes: int, tf: bool = False) -> None:
        super().__init__()
        self.conv_stem = conv(channels, _STEM, 3, stride=2, tf=tf)
        self.bn1 = norm(_STEM, tf)
        first = SeparableBlock(_STEM, _STEM, layout.first_stride, nn.ReLU, layout.first_gated, tf)
        self.blocks = nn.Sequential(nn.Sequential(first))
        inputs = _STEM
        for stage in layout.stages:
            self.blocks.append(_stage(inputs, stage, tf))
            inputs = stage.outputs
        features = 6 * inputs
        self.blocks.append(nn.Sequential(ConvBlock(inputs, features, 1, 1, nn.Hardswish, tf)))
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.conv_head = nn.Conv2d(features, layout.hidden, 1)
        self.act = nn.Hardswish()
        self.classifier = nn.Linear(layout.hidden, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(self.act(self.bn1(self.conv_stem(x))))
        x = self.act(self.conv_head(self.pool(x)))
        return self.classifier(x.flatten(1))
