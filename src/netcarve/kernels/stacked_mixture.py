"""A weighted sum of chains of units in plain PyTorch, with few launches: for a GPU.

Chains of one form run as one, on their inputs joined along the channels. A 3x3 filter is padded with zeros to run with
the 5x5 ones. The last batch norms of all the chains run as one too.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from netcarve.kernels.layout import padded_average_pool
from netcarve.kernels.native_mixture import Chain
from netcarve.kernels.units import AVERAGE_POOL, IDENTITY, MAX_POOL, Unit

_LARGEST_SHARED_KERNEL = 5


def stacked_mixture(chains: Sequence[Chain], weights: Tensor | None, dropout: float) -> Tensor:
    """Return the weighted sum of chains of one output shape."""
    stack = _Stack(chains, weights)
    sums = []
    for same_norm in _grouped(chains, lambda chain: _norm_signature(chain.units[-1].norm)):
        groups = _grouped(same_norm, lambda chain: (chain.x.shape, *map(_signature, chain.units)))
        groups = [sorted(group, key=lambda chain: chain.units[0].kernel) for group in groups]
        y = _cat([stack.run_to_last_norm(group, dropout) for group in groups], 1)
        y = stack.finish(y, [chain for group in groups for chain in group])
        sums.append(y.unflatten(1, (len(same_norm), -1)).sum(1, dtype=y.dtype) if len(same_norm) > 1 else y)
    stack.update_statistics()
    return sum(sums[1:], sums[0])


def _grouped(chains: Sequence[Chain], key: Callable[[Chain], Any]) -> list[list[Chain]]:
    groups: dict[Any, list[Chain]] = {}
    for chain in chains:
        groups.setdefault(key(chain), []).append(chain)
    return list(groups.values())


def _signature(unit: Unit) -> tuple:
    """Return what two units must have in common to run as one."""
    kernel = _LARGEST_SHARED_KERNEL if unit.kernel in (3, _LARGEST_SHARED_KERNEL) else unit.kernel
    growth = 2 * unit.padding - unit.dilation * (unit.kernel - 1)  # of a side, before the stride
    geometry = (kernel, growth, unit.stride, unit.dilation)
    return unit.kind, geometry, unit.rectifies, unit.filter is None, unit.mixer is None, _norm_signature(unit.norm)


def _norm_signature(norm: Any) -> tuple | None:
    return None if norm is None else (norm.affine, norm.training, norm.momentum, norm.eps)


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
        ids = [id(chain.x) for chain in group]
        key, half = (rectified, *ids), len(group) // 2
        if key not in self.inputs:
            if ids[:half] == ids[half:]:  # joined like this, the backward pass adds up fewer gradients
                self.inputs[key] = _cat([self._input(group[:half], rectified)] * 2, 1)
            elif rectified:
                self.inputs[key] = self._input(group, False).relu()
            else:
                self.inputs[key] = _cat([chain.x for chain in group], 1)
        return self.inputs[key]

    def run_to_last_norm(self, group: Sequence[Chain], dropout: float) -> Tensor:
        """Run chains of one form, but for their last batch norm."""
        first, *later = zip(*(chain.units for chain in group))
        x = _convolve(self._input(group, first[0].rectifies), first, dropout)
        for before, units in zip([first, *later], later):
            x = self._normalise(x, [unit.norm for unit in before], None)
            x = _convolve(x.relu() if units[0].rectifies else x, units, dropout)
        return x

    def finish(self, x: Tensor, chains: Sequence[Chain]) -> Tensor:
        """Apply the chains' last batch norms, if they have any, and their weights."""
        weights = None if self.weights is None else _cat([self.weights[chain.term] for chain in chains])
        norms = [chain.units[-1].norm for chain in chains]
        if norms[0] is not None:
            return self._normalise(x, norms, weights)
        return x if weights is None else x * weights[:, None, None].to(x.dtype)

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
        return padded_average_pool(lambda y: F.avg_pool2d(y, 3, unit.stride, 1, count_include_pad=False), x)
    if isinstance(unit.mixer, tuple):
        inputs = (x, F.pad(x, (0, 1, 0, 1))[:, :, 1:, 1:])
        mixers = map(_cat, zip(*(other.mixer for other in units)))
        halves = [F.conv2d(part, mixer, stride=2, groups=count) for part, mixer in zip(inputs, mixers)]
        return torch.cat([half.unflatten(1, (count, -1)) for half in halves], 2).flatten(1, 2)
    if unit.filter is not None:
        widest = max(units, key=lambda other: other.kernel)
        x = F.conv2d(x, _filters(units, widest.kernel), None, unit.stride, widest.padding, unit.dilation, x.shape[1])
    return x if unit.mixer is None else F.conv2d(x, _cat([other.mixer for other in units]), groups=count)


def _filters(units: Sequence[Unit], side: int) -> Tensor:
    """Join the units' depthwise filters, padded with zeros to one side."""
    parts: list[Tensor] = []
    for kernel, alike in itertools.groupby(units, lambda unit: unit.kernel):
        filters = [unit.filter for unit in alike]
        parts += filters if kernel == side else [F.pad(_cat(filters), [(side - kernel) // 2] * 4)]
    return _cat(parts)
