"""A weighted sum of chains of units, in one call to C each way."""

import array
import itertools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from netcarve.kernels.library import call, channels_last, empty, ordinary
from netcarve.kernels.units import IDENTITY, SEPARABLE, Unit

_RECORD = struct.Struct("21q3Q3d")  # the Unit of unit.h
_NO_NORM, _RUNNING, _BATCH = range(3)
Shape = tuple[int, int, int, int]


class Chain(NamedTuple):
    x: Tensor
    units: list[Unit]
    term: int  # the place of its weight

    @property
    def shape(self) -> Shape:
        (batch, channels, height, width), stride, norm = self.x.shape, self.units[0].stride, self.units[-1].norm
        return batch, channels if norm is None else norm.num_features, -(-height // stride), -(-width // stride)


def native_mixture(
    chains: Sequence[Chain], weights: Tensor | None, dropout: float, rectified: bool = False
) -> Tensor | None:
    """Every chain must give the same shape. None if some layer's tensors are not as the kernels need them.

    `rectified` puts a ReLU after a sum of one chain that ends in one separable unit.
    """
    shape = batch, channels, down, across = chains[0].shape
    tensors: list[Tensor] = []
    places: dict[int, int] = {id(None): 0}

    def place(tensor: Any) -> int:
        if id(tensor) not in places:
            tensors.append(tensor)
            places[id(tensor)] = len(tensors)
        return places[id(tensor)]

    for chain in chains:
        place(chain.x)
    sources, records, buffers, kept = len(tensors), [], [], 0
    seed = int(torch.randint(2**31, (), device="cpu")) if dropout else 0
    for x, units, term in chains:
        source, (_, inputs, height, width) = place(x), x.shape
        for unit in units:
            state, learnt, norm, settings = (0, 0, 0), (0, 0), _NO_NORM, (0.0, 0.0)
            if unit.norm is not None:
                own, running = unit.norm._parameters, unit.norm._buffers
                buffers += [running["running_mean"], running["running_var"]]
                state = (buffers[-2].data_ptr(), buffers[-1].data_ptr(), running["num_batches_tracked"].data_ptr())
                learnt, settings = (place(own["weight"]), place(own["bias"])), (unit.norm.momentum, unit.norm.eps)
                norm = _BATCH if unit.norm.training else _RUNNING
            first = 0
            for half, mixer in enumerate(unit.mixer if isinstance(unit.mixer, tuple) else [unit.mixer]):
                outputs = channels if mixer is None else mixer.shape[0]
                geometry = (unit.kind, unit.kernel, unit.stride, unit.padding - half, unit.dilation, unit.rectifies)
                sizes = (height, width, inputs, outputs, first)
                wiring = (
                    source,
                    *((rectified, term) if unit is units[-1] else (0, -1)),
                    place(unit.filter),
                    place(mixer),
                    *learnt,
                    norm,
                )
                dropped = (seed + term * 0x5BD1E995, dropout * (unit.kind == IDENTITY))
                records.append(
                    _RECORD.pack(*geometry, *sizes, *wiring, kept, dropped[0], *state, *settings, dropped[1])
                )
                kept += _whole_lines(2 * outputs) + _whole_lines(
                    batch * down * across * outputs * (unit.kind == SEPARABLE)
                )
                first += outputs
            source, inputs, height, width = 0, channels, down, across
    if not all(ordinary(x) and x.is_contiguous() for x in itertools.chain(tensors[sources:], buffers)):
        return None
    tensors[:sources] = map(channels_last, tensors[:sources])
    plan = _Plan(array.array("B", b"".join(records)), len(records), sources, kept, shape)
    return _Mixture.apply(plan, None if weights is None else weights.contiguous(), *tensors)


def _whole_lines(floats: int) -> int:
    return floats + -floats % 16


class _Plan(NamedTuple):
    records: array.array
    units: int
    sources: int  # the first tensors are the inputs, and the rest are weights
    kept: int
    shape: Shape


def _table(tensors: Sequence[Tensor | None]) -> array.array:
    return array.array("Q", [0, *(0 if x is None else x.data_ptr() for x in tensors)])


class _Mixture(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, weights: Tensor | None, *tensors: Tensor) -> Tensor:
        y, spare, kept = empty(*plan.shape), empty(*plan.shape), tensors[0].new_empty(plan.kept)
        call("mixture", plan.records, _table(tensors), weights, kept, spare, y, None, None, plan.units, *plan.shape)
        ctx.plan = plan
        ctx.save_for_backward(weights, kept, *tensors)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        plan, (weights, kept, *tensors) = ctx.plan, ctx.saved_tensors
        wanted = zip((weights, *tensors), ctx.needs_input_grad[1:])
        dweights, *gradients = (torch.zeros_like(x) if needed else None for x, needed in wanted)
        given = (plan.records, _table(tensors), weights, kept, empty(*plan.shape), channels_last(dy))
        call("mixture", *given, _table(gradients), dweights, plan.units, *plan.shape)
        return None, dweights, *gradients
