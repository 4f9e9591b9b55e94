"""A weighted sum of chains of units, in one call to C each way."""

import array
import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from netcarve.kernels.library import (
    Shape,
    address,
    call,
    channels_last,
    empty,
    instruction_set,
    is_cpu_float32,
    is_in_pairs,
    kernel_backward,
)
from netcarve.kernels.units import IDENTITY, SEPARABLE, Unit

_RECORD = struct.Struct("20q3Q3d")  # the Unit of mixture.c
_NO_NORM, _RUNNING, _BATCH = range(3)


class Chain(NamedTuple):
    """One term of a mixture: an input, and the units that it goes through."""

    x: Tensor
    units: list[Unit]
    term: int  # the index of its weight

    @property
    def shape(self) -> Shape:
        batch, channels, height, width = self.x.shape
        stride, norm = self.units[0].stride, self.units[-1].norm
        if norm is not None:
            channels = norm.num_features
        return batch, channels, math.ceil(height / stride), math.ceil(width / stride)


def native_mixture(chains: Sequence[Chain], weights: Tensor, dropout: float) -> Tensor | None:
    """Return the weighted sum of chains of one output shape, or None if the kernels cannot read some layer's tensors.

    The inputs have one type, in which everything but the weights is stored.
    """
    encoder = _Encoder(chains[0].shape, chains[0].x.dtype, dropout)
    for chain in chains:
        encoder.index(chain.x)
    sources = len(encoder.tensors)
    for chain in chains:
        encoder.add_chain(chain)
    inputs, parameters = encoder.tensors[:sources], encoder.tensors[sources:]
    if not all(is_cpu_float32(x) and x.is_contiguous() for x in itertools.chain(parameters, encoder.buffers)):
        return None
    plan = _Plan(b"".join(encoder.records), len(encoder.records), encoder.kept, encoder.shape, encoder.dtype)
    return _Mixture.apply(plan, weights.contiguous(), *map(channels_last, inputs), *parameters)


class _Encoder:
    """Writes chains as the records of mixture.c, and collects the tensors that the records refer to."""

    def __init__(self, shape: Shape, dtype: torch.dtype, dropout: float) -> None:
        self.shape, self.dtype = shape, dtype
        self.dropout = dropout
        self.seed = int(torch.randint(2**31, (), device="cpu")) if dropout else 0
        self.records: list[bytes] = []
        self.tensors: list[Tensor] = []
        self.buffers: list[Tensor] = []
        self.kept = 0  # the floats that forward keeps for backward
        self._indices = {id(None): 0}

    def index(self, tensor: Any) -> int:
        """Return a tensor's index in the table, adding it if it is new. None is at 0."""
        if id(tensor) not in self._indices:
            self.tensors.append(tensor)
            self._indices[id(tensor)] = len(self.tensors)
        return self._indices[id(tensor)]

    def add_chain(self, chain: Chain) -> None:
        batch, channels, down, across = self.shape
        _, inputs, height, width = chain.x.shape
        source = self.index(chain.x)
        seed = self.seed + chain.term * 0x5BD1E995
        for unit in chain.units:
            norm_fields, norm_pointers, norm_settings = self._encode_norm(unit.norm)
            term = chain.term if unit is chain.units[-1] else -1
            dropout = self.dropout if unit.kind == IDENTITY else 0.0
            mixers = unit.mixer if isinstance(unit.mixer, tuple) else [unit.mixer]
            first_output = 0
            for half, mixer in enumerate(mixers):  # the second half of a `Halve` starts one pixel further in
                outputs = channels if mixer is None else mixer.shape[0]
                geometry = (unit.kind, unit.kernel, unit.stride, unit.padding - half, unit.dilation, unit.rectifies)
                sizes = (height, width, inputs, outputs, first_output)
                wiring = (source, term, self.index(unit.filter), self.index(mixer), *norm_fields)
                self.records.append(
                    _RECORD.pack(*geometry, *sizes, *wiring, self.kept, seed, *norm_pointers, *norm_settings, dropout)
                )
                self.kept += _whole_lines(2 * outputs)
                if unit.kind == SEPARABLE:
                    self.kept += _whole_lines(math.ceil(batch * down * across * outputs * self.dtype.itemsize / 4))
                first_output += outputs
            source = 0  # the next unit reads this one's output
            inputs = channels
            height, width = down, across

    def _encode_norm(self, norm: Any) -> tuple[tuple, tuple, tuple]:
        """Return a record's (gamma, beta, norm), its pointers to the running statistics, and its (momentum, eps)."""
        if norm is None:
            return (0, 0, _NO_NORM), (0, 0, 0), (0.0, 0.0)
        parameters, buffers = norm._parameters, norm._buffers  # quicker than a module's attributes
        mean, variance = buffers["running_mean"], buffers["running_var"]
        self.buffers += (mean, variance)
        return (
            (self.index(parameters["weight"]), self.index(parameters["bias"]), _BATCH if norm.training else _RUNNING),
            (mean.data_ptr(), variance.data_ptr(), buffers["num_batches_tracked"].data_ptr()),
            (norm.momentum, norm.eps),
        )


def _whole_lines(floats: int) -> int:
    """Round a count of floats up to whole cache lines."""
    return floats + -floats % 16


class _Plan(NamedTuple):
    records: bytes
    units: int
    kept: int
    shape: Shape
    dtype: torch.dtype

    def like_output(self) -> Tensor:
        return empty(*self.shape, dtype=self.dtype)

    def sizes(self) -> tuple[int, ...]:
        return self.dtype == torch.bfloat16, is_in_pairs(self.dtype), self.units, *self.shape


def _table(tensors: Sequence[Tensor | None]) -> array.array:
    return array.array("Q", [0, *map(address, tensors)])


class _Mixture(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, weights: Tensor, *tensors: Tensor) -> Tensor:
        y = plan.like_output().zero_()
        kept = weights.new_empty(plan.kept)
        inputs = (plan.records, _table(tensors), weights, kept, plan.like_output(), None, y)
        call("mixture", *inputs, None, None, *plan.sizes())
        ctx.plan = plan
        ctx.kernels = instruction_set()
        ctx.save_for_backward(weights, kept, *tensors)
        return y

    @staticmethod
    @kernel_backward
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        plan = ctx.plan
        weights, kept, *tensors = ctx.saved_tensors
        needs_grad = zip((weights, *tensors), ctx.needs_input_grad[1:])
        dweights, *gradients = (torch.zeros_like(x) if needed else None for x, needed in needs_grad)
        spares = (plan.like_output(), plan.like_output())
        inputs = (plan.records, _table(tensors), weights, kept, *spares, channels_last(dy))
        call("mixture", *inputs, _table(gradients), dweights, *plan.sizes())
        return None, dweights, *gradients
