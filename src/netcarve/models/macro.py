"""The space of NAS-Bench-Macro (Su et al., 2021): eight layers, each the identity or one of two inverted residuals."""

from collections.abc import Sequence

import torch
from torch import nn

from netcarve.models.elastic import Residual
from netcarve.models.space import Values
from netcarve.models.tabulated import Benchmark, TabulatedSpace
from netcarve.space import Architecture, LayerChoice

LABELS = tuple(f"layer_{number}" for number in range(1, 9))
_KERNEL_AND_EXPANSION = {"k3e3": (3, 3), "k5e6": (5, 6)}
OPERATIONS = ("identity", *_KERNEL_AND_EXPANSION)
_STAGES = (LABELS[:2], LABELS[2:5], LABELS[5:])  # the first layer of each halves the sides and doubles the channels
_HEAD = 40  # times the stem's channels


def _unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)]


def _layer(name: str, inputs: int, stride: int) -> nn.Module:
    if name == "identity":
        return nn.Identity() if stride == 1 else nn.Sequential(*_unit(inputs, 2 * inputs, 1, 2))
    kernel, expansion = _KERNEL_AND_EXPANSION[name]
    hidden = expansion * inputs
    depthwise = _unit(hidden, hidden, kernel, stride, hidden)
    body = nn.Sequential(*_unit(inputs, hidden), nn.ReLU(), *depthwise, nn.ReLU(), *_unit(hidden, stride * inputs))
    return Residual(body) if stride == 1 else body


def macro_supernet(input_shape: Sequence[int] = (3, 32, 32), classes: int = 10, *, channels: int = 32) -> nn.Sequential:
    """Build the supernet of NAS-Bench-Macro, whose labels are "layer_1" to "layer_8".

    Args:
        input_shape: A picture's channels, height and width.
        classes: The number of outputs.
        channels: The stem's channels, which each of the three stages doubles.
    """
    layers: list[nn.Module] = [nn.Sequential(*_unit(input_shape[0], channels, 3), nn.ReLU())]
    width = channels
    for stage in _STAGES:
        for label, stride in zip(stage, (2, 1, 1)):
            layers.append(LayerChoice({name: _layer(name, width, stride) for name in OPERATIONS}, label))
            width *= stride
    head = (*_unit(width, _HEAD * channels), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(*layers, nn.Sequential(*head, nn.Linear(_HEAD * channels, classes)))


def _describe(architecture: Values) -> list[tuple[str, str]]:
    channels = architecture.get("channels", MacroSpace.benchmark.size["channels"])
    rows = [("stem", f"3x3, {channels} channels")]
    for number, stage in enumerate(_STAGES, 1):
        operations = " ".join(architecture[label] for label in stage)
        rows.append((f"stage{number}", f"{operations}, {channels * 2**number} channels"))
    return [*rows, ("head", f"1x1 convolution to {_HEAD * channels} channels, average pool, linear")]


class MacroSpace(TabulatedSpace):
    benchmark = Benchmark(LABELS, OPERATIONS, {"channels": 32})
    info = benchmark.space_info("macro", _describe, search_channels=8)
    build = staticmethod(macro_supernet)

    def canonical(self, choices: Values) -> Architecture:
        """Move the identities that follow a stage's first layer to the end of the stage."""
        values = dict(choices)
        for _, *later in _STAGES:
            operations = sorted((choices[label] for label in later), key=lambda name: name == "identity")
            values.update(zip(later, operations))
        return Architecture(values)

    @torch.no_grad()
    def start_alike(self, supernet: nn.Module) -> float:
        # A residual layer that starts faint can only help, so a young supernet does not favour the identity.
        for layer in supernet.modules():
            if isinstance(layer, Residual):
                list(layer.body.parameters())[-2].fill_(0.1)  # the scale of its last batch norm
        return 0.4
