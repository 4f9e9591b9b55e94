"""A weighted sum of chains of units in plain PyTorch, with few launches: for a GPU.

Chains of one form run as one, on their inputs joined along the channels.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from netcarve.kernels.native_mixture import Chain
from netcarve.kernels.units import AVERAGE_POOL, IDENTITY, MAX_POOL, Unit


def stacked_mixture(chains: Sequence[Chain], weights: Tensor | None, dropout: float) -> Tensor:
    """Return the weighted sum of chains of one output shape."""
    groups: dict[Any, list[Chain]] = {}
    for chain in chains:
        groups.setdefault((chain.x.shape, *map(_signature, chain.units)), []).append(chain)
    stack = _Stack(chains, weights)
    totals: dict[int, Tensor] = {}
    for group in groups.values():
        y = stack.run(group, dropout)
        totals[len(group)] = totals[len(group)] + y if len(group) in totals else y
    stack.update_statistics()
    parts = [y.unflatten(1, (count, -1)).sum(1, dtype=y.dtype) if count > 1 else y for count, y in totals.items()]
    return sum(parts[1:], parts[0])


def _signature(unit: Unit) -> tuple:
    """Return what two units must have in common to run as one."""
    norm = unit.norm
    return (
        *unit[:6],
        unit.filter is None,
        unit.mixer is None,
        norm is not None and (norm.affine, norm.training, norm.momentum, norm.eps),
    )


def _cat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return torch.cat(list(tensors), axis) if len(tensors) > 1 else tensors[0]


class _Stack:
    def __init__(self, chains: Sequence[Chain], weights: Tensor | None) -> None:
        self.channels = chains[0].shape[1]
        self.weights = None if weights is None else weights[:, None].expand(-1, self.channels).unbind()
        self.inputs: dict[tuple, Tensor] = {}
        self.norms: list[Any] = []
        self.statistics: list[Tensor] = []
        # Batch norm with a momentum of one leaves the batch's own statistics here.
        training_norms = [unit.norm for chain in chains for unit in chain.units if unit.norm and unit.norm.training]
        size = 2 * len(training_norms) * self.channels
        self.batch_statistics = training_norms[0].running_mean.new_zeros(size) if training_norms else None

    def _input(self, group: Sequence[Chain], rectified: bool) -> Tensor:
        key = (rectified, *(id(chain.x) for chain in group))
        if key not in self.inputs:
            if rectified:
                self.inputs[key] = self._input(group, False).relu()
            else:
                self.inputs[key] = _cat([chain.x for chain in group], 1)
        return self.inputs[key]

    def run(self, group: Sequence[Chain], dropout: float) -> Tensor:
        weights = None if self.weights is None else _cat([self.weights[chain.term] for chain in group])
        levels = list(zip(*(chain.units for chain in group)))
        x = self._input(group, levels[0][0].rectifies)
        for depth, units in enumerate(levels):
            x = _convolve(x.relu() if depth and units[0].rectifies else x, units, dropout)
            if units[0].norm is not None:
                x = self._normalise(x, [unit.norm for unit in units], weights if units is levels[-1] else None)
            elif weights is not None:
                x = x * weights[:, None, None].to(x.dtype)
        return x

    def _normalise(self, x: Tensor, norms: list[Any], weights: Tensor | None) -> Tensor:
        """Run several batch norms as one, with the mixture's weights folded into theirs."""
        first = norms[0]
        scale, shift = weights, None
        if first.affine:
            scale = _cat([norm.weight for norm in norms])
            shift = _cat([norm.bias for norm in norms])
            if weights is not None:
                scale, shift = scale * weights, shift * weights
        if not first.training or self.batch_statistics is None:
            mean = _cat([norm.running_mean for norm in norms])
            variance = _cat([norm.running_var for norm in norms])
            return F.batch_norm(x, mean, variance, scale, shift, False, 0.0, first.eps)
        start = 2 * len(self.norms) * self.channels
        mean, variance = self.batch_statistics[start : start + 2 * x.shape[1]].chunk(2)
        self.norms += norms
        for pair in zip(mean.split(self.channels), variance.split(self.channels)):
            self.statistics += pair
        return F.batch_norm(x, mean, variance, scale, shift, True, 1.0, first.eps)

    @torch.no_grad()
    def update_statistics(self) -> None:
        for momentum in {norm.momentum for norm in self.norms}:
            chosen = [index for index, norm in enumerate(self.norms) if norm.momentum == momentum]
            running = [x for i in chosen for x in (self.norms[i].running_mean, self.norms[i].running_var)]
            torch._foreach_lerp_(running, [x for i in chosen for x in self.statistics[2 * i : 2 * i + 2]], momentum)
        if self.norms:
            torch._foreach_add_([norm.num_batches_tracked for norm in self.norms], 1)


def _convolve(x: Tensor, units: Sequence[Unit], dropout: float) -> Tensor:
    unit = units[0]
    count = len(units)
    if unit.kind == IDENTITY:
        return F.dropout(x, dropout) if dropout else x
    if unit.kind == MAX_POOL:
        return F.max_pool2d(x, 3, unit.stride, 1)
    if unit.kind == AVERAGE_POOL:
        return F.avg_pool2d(x, 3, unit.stride, 1, count_include_pad=False)
    if isinstance(unit.mixer, tuple):
        inputs = (x, F.pad(x, (0, 1, 0, 1))[:, :, 1:, 1:])
        mixers = map(_cat, zip(*(other.mixer for other in units)))
        halves = [F.conv2d(part, mixer, stride=2, groups=count) for part, mixer in zip(inputs, mixers)]
        return torch.cat([half.unflatten(1, (count, -1)) for half in halves], 2).flatten(1, 2)
    if unit.filter is not None:
        filters = _cat([other.filter for other in units])
        x = F.conv2d(x, filters, None, unit.stride, unit.padding, unit.dilation, x.shape[1])
    return x if unit.mixer is None else F.conv2d(x, _cat([other.mixer for other in units]), groups=count)
