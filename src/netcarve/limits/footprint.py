"""Predicts the RAM and the flash that a network takes in LiteRT for Microcontrollers, from its blocks.

The constants are fitted to that interpreter on a 64-bit computer: see `benchmarks/footprint.py`.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from netcarve.space.blocks import CONVOLUTIONS, Block
from netcarve.units import format_count

_ALIGNMENT = 16
_FREE = ("input", "output", "relu", "folded_relu", "folded_norm")  # a ReLU joins the operation before it


class Footprint(NamedTuple):
    """The bytes of the tensor arena, and of the int8 file."""

    ram: float
    flash: float

    def __str__(self) -> str:
        return f"{format_count(self.ram, up=True)}B of RAM and {format_count(self.flash, up=True)}B of flash"


# What each thing adds to the arena beside the tensors, and to the file beside the weights.
_MODEL = Footprint(777, 1162)
_OPERATION = Footprint(171, 97)
_LAYER = Footprint(68, 176)  # more, for an operation with weights
_FILTER = Footprint(8, 12)
_BIAS = 4  # bytes
_ZERO_POINT = 8  # bytes of flash for each filter, once for all layers of one width


@dataclass
class _Tensor:
    shape: tuple[int, int, int]
    first: int  # the operations between which it is needed
    last: int

    @property
    def size(self) -> int:
        channels, height, width = self.shape
        return -(-channels * height * width // _ALIGNMENT) * _ALIGNMENT


class _Tally:
    """A network's operations, as the conversion would make them. Each reads the tensor of the one before."""

    def __init__(self, picture: Block) -> None:
        self.tensors = [_Tensor(picture[1:4], 0, 0)]
        self.filters: list[int] = []  # of each operation with weights
        self.weights = 0

    def add(self, shape: tuple[int, int, int], *others: _Tensor) -> None:
        now = len(self.tensors)
        for tensor in (self.tensors[-1], *others):
            tensor.last = now
        self.tensors.append(_Tensor(shape, now, now))

    def add_layer(self, shape: tuple[int, int, int], reads: int, filters: int) -> None:
        self.add(shape)
        self.filters.append(filters)
        self.weights += shape[0] * reads

    def add_convolution(self, block: Block, peak: int) -> None:
        """PyTorch pads an even side before a stride otherwise than LiteRT. That takes a copy, or a wider filter."""
        source = self.tensors[-1]
        channels, height, width = source.shape
        kernel = round((block.reads / block.inputs) ** 0.5)
        reads = block.reads
        if block.stride > 1 and kernel > 1 and (height % block.stride != 1 or width % block.stride != 1):
            if 2 * source.size > peak and block.stride == 2:
                reads = block.inputs * (kernel + 1) ** 2
            else:
                rows, columns = ((side - 1) * block.stride + kernel for side in (block.height, block.width))
                self.add((channels, max(rows, height), max(columns, width)))
        self.add_layer(block[1:4], reads, block.channels)

    def add_block(self, block: Block, peak: int) -> None:
        shape = block[1:4]
        if block.kind in CONVOLUTIONS:
            self.add_convolution(block, peak)
        elif block.kind == "product":
            self.add(self.tensors[-1].shape)  # which flattens it
            self.add_layer(shape, block.reads + _BIAS, filters=1)  # it has one scale
        elif block.kind == "max_pool" and block.reads == 3 * 3 and self.tensors[-1].shape[1] == 2 * block.height:
            self.add((block.channels, 2 * block.height + 1, 2 * block.width + 1))  # which pads it, as in a ResNet
            self.add(shape)
        elif block.kind == "norm":
            self.add_layer(shape, 1, block.channels)
        elif block.kind == "curve":  # as SiLU, which is a sigmoid and a product
            self.add(shape)
            self.add(shape, self.tensors[-2])
        elif block.kind == "sum":  # blocks do not say where a skip comes from
            self.add(shape, *[tensor for tensor in self.tensors[:-1] if tensor.shape == shape][-1:])
        else:
            self.add(shape)


def _planned_bytes(tensors: list[_Tensor]) -> int:
    """Place the tensors as the runtime does: the largest first, each in the lowest gap that is free while it lives."""
    placed: list[tuple[int, int, _Tensor]] = []
    for tensor in sorted(tensors, key=lambda tensor: (tensor.size, tensor.first), reverse=True):
        size, offset = tensor.size, 0
        taken = [
            (start, end) for start, end, other in placed if other.first <= tensor.last and tensor.first <= other.last
        ]
        for start, end in sorted(taken):
            if start - offset >= size:
                break
            offset = max(offset, end)
        placed.append((offset, offset + size, tensor))
    return max(end for _, end, _ in placed)


@functools.lru_cache(4096)
def _predict(blocks: tuple[Block, ...]) -> Footprint:
    picture = blocks[0]
    steps = [block for block in blocks if block.kind not in _FREE]
    sizes = [block.channels * block.height * block.width for block in (picture, picture, *steps)]
    peak = max(map(sum, itertools.pairwise(sizes)))
    tally = _Tally(picture)
    for block in (picture._replace(kind="norm"), *steps):  # the first normalises the picture
        tally.add_block(block, peak)

    counts = [(_MODEL, 1), (_OPERATION, len(tally.tensors) - 1), (_LAYER, len(tally.filters))]
    counts.append((_FILTER, sum(tally.filters)))
    return Footprint(
        ram=_planned_bytes(tally.tensors) + sum(count * each.ram for each, count in counts),
        flash=tally.weights + _ZERO_POINT * sum(set(tally.filters)) + sum(count * each.flash for each, count in counts),
    )


def predict(blocks: Sequence[Block]) -> Footprint:
    """Return the footprint of a chain of blocks with skips. That of a network with other branches is only rough."""
    return _predict(tuple(blocks))
