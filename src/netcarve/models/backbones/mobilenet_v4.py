"""The convolutional MobileNetV4s (Qin et al., 2024, arXiv:2404.10518)."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from netcarve.models.backbones.layers import ConvBlock, conv, norm

# A universal block's kernel before the expansion, its kernel after it, and the expansion. A kernel of 0 is left out.
Row = tuple[int, int, int]


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    return nn.Sequential(OrderedDict(conv=conv(inputs, outputs, kernel, stride, groups), bn=norm(outputs)))


class FusedBlock(nn.Module):
    """A 3x3 convolution that halves the picture and expands the channels, then a linear projection."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        inner = 4 * inputs
        self.conv_exp = conv(inputs, inner, 3, stride=2)
        self.bn1 = norm(inner)
        self.act = nn.ReLU()
        self.conv_pwl = conv(inner, outputs, 1)
        self.bn2 = norm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv_pwl(self.act(self.bn1(self.conv_exp(x)))))


class UniversalBlock(nn.Module):
    """An inverted residual with an optional depthwise convolution on each side of its expansion."""

    def __init__(self, inputs: int, outputs: int, stride: int, row: Row) -> None:
        super().__init__()
        start_kernel, middle_kernel, expansion = row
        inner = inputs * expansion
        self.dw_start = _conv_norm(inputs, inputs, start_kernel, groups=inputs) if start_kernel else None
        self.pw_exp = _conv_norm(inputs, inner, 1)
        self.dw_mid = _conv_norm(inner, inner, middle_kernel, stride, groups=inner) if middle_kernel else None
        self.pw_proj = _conv_norm(inner, outputs, 1)
        self.act = nn.ReLU()
        self.has_shortcut = inputs == outputs and stride == 1

    def forward(self, x: Tensor) -> Tensor:
        y = x if self.dw_start is None else self.dw_start(x)
        y = self.act(self.pw_exp(y))
        if self.dw_mid is not None:
            y = self.act(self.dw_mid(y))
        y = self.pw_proj(y)
        return y + x if self.has_shortcut else y


def _stage(inputs: int, outputs: int, rows: Sequence[Row]) -> nn.Sequential:
    first = UniversalBlock(inputs, outputs, 2, rows[0])
    return nn.Sequential(first, *(UniversalBlock(outputs, outputs, 1, row) for row in rows[1:]))


class MobileNetV4(nn.Module):
    """A stem of `stem` channels, four stages that end in `features` channels, and the head."""

    def __init__(self, stem: int, stages: Sequence[nn.Module], features: int, channels: int, classes: int) -> None:
        super().__init__()
        self.conv_stem = conv(channels, stem, 3, stride=2)
        self.bn1 = norm(stem)
        self.blocks = nn.Sequential(*stages, nn.Sequential(ConvBlock(features, 960, 1, 1, nn.ReLU)))
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.conv_head = conv(960, 1280, 1)
        self.norm_head = norm(1280)
        self.act = nn.ReLU()
        self.classifier = nn.Linear(1280, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(self.act(self.bn1(self.conv_stem(x))))
        x = self.act(self.norm_head(self.conv_head(self.pool(x))))
        return self.classifier(x.flatten(1))


def small(channels: int, classes: int) -> MobileNetV4:
    stages = [
        nn.Sequential(ConvBlock(32, 32, 3, 2, nn.ReLU), ConvBlock(32, 32, 1, 1, nn.ReLU)),
        nn.Sequential(ConvBlock(32, 96, 3, 2, nn.ReLU), ConvBlock(96, 64, 1, 1, nn.ReLU)),
        _stage(64, 96, [(5, 5, 3), (0, 3, 2), (0, 3, 2), (0, 3, 2), (0, 3, 2), (3, 0, 4)]),
        _stage(96, 128, [(3, 3, 6), (5, 5, 4), (0, 5, 4), (0, 5, 3), (0, 3, 4), (0, 3, 4)]),
    ]
    return MobileNetV4(32, stages, 128, channels, classes)


def medium(channels: int, classes: int) -> MobileNetV4:
    third = [(3, 5, 6), (3, 3, 4), (3, 3, 4), (3, 5, 4), (3, 3, 4), (3, 0, 4), (0, 0, 2), (3, 0, 4)]
    fourth = [(5, 5, 6), (5, 5, 4), (3, 5, 4), (3, 5, 4), (0, 0, 4), (3, 0, 4), (3, 5, 2), (5, 5, 4)]
    fourth += [(0, 0, 4), (0, 0, 4), (5, 0, 2)]
    stages = [
        nn.Sequential(FusedBlock(32, 48)),
        _stage(48, 80, [(3, 5, 4), (3, 3, 2)]),
        _stage(80, 160, third),
        _stage(160, 256, fourth),
    ]
    return MobileNetV4(32, stages, 256, channels, classes)


def large(channels: int, classes: int) -> MobileNetV4:
    third = [(3, 5, 4)] + [(3, 3, 4)] * 3 + [(3, 5, 4)] + [(5, 3, 4)] * 5 + [(3, 0, 4)]
    fourth = [(5, 5, 4)] * 4 + [(5, 0, 4), (5, 3, 4), (5, 0, 4), (5, 0, 4), (5, 3, 4), (5, 5, 4)] + [(5, 0, 4)] * 3
    stages = [
        nn.Sequential(FusedBlock(24, 48)),
        _stage(48, 96, [(3, 5, 4), (3, 3, 4)]),
        _stage(96, 192, third),
        _stage(192, 512, fourth),
    ]
    return MobileNetV4(24, stages, 512, channels, classes)
