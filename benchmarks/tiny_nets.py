"""MLPerf Tiny's two image networks, as spaces without a choice, for `netcarve train --arch default`.

They are padded as in TensorFlow, so that their files need no more arena than the reference files.
"""

from torch import Tensor, nn


def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    pad = [nn.ZeroPad2d((0, 1, 0, 1))] if stride > 1 else []
    conv = nn.Conv2d(inputs, outputs, kernel, stride, 0 if pad else kernel // 2, groups=groups, bias=False)
    return [*pad, conv, nn.BatchNorm2d(outputs), nn.ReLU()]


def head(inputs: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(*unit(inputs, outputs, 3, stride), *unit(outputs, outputs, 3)[:-1])
        self.skip = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu()


def resnet8(input_shape: tuple[int, int, int], classes: int) -> nn.Module:
    blocks = [Block(16, 16), Block(16, 32), Block(32, 64)]
    return nn.Sequential(*unit(input_shape[0], 16, 3), *blocks, *head(64, classes))


def mobilenet_v1(input_shape: tuple[int, int, int], classes: int) -> nn.Module:
    """At a quarter of the width."""
    layers, inputs = unit(input_shape[0], 8, 3, 2), 8
    for number, outputs in enumerate((16, 32, 32, 64, 64, *[128] * 6, 256, 256)):
        stride = 2 if number and outputs > inputs else 1
        layers += [*unit(inputs, inputs, 3, stride, groups=inputs), *unit(inputs, outputs, 1)]
        inputs = outputs
    return nn.Sequential(*layers, *head(inputs, classes))
