"""Layers whose sizes may be `ValueChoice`s. Each holds the tensors of its largest form.

A narrower form uses the first channels, and a smaller kernel the centre of the largest.
"""

import copy
from typing import Any

from torch import Tensor, nn

from netcarve.errors import InputError
from netcarve.kernels.convolution import safe_forward
from netcarve.space.choice import Copier
from netcarve.space.values import Variable, current, largest

Size = int | Variable
Region = tuple[slice, ...]


class Elastic(nn.Module):
    """The base of the layers whose sizes are choices. `full` is the largest form, as a plain layer."""

    full: Any

    def form(self) -> tuple[dict[str, Any], dict[str, Region]]:
        """Return the selected form's attributes, and its region of each tensor."""
        raise NotImplementedError

    def live(self) -> nn.Module:
        """Return the selected form as a plain layer whose tensors are views of this one's."""
        attributes, regions = self.form()
        layer = object.__new__(type(self.full))
        vars(layer).update(vars(self.full), **attributes)
        for name, region in regions.items():
            tensor = getattr(self.full, name)
            if tensor is not None:
                vars(layer)[name] = tensor[region]
        return layer

    def forward(self, x: Tensor) -> Tensor:
        return safe_forward(self.live(), x)

    def frozen(self, clone: Copier) -> nn.Module:
        attributes, regions = self.form()
        layer = copy.deepcopy(self.full)
        vars(layer).update(attributes)
        for name, region in regions.items():
            tensor = getattr(layer, name)
            if tensor is not None:
                part = tensor.detach()[region].clone()
                is_parameter = isinstance(tensor, nn.Parameter)
                setattr(layer, name, nn.Parameter(part, tensor.requires_grad) if is_parameter else part)
        return layer


class Conv2d(Elastic):
    """An `nn.Conv2d` with a square kernel, each of whose sizes may be a `ValueChoice`.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        kernel_size: The side of the kernel. Its values must be all odd or all even.
        stride: The stride along both axes.
        padding: The zeros on each side. None keeps the size at stride 1.
        dilation: The spacing of the kernel's taps.
        groups: The groups of channels. For a depthwise convolution, pass one choice here and as both channel counts.
        bias: Whether it has a bias.
    """

    def __init__(
        self,
        in_channels: Size,
        out_channels: Size,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | None = None,
        dilation: Size = 1,
        groups: Size = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if isinstance(kernel_size, Variable) and len({k % 2 for k in kernel_size.outcomes()}) > 1:
            raise InputError("Kernel sizes share a centre, so they must be all odd or all even.")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride = kernel_size, stride
        self.padding, self.dilation = padding, dilation
        self.groups = groups
        depthwise = groups is in_channels
        fewest_groups = min(groups.outcomes()) if isinstance(groups, Variable) else groups
        per_group = 1 if depthwise else largest(in_channels) // fewest_groups
        self.full = nn.Conv2d(per_group, largest(out_channels), largest(kernel_size), bias=bias)

    def form(self) -> tuple[dict[str, Any], dict[str, Region]]:
        inputs, outputs, groups = map(current, (self.in_channels, self.out_channels, self.groups))
        kernel, stride, dilation = map(current, (self.kernel_size, self.stride, self.dilation))
        padding = (kernel - 1) // 2 * dilation if self.padding is None else current(self.padding)
        margin = (self.full.kernel_size[0] - kernel) // 2
        centre = slice(margin, margin + kernel)
        pairs = {"kernel_size": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        attributes = {"in_channels": inputs, "out_channels": outputs, "groups": groups}
        attributes |= {name: (size, size) for name, size in pairs.items()}
        regions = {"weight": (slice(outputs), slice(inputs // groups), centre, centre), "bias": (slice(outputs),)}
        return attributes, regions


class BatchNorm2d(Elastic):
    """An `nn.BatchNorm2d` whose width may be a `ValueChoice`.

    Args:
        num_features: The number of channels.
        **options: The other arguments of `nn.BatchNorm2d`.
    """

    def __init__(self, num_features: Size, **options: Any) -> None:
        super().__init__()
        self.num_features = num_features
        self.full = nn.BatchNorm2d(largest(num_features), **options)

    def form(self) -> tuple[dict[str, Any], dict[str, Region]]:
        features = current(self.num_features)
        names = ("weight", "bias", "running_mean", "running_var")
        return {"num_features": features}, dict.fromkeys(names, (slice(features),))


class Linear(Elastic):
    """An `nn.Linear` whose widths may be `ValueChoice`s.

    Args:
        in_features: The width of the input.
        out_features: The width of the output.
        bias: Whether it has a bias.
    """

    def __init__(self, in_features: Size, out_features: Size, bias: bool = True) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.full = nn.Linear(largest(in_features), largest(out_features), bias)

    def form(self) -> tuple[dict[str, Any], dict[str, Region]]:
        inputs = current(self.in_features)
        outputs = current(self.out_features)
        return (
            {"in_features": inputs, "out_features": outputs},
            {"weight": (slice(outputs), slice(inputs)), "bias": (slice(outputs),)},
        )
