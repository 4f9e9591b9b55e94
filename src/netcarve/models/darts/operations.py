"""What an edge of a cell may do. Every operation keeps the channels, and has a stride of 1 or 2."""

import re
from collections.abc import Iterable

from torch import nn

from netcarve.errors import InputError
from netcarve.kernels.layers import Halve, Zero

NONE, SKIP = "none", "skip_connect"
STANDARD = (NONE, "max_pool_3x3", "avg_pool_3x3", SKIP, "sep_conv_3x3", "sep_conv_5x5", "dil_conv_3x3", "dil_conv_5x5")
_SQUARE = re.compile(r"(max_pool|avg_pool|sep_conv|dil_conv|conv)_([13579])x\2")
_FLAT = re.compile(r"conv_([3579])x1_1x\1")


def kind_and_kernel(name: str) -> tuple[str, int]:
    if name in (NONE, SKIP):
        return name, 1
    if match := _SQUARE.fullmatch(str(name)):
        return match[1], int(match[2])
    if match := _FLAT.fullmatch(str(name)):
        return "flat_conv", int(match[1])
    raise InputError(
        f"There is no operation {name!r}. Use {NONE}, {SKIP}, conv_7x1_1x7, or max_pool, avg_pool, sep_conv, "
        "dil_conv or conv with an odd size up to 9, as in sep_conv_3x3."
    )


def validate_operations(names: Iterable[str]) -> tuple[str, ...]:
    names = tuple(names)
    if len(set(names)) < len(names) or not {kind_and_kernel(name)[0] for name in names} - {NONE}:
        raise InputError(f"The operations {list(names)} must all differ, and one must be more than {NONE!r}.")
    return names


def pointwise(inputs: int, outputs: int, affine: bool, halves: bool = False) -> nn.Sequential:
    """Build a ReLU, a 1x1 convolution and a batch norm. With `halves`, this is the factorized reduce."""
    conv = Halve(inputs, outputs) if halves else nn.Conv2d(inputs, outputs, 1, bias=False)
    return nn.Sequential(nn.ReLU(), conv, nn.BatchNorm2d(outputs, affine=affine))


def _conv(
    channels: int, kernel: tuple[int, int], stride: tuple[int, int], dilation: int = 1, groups: int = 1
) -> nn.Module:
    padding = (kernel[0] // 2 * dilation, kernel[1] // 2 * dilation)
    return nn.Conv2d(channels, channels, kernel, stride, padding, dilation, groups, bias=False)


def _separable(channels: int, kernel: int, stride: int, affine: bool, dilation: int = 1) -> list[nn.Module]:
    depthwise = _conv(channels, (kernel, kernel), (stride, stride), dilation, groups=channels)
    return [nn.ReLU(), depthwise, _conv(channels, (1, 1), (1, 1)), nn.BatchNorm2d(channels, affine=affine)]


def operation(name: str, channels: int, stride: int, searching: bool) -> nn.Module:
    """Build an operation. In a search, batch norms follow the pools too, and have no scale to undo a mixture weight."""
    kind, kernel = kind_and_kernel(name)
    affine = not searching
    layers: list[nn.Module]
    match kind:
        case "none":
            return Zero(stride)
        case "skip_connect":
            return nn.Identity() if stride == 1 else pointwise(channels, channels, affine, halves=True)
        case "sep_conv":
            return nn.Sequential(
                *_separable(channels, kernel, stride, affine), *_separable(channels, kernel, 1, affine)
            )
        case "dil_conv":
            return nn.Sequential(*_separable(channels, kernel, stride, affine, dilation=2))
        case "max_pool":
            layers = [nn.MaxPool2d(kernel, stride, kernel // 2)]
        case "avg_pool":
            layers = [nn.AvgPool2d(kernel, stride, kernel // 2, count_include_pad=False)]
        case "conv":
            layers = [nn.ReLU(), _conv(channels, (kernel, kernel), (stride, stride))]
        case _:
            layers = [nn.ReLU(), _conv(channels, (1, kernel), (1, stride)), _conv(channels, (kernel, 1), (stride, 1))]
    if searching or not kind.endswith("pool"):
        layers.append(nn.BatchNorm2d(channels, affine=affine))
    return nn.Sequential(*layers)
