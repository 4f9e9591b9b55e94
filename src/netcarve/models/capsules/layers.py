"""The two capsule layers, and their forms in a supernet."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.kernels.wide import wide_conv2d
from netcarve.space.layers import Conv2d, Elastic, Region, Size
from netcarve.space.values import current, largest

_EPSILON = 1e-8  # keeps the gradient of a length finite at zero


def _squares(vectors: Tensor, dim: int) -> Tensor:
    if isinstance(vectors, Tensor) and vectors.element_size() < 4:  # epsilon is zero in half precision
        vectors = vectors.float()
    return vectors.square().sum(dim, keepdim=True)


def lengths(capsules: Tensor) -> Tensor:
    return (_squares(capsules, -1) + _EPSILON).sqrt().squeeze(-1)


def squash(vectors: Tensor, dim: int = -1) -> Tensor:
    """Keep each vector's direction, and bring its length below one (equation 1)."""
    squares = _squares(vectors, dim)
    return vectors * (squares / ((squares + 1) * (squares + _EPSILON).sqrt())).type_as(vectors)


def primary_capsules(maps: Tensor, size: int) -> Tensor:
    """Return N x kinds x size x places, where a capsule is `size` neighbouring channels at one place."""
    return squash(maps.flatten(2).contiguous().unflatten(1, (-1, size)), 2)


class PrimaryConv(nn.Conv2d):
    """A convolution of stride 2 without padding, on a kernel that is quick for wide filters."""

    def forward(self, x: Tensor) -> Tensor:
        return wide_conv2d(x, self.weight, self.bias)  # type: ignore[arg-type]


class RoutedCapsules(nn.Module):
    """One capsule for each class, by routing by agreement (procedure 1).

    The predictions W_ij u_i are never stored. A sum over them is W_j times the coupled inputs, and an agreement
    is u_i . (W_ij' v_j), so each is one large matrix product.
    """

    def __init__(self, channels: int, size: int, rows: int, columns: int, classes: int, outputs: int, rounds: int):
        super().__init__()
        self.size, self.rounds = size, rounds
        std = 0.05 * classes / 10 * math.sqrt(9216 / (channels * rows * columns))  # no length starts near 1
        self.weight = nn.Parameter(torch.randn(classes, outputs, channels, rows, columns) * std)

    def forward(self, maps: Tensor) -> Tensor:
        return route(primary_capsules(maps, self.size), self.weight.flatten(2), self.rounds)


def route(u: Tensor, weight: Tensor, rounds: int) -> Tensor:
    """Route the primary capsules `u` to N x classes x outputs. The weight is classes x outputs x the values of `u`."""
    first_sum = F.linear(u.flatten(1), weight.flatten(0, 1)) / weight.size(0)  # all couplings start equal
    v = squash(first_sum.unflatten(1, (weight.size(0), -1)).transpose(0, 1))
    total = v  # agreement is linear in v, so the logits follow from the sum of the outputs so far
    for _ in range(rounds - 1):
        logits = (total.bmm(weight).unflatten(2, (u.size(1), u.size(2), -1)) * u).sum(3, keepdim=True)
        couplings = logits.softmax(0)  # over the output capsules
        v = squash((couplings * u).flatten(2).bmm(weight.transpose(1, 2)))
        total = total + v
    return v.transpose(0, 1)


class ElasticPrimaryConv(Conv2d):
    def __init__(self, inputs: Size, outputs: Size, kernel: int, stride: int) -> None:
        super().__init__(inputs, outputs, kernel, stride, 0)
        self.full = PrimaryConv(largest(inputs), largest(outputs), kernel, stride)


class ElasticRouted(Elastic):
    """A channel keeps its weights, whichever capsule it is grouped into."""

    def __init__(
        self, channels: Size, size: Size, rows: Size, columns: Size, classes: int, outputs: Size, rounds: Size
    ):
        super().__init__()
        self.channels, self.size = channels, size
        self.rows, self.columns = rows, columns
        self.outputs, self.rounds = outputs, rounds
        self.full = RoutedCapsules(*map(largest, (channels, size, rows, columns, classes, outputs, rounds)))

    def form(self) -> tuple[dict[str, Any], dict[str, Region]]:
        leading = (slice(None), slice(current(self.outputs)), slice(current(self.channels)))
        region = (*leading, _centred(self.rows), _centred(self.columns))
        return {"size": current(self.size), "rounds": current(self.rounds)}, {"weight": region}


def _centred(side: Size) -> slice:
    margin = (largest(side) - current(side)) // 2
    return slice(margin, margin + current(side))
