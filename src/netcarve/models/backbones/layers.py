"""The layers and blocks that the mobile networks share."""

import torch.nn.functional as F
from torch import Tensor, nn


def round_channels(channels: float) -> int:
    """Round to a multiple of 8, but never down by more than a tenth."""
    rounded = max(8, int(channels + 4) // 8 * 8)
    return rounded + 8 if rounded < 0.9 * channels else rounded


class SamePaddingConv2d(nn.Conv2d):
    """A convolution with TensorFlow's "same" padding, which puts an odd row or column at the bottom or the right."""

    def forward(self, x: Tensor) -> Tensor:
        top, bottom = self._margins(x.shape[2])
        left, right = self._margins(x.shape[3])
        if top == bottom and left == right:
            return F.conv2d(x, self.weight, self.bias, self.stride, (top, left), self.dilation, self.groups)
        x = F.pad(x, (left, right, top, bottom))
        return F.conv2d(x, self.weight, self.bias, self.stride, (0, 0), self.dilation, self.groups)

    def _margins(self, side: int) -> tuple[int, int]:
        last_step = (side - 1) % self.stride[0] + 1
        total = max(self.kernel_size[0] - last_step, 0)
        return total // 2, total - total // 2


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1, tf: bool = False) -> nn.Conv2d:
    """Return a convolution without a bias. `tf` is for weights that were trained in TensorFlow."""
    if tf and stride > 1:
        return SamePaddingConv2d(inputs, outputs, kernel, stride, groups=groups, bias=False)
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, groups=groups, bias=False)


def norm(channels: int, tf: bool = False) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3 if tf else 1e-5)


class ConvBlock(nn.Module):
    """A convolution, a batch norm and an activation."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int, act: type[nn.Module], tf: bool = False
    ) -> None:
        super().__init__()
        self.conv = conv(inputs, outputs, kernel, stride, tf=tf)
        self.bn1 = norm(outputs, tf)
        self.act = act()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn1(self.conv(x)))


class SqueezeExcite(nn.Module):
    """MobileNetV3's gate, which scales each channel by a function of all channels' means."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        inner = round_channels(channels / 4)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.conv_reduce = nn.Conv2d(channels, inner, 1)
        self.act = nn.ReLU()
        self.conv_expand = nn.Conv2d(inner, channels, 1)
        self.gate = nn.Hardsigmoid()

    def forward(self, x: Tensor) -> Tensor:
        squeezed = self.act(self.conv_reduce(self.pool(x)))
        return x * self.gate(self.conv_expand(squeezed))


class SeparableBlock(nn.Module):
    """A depthwise 3x3 convolution and a linear projection."""

    def __init__(self, inputs: int, outputs: int, stride: int, act: type[nn.Module], gated: bool, tf: bool) -> None:
        super().__init__()
        self.conv_dw = conv(inputs, inputs, 3, stride, groups=inputs, tf=tf)
        self.bn1 = norm(inputs, tf)
        self.se = SqueezeExcite(inputs) if gated else nn.Identity()
        self.conv_pw = conv(inputs, outputs, 1)
        self.bn2 = norm(outputs, tf)
        self.act = act()
        self.has_shortcut = inputs == outputs and stride == 1

    def forward(self, x: Tensor) -> Tensor:
        y = self.se(self.act(self.bn1(self.conv_dw(x))))
        y = self.bn2(self.conv_pw(y))
        return y + x if self.has_shortcut else y


class InvertedResidual(nn.Module):
    """An expansion to `inner` channels, a depthwise convolution and a linear projection."""

    def __init__(
        self,
        inputs: int,
        inner: int,
        outputs: int,
        kernel: int,
        stride: int,
        act: type[nn.Module],
        gated: bool,
        tf: bool,
    ) -> None:
        super().__init__()
        self.conv_pw = conv(inputs, inner, 1)
        self.bn1 = norm(inner, tf)
        self.conv_dw = conv(inner, inner, kernel, stride, groups=inner, tf=tf)
        self.bn2 = norm(inner, tf)
        self.se = SqueezeExcite(inner) if gated else nn.Identity()
        self.conv_pwl = conv(inner, outputs, 1)
        self.bn3 = norm(outputs, tf)
        self.act = act()
        self.has_shortcut = inputs == outputs and stride == 1

    def forward(self, x: Tensor) -> Tensor:
        y = self.act(self.bn1(self.conv_pw(x)))
        y = self.se(self.act(self.bn2(self.conv_dw(y))))
        y = self.bn3(self.conv_pwl(y))
        return y + x if self.has_shortcut else y
