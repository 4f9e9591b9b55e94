"""CapsNet, which owns its loss."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.errors import InputError
from netcarve.models.capsules import layers
from netcarve.space import Conv2d, Linear
from netcarve.space.layers import Size
from netcarve.space.values import Variable, largest

_PRESENT, _ABSENT = 0.9, 0.1  # the margins of equation 4
_ABSENT_WEIGHT = 0.5
_RECONSTRUCTION_WEIGHT = 0.0005
_KERNEL, _LARGEST_SIDE = 9, 64


class Geometry(NamedTuple):
    """The paper's kernels and strides, as far as a picture's size allows."""

    stem_stride: int
    kernel: int  # of the primary capsules, and the stem's largest

    @staticmethod
    def of(input_shape: Sequence[int]) -> "Geometry":
        sides = input_shape[1:]
        stride = math.ceil(math.sqrt(math.prod(sides)) / _LARGEST_SIDE)
        return Geometry(stride, min(_KERNEL, (min(sides) + stride) // (stride + 1)))

    def stem(self, side: int, stem_kernel: Any) -> Any:
        """Return a side after the stem. The kernel may be a choice, which can be added to but not subtracted."""
        return (stem_kernel * -1 + side) // self.stem_stride + 1

    def grid(self, side: int, stem_kernel: Any) -> Any:
        """Return a side of the grid of primary capsules."""
        return (self.stem(side, stem_kernel) + -self.kernel) // 2 + 1


def margin_loss(lengths: Tensor, present: Tensor) -> Tensor:
    """Return each sample's loss, where `present` is 1 for its class and 0 for the others."""
    too_short = (_PRESENT - lengths).relu()
    too_long = (lengths - _ABSENT).relu()
    return (present * too_short.square() + _ABSENT_WEIGHT * (1 - present) * too_long.square()).sum(1)


class CapsNet(nn.Module):
    """The network of Sabour, Frosst and Hinton (2017), for pictures in 0..1.

    It returns the lengths of the class capsules, which are its class scores, and the capsules. Any size but the
    input's and the classes may be a `ValueChoice`, which makes it a supernet.

    Args:
        input_shape: A picture's channels, height and width.
        classes: The number of class capsules.
        stem_width: The channels of the first convolution.
        stem_kernel: Its kernel. The default is 9, or the most that a smaller picture allows.
        primary_kinds: The primary capsules at each place of their grid.
        primary_size: The values in a primary capsule.
        class_size: The values in a class capsule.
        rounds: The iterations of routing.
    """

    recipe_pace = 1 / 3  # squashing sets its scale, as batch norm would, but bears only so much of the usual rate

    def __init__(
        self,
        input_shape: Sequence[int] = (1, 28, 28),
        classes: int = 10,
        *,
        stem_width: Size = 256,
        stem_kernel: Size | None = None,
        primary_kinds: Size = 32,
        primary_size: Size = 8,
        class_size: Size = 16,
        rounds: Size = 3,
    ) -> None:
        super().__init__()
        if len(input_shape) != 3 or min(*input_shape, classes) < 1:
            raise InputError(f"CapsNet needs (channels, height, width) and classes, not {input_shape} and {classes}.")
        self.input_shape = tuple(input_shape)
        self.classes = classes
        geometry = Geometry.of(input_shape)
        stem_kernel = geometry.kernel if stem_kernel is None else stem_kernel
        sizes = (stem_width, stem_kernel, primary_kinds, primary_size, class_size, rounds)
        if min(map(largest, sizes)) < 1 or min(geometry.grid(s, largest(stem_kernel)) for s in input_shape[1:]) < 1:
            raise InputError(f"CapsNet's sizes must be at least 1, and its stem's kernel at most {geometry.kernel}.")
        layer_types: Any = (nn.Conv2d, layers.PrimaryConv, layers.RoutedCapsules, nn.Linear)
        if any(isinstance(size, Variable) for size in sizes):
            layer_types = (Conv2d, layers.ElasticPrimaryConv, layers.ElasticRouted, Linear)
        conv, primary, routed, linear = layer_types
        grid = (geometry.grid(side, stem_kernel) for side in input_shape[1:])
        channels = primary_kinds * primary_size
        self.stem = conv(input_shape[0], stem_width, stem_kernel, geometry.stem_stride, 0)
        self.primary = primary(stem_width, channels, geometry.kernel, 2)
        self.routed = routed(channels, primary_size, *grid, classes, class_size, rounds)
        self.decoder = nn.Sequential(
            linear(class_size * classes, 512),
            nn.ReLU(),
            nn.Linear(512, 1024),
            nn.ReLU(),
            nn.Linear(1024, math.prod(input_shape)),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        capsules = self.routed(self.primary(F.relu(self.stem(x), inplace=True)))
        return layers.lengths(capsules), capsules

    def _one_hot(self, labels: Tensor, like: Tensor) -> Tensor:
        if len(labels) != len(like) or labels.numel() not in (len(like), len(like) * self.classes):
            raise InputError(
                f"Labels of shape {tuple(labels.shape)} do not go with {len(like)} pictures and {self.classes} "
                "classes. Give one integer, or one one-hot row, for each picture."
            )
        if labels.ndim == 2 and labels.shape[1] == self.classes:
            return labels.to(like)
        return like.new_zeros(len(like), self.classes).scatter_(1, labels.to(like.device).long().view(-1, 1), 1)

    def reconstruct(self, capsules: Tensor, labels: Tensor | None = None) -> Tensor:
        """Decode each picture from one of its class `capsules`: that of its label, or without `labels` the longest."""
        mask = self._one_hot(layers.lengths(capsules).argmax(1) if labels is None else labels, capsules)
        # With the classes innermost, smaller capsules use the first of the decoder's inputs.
        return self.decoder((capsules.mT * mask[:, None]).flatten(1)).unflatten(1, self.input_shape)

    def loss(self, inputs: Tensor, outputs: tuple[Tensor, Tensor], targets: Tensor) -> Tensor:
        """Return the mean of the margin loss plus the squared error of the reconstruction.

        Args:
            inputs: The pictures.
            outputs: What the network returned for them.
            targets: Their classes, as integers or as one-hot rows.
        """
        lengths, capsules = outputs
        pictures = self.reconstruct(capsules, targets if self.training else None)
        error = (pictures - inputs.to(pictures.device)).square().flatten(1).sum(1)
        return torch.mean(margin_loss(lengths, self._one_hot(targets, lengths)) + _RECONSTRUCTION_WEIGHT * error)
