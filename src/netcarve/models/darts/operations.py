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
    if isinstance(name, str) and (match := _SQUARE.fullmatch(name)):
        return match[1], int(match[2])
    if isinstance(name, str) and (match := _FLAT.fullmatch(name)):
        return "flat_conv", int(match[1])
    raise InputError(
        f"There is no operation {name!r}. Use {NONE}, {SKIP}, conv_7x1_1x7, or max_pool, avg_pool, sep_conv, "
        "dil_conv or conv with an odd size up to 9, as in sep_conv_3x3."
    )


def checked(names: Iterable[str]) -> tuple[str, ...]:
    names = tuple(names)
    if len(set(names)) < len(names) or not {kind_and_kernel(name)[0] for name in names} - {NONE}:
        raise InputError(f"The operations {list(names)} must all differ, and one must be more than {NONE!r}.")
    return names


def pointwise(inputs: int, outputs: int, affine: bool, halves: bool = False) -> nn.Sequential:
    """With `halves`, this is the factorized reduce."""
    conv = Halve(inputs, outputs) if halves else nn.Conv2d(inputs, outputs, 1, bias=False)
    return nn.Sequential(nn.ReLU(), conv, nn.BatchNorm2d(outputs, affine=affine))


def operation(name: str, channels: int, stride: int, searching: bool) -> nn.Module:
    """In a search, batch norms learn no scale, which could undo a mixture weight, and follow the pools too."""
    kind, kernel = kind_and_kernel(name)

    def norm() -> nn.Module:
        return nn.BatchNorm2d(channels, affine=not searching)

    def conv(size: tuple[int, int], steps: tuple[int, int], dilation: int = 1, groups: int = 1) -> nn.Module:
        padding = (size[0] // 2 * dilation, size[1] // 2 * dilation)
        return nn.Conv2d(channels, channels, size, steps, padding, dilation, groups, bias=False)

    def separable(step: int, dilation: int = 1) -> list[nn.Module]:
        return [nn.ReLU(), conv((kernel, kernel), (step, step), dilation, channels), conv((1, 1), (1, 1)), norm()]

    match kind:
        case "none":
            return Zero(stride)
        case "skip_connect":
            return nn.Identity() if stride == 1 else pointwise(channels, channels, not searching, halves=True)
        case "max_pool":
            layers: list[nn.Module] = [nn.MaxPool2d(kernel, stride, kernel // 2), *[norm()] * searching]
        case "avg_pool":
            layers = [nn.AvgPool2d(kernel, stride, kernel // 2, count_include_pad=False), *[norm()] * searching]
        case "sep_conv":
            layers = separable(stride) + separable(1)
        case "dil_conv":
            layers = separable(stride, dilation=2)
        case "conv":
            layers = [nn.ReLU(), conv((kernel, kernel), (stride, stride)), norm()]
        case _:
            layers = [nn.ReLU(), conv((1, kernel), (1, stride)), conv((kernel, 1), (stride, 1)), norm()]
    return nn.Sequential(*layers)
