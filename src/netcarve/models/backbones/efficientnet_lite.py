"""EfficientNet-Lite: EfficientNet (Tan and Le, 2019, arXiv:1905.11946) with ReLU6 and without gates."""

import math

from torch import Tensor, nn

from netcarve.models.backbones.layers import InvertedResidual, SeparableBlock, conv, norm, round_channels

# The depth, kernel, stride and output channels of Lite0's stages of inverted residuals.
_STAGES = ((2, 3, 2, 24), (2, 5, 2, 40), (3, 3, 2, 80), (3, 5, 1, 112), (4, 5, 2, 192), (1, 3, 1, 320))
# The factors on width and depth of Lite0 to Lite4.
_SCALES = ((1.0, 1.0), (1.0, 1.1), (1.1, 1.2), (1.2, 1.4), (1.4, 1.8))
_EXPANSION = 6


def _blocks(number: int, tf: bool) -> nn.Sequential:
    width_factor, depth_factor = _SCALES[number]
    inputs = round_channels(16 * width_factor)
    stages = nn.Sequential(nn.Sequential(SeparableBlock(32, inputs, 1, nn.ReLU6, gated=False, tf=tf)))
    for depth, kernel, stride, width in _STAGES:
        outputs = round_channels(width * width_factor)
        if depth > 1:  # the last stage has one block at every scale
            depth = math.ceil(depth * depth_factor)
        stage = nn.Sequential()
        for _ in range(depth):
            inner = inputs * _EXPANSION
            stage.append(InvertedResidual(inputs, inner, outputs, kernel, stride, nn.ReLU6, gated=False, tf=tf))
            inputs = outputs
            stride = 1
        stages.append(stage)
    return stages


class EfficientNetLite(nn.Module):
    """EfficientNet-Lite0 to Lite4, by its `number`. `tf` is for weights that were trained in TensorFlow."""

    def __init__(self, number: int, channels: int, classes: int, tf: bool = False) -> None:
        super().__init__()
        width_factor, _ = _SCALES[number]
        self.conv_stem = conv(channels, 32, 3, stride=2, tf=tf)
        self.bn1 = norm(32, tf)
        self.blocks = _blocks(number, tf)
        self.conv_head = conv(round_channels(320 * width_factor), 1280, 1)
        self.bn2 = norm(1280, tf)
        self.act = nn.ReLU6()
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Linear(1280, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(self.act(self.bn1(self.conv_stem(x))))
        x = self.act(self.bn2(self.conv_head(x)))
        return self.classifier(self.pool(x).flatten(1))
