"""Predicts a network's latency from its blocks, by rates that were fitted to one machine's measurements."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from netcarve.space.blocks import CONVOLUTIONS, Block

_CACHES = (100_000, 1_000_000)  # weights, beyond which they come from a slower level of memory


def _round_up(count: int, step: int) -> int:
    return count + -count % step


def _convolution_work(block: Block, lanes: int) -> tuple[str, dict[str, int]]:
    kind, reads = block.kind, block.reads
    if kind == "depthwise":
        if block.channels % 4 and lanes > 1:
            kind = "ragged_depthwise"
    elif block.inputs < max(lanes, 4):
        kind = "stem"
    elif block.inputs % 4 and lanes > 1:
        kind = "ragged"
    else:
        reads = reads // block.inputs * _round_up(block.inputs, lanes)
    channels = _round_up(block.channels, lanes)
    pixels = block.height * block.width
    weights = channels * reads
    return kind, {
        "macs": weights * pixels,
        "weights": weights,
        "values": channels * pixels,
        "edges": weights * block.height,  # the ends of each row take a slower path
        "loads": _round_up(channels, 4 * lanes) * reads * pixels,  # four groups share each load of the input
        "inputs": block.inputs * pixels * block.stride**2,
    }


def _other_work(block: Block, lanes: int) -> tuple[str, dict[str, int]]:
    kind = block.kind
    channels = _round_up(block.channels, lanes)
    if kind.endswith("pool") and block.channels % lanes:
        kind = f"ragged_{kind}"
    elif kind == "input" and block.channels < lanes:
        kind, channels = "picture", block.channels
    amounts = {"values": channels * block.height * block.width}
    if block.reads > 1:
        amounts["reads"] = amounts["values"] * block.reads
    return kind, amounts


@functools.lru_cache(20_000)
def _block_work(block: Block, lanes: int) -> dict[str, float]:
    # A runtime keeps channels in groups of `lanes`, and takes slower, "ragged" code where they do not divide.
    kind, amounts = _convolution_work(block, lanes) if block.kind in CONVOLUTIONS else _other_work(block, lanes)
    return {f"{kind}.calls": 1, **{f"{kind}.{name}": amount for name, amount in amounts.items()}}


def _weights_beyond_caches(blocks: Iterable[Block]) -> dict[str, float]:
    weights = sum(block.channels * block.reads for block in blocks if block.inputs)
    return {f"weights.over{size}": max(0, weights - size) for size in _CACHES}


def work(blocks: list[Block], lanes: int) -> Counter[str]:
    """Return the amounts that latency is a weighted sum of."""
    total: Counter[str] = Counter(_weights_beyond_caches(blocks))
    for block in blocks:
        total.update(_block_work(block, lanes))
    return total


@dataclass(frozen=True)
class Predictor:
    """Called with a network's blocks, it returns the milliseconds that one picture should take."""

    lanes: int  # the channels that the runtime works on at once
    rates: dict[str, float]  # milliseconds for each unit of work
    headroom: float  # the share of a limit that a prediction may fill
    scale: float = 1.0  # the measured time of one of the run's networks, divided by its predicted time

    @functools.cached_property
    def _block_times(self) -> dict[Block, float]:
        return {}

    def _time(self, amounts: dict[str, float]) -> float:
        return sum(self.rates.get(name, 0.0) * amount for name, amount in amounts.items())

    def __call__(self, blocks: list[Block]) -> float:
        times = self._block_times
        for block in blocks:
            if block not in times:
                times[block] = self._time(_block_work(block, self.lanes))
        return self.scale * (sum(map(times.__getitem__, blocks)) + self._time(_weights_beyond_caches(blocks)))
