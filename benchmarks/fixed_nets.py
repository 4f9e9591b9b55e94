"""Three families of fixed networks, each with one width to scale, trained exactly as plain_net.py trains its own.

python benchmarks/fixed_nets.py FAMILY DATA --width N [--seconds 300] [--seed 0]
"""

import sys

import plain_net
import torch
from plain_net import convolution
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

# MobileNetV3-Small (Howard et al., 2019, table 2): kernel, hidden and output channels, squeeze, hard swish, stride.
# As is usual for small pictures, the first block keeps the size, and the last reduction is left out.
MOBILE = [
    (3, 16, 16, True, False, 1),
    (3, 72, 24, False, False, 2),
    (3, 88, 24, False, False, 1),
    (5, 96, 40, True, True, 2),
    *[(5, 240, 40, True, True, 1)] * 2,
    (5, 120, 48, True, True, 1),
    (5, 144, 48, True, True, 1),
    (5, 288, 96, True, True, 1),
    *[(5, 576, 96, True, True, 1)] * 2,
]


class Joined(nn.Module):
    def __init__(self, body: list[nn.Module], shortcut: list[nn.Module], join=torch.add) -> None:
        super().__init__()
        self.body, self.shortcut, self.join = nn.Sequential(*body), nn.Sequential(*shortcut), join

    def forward(self, x: Tensor) -> Tensor:
        return self.join(self.body(x), self.shortcut(x))


def unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)]


def resnet(channels: int, width: int, classes: int) -> nn.Sequential:
    """The plain network's stem, and then three stages of one basic block."""
    layers = [*convolution(channels, width), nn.MaxPool2d(2)]
    for inputs, outputs, stride in ((width, width, 1), (width, 2 * width, 2), (2 * width, 4 * width, 2)):
        body = [*unit(inputs, outputs, 3, stride), nn.ReLU(), *unit(outputs, outputs, 3)]
        layers += [
            Joined(body, [nn.AvgPool2d(2, ceil_mode=True), *unit(inputs, outputs)] if stride > 1 else []),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, classes))


def mobilenet(channels: int, width: int, classes: int) -> nn.Sequential:
    """`width` is in 64ths of the published one."""

    def scaled(count: float) -> int:
        return max(8, 8 * round(count * width / 64 / 8))

    layers, inputs = [*unit(channels, scaled(16), 3, 2), nn.Hardswish()], scaled(16)
    for kernel, hidden, outputs, squeezes, swishes, stride in MOBILE:
        hidden, outputs, act = scaled(hidden), scaled(outputs), nn.Hardswish if swishes else nn.ReLU
        body = [*unit(inputs, hidden), act()] * (hidden != inputs) + [
            *unit(hidden, hidden, kernel, stride, hidden),
            act(),
        ]
        if squeezes:
            few = max(8, 8 * round(hidden / 32))
            gate = [
                nn.AdaptiveAvgPool2d(1),
                nn.Conv2d(hidden, few, 1),
                nn.ReLU(),
                nn.Conv2d(few, hidden, 1),
                nn.Hardsigmoid(),
            ]
            body.append(Joined(gate, [], torch.mul))
        body += unit(hidden, outputs)
        layers += [Joined(body, [])] if (stride, inputs) == (1, outputs) else body
        inputs = outputs
    head = [*unit(inputs, scaled(576)), nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(
        *layers, *head, nn.Linear(scaled(576), scaled(1024)), nn.Hardswish(), nn.Linear(scaled(1024), classes)
    )


FAMILIES = {"plain": plain_net.network, "resnet": resnet, "mobilenet": mobilenet}


@torch.no_grad()
def count_macs(model: nn.Module, shape: torch.Size) -> int:
    with FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(1, *shape))
    return counter.get_total_flops() // 2


if __name__ == "__main__":
    plain_net.network, plain_net.count_macs = FAMILIES[sys.argv.pop(1)], count_macs
    plain_net.main()
