"""Predicts a network's latency from its blocks, by rates that were fitted to one machine's measurements."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from netcarve.space.blocks import CONVOLUTIONS, Block

_CACHES = (100_000, 1_000_000)  # weights, beyond which they come from a slower level of memory


def _padded(count: int, step: int) -> int:
    return count + -count % step


@functools.lru_cache(20_000)
def _work_of(block: Block, lanes: int) -> dict[str, float]:
    """A runtime keeps channels in groups of `lanes`, and falls back to slower code where they do not divide."""
    kind, channels, pixels = block.kind, _padded(block.channels, lanes), block.height * block.width
    if kind in CONVOLUTIONS:
        reads = block.reads
        if kind != "depthwise" and block.inputs < max(lanes, 4):
            kind = "stem"
        elif (block.channels if kind == "depthwise" else block.inputs) % 4 and lanes > 1:
            kind = "ragged_depthwise" if kind == "depthwise" else "ragged"
        elif kind != "depthwise":
            reads = reads // block.inputs * _padded(block.inputs, lanes)
        weights = channels * reads
        amounts = {"macs": weights * pixels, "weights": weights, "values": channels * pixels}
        amounts["edges"] = weights * block.height  # the ends of each row take a slower path
        amounts["loads"] = _padded(channels, 4 * lanes) * reads * pixels  # four groups share each load of the input
        amounts["inputs"] = block.inputs * pixels * block.stride**2
    else:
        if kind.endswith("pool") and block.channels % lanes:
            kind = f"ragged_{kind}"
        elif kind == "input" and block.channels < lanes:
            kind, channels = "picture", block.channels
        amounts = {"values": channels * pixels}
        if block.reads > 1:
            amounts["reads"] = channels * pixels * block.reads
    return {f"{kind}.calls": 1, **{f"{kind}.{name}": amount for name, amount in amounts.items()}}


def _spilled(blocks: Iterable[Block]) -> dict[str, float]:
    weights = sum(block.channels * block.reads for block in blocks if block.inputs)
    return {f"weights.over{size}": max(0, weights - size) for size in _CACHES}


def work(blocks: list[Block], lanes: int) -> Counter[str]:
    """The amounts that latency is a weighted sum of."""
    total: Counter[str] = Counter(_spilled(blocks))
    for block in blocks:
        total.update(_work_of(block, lanes))
    return total


@dataclass(frozen=True)
class Predictor:
    lanes: int
    rates: dict[str, float]  # milliseconds for each unit of work
    headroom: float  # the share of a limit that a prediction may fill
    scale: float = 1.0  # by which a network like those of the run was slower than its prediction

    @functools.cached_property
    def _known(self) -> dict[Block, float]:
        return {}

    def _time(self, amounts: dict[str, float]) -> float:
        return sum(self.rates.get(name, 0.0) * amount for name, amount in amounts.items())

    def __call__(self, blocks: list[Block]) -> float:
        """In milliseconds."""
        known = self._known
        for block in blocks:
            if block not in known:
                known[block] = self._time(_work_of(block, self.lanes))
        return self.scale * (sum(map(known.__getitem__, blocks)) + self._time(_spilled(blocks)))
