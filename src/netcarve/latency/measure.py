"""The batch-1 latency of a network, in the runtime that it will be deployed in."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from netcarve.export.targets.base import TimedCall
from netcarve.export.targets.catalogue import RUNTIME_TARGETS
from netcarve.kernels import layout
from netcarve.latency import timing

RUNTIMES = tuple(RUNTIME_TARGETS)
_ROUND_SECONDS = 0.02
_PATIENCE = 5  # a measurement that is over its limit goes on this many times as long, in case a busy spell passes


class Latency(NamedTuple):
    """The milliseconds that one picture takes, from the medians of several short rounds.

    Attributes:
        best: The least of them. Limits apply to this, since other work on the machine only ever adds time.
        typical: Their median, which includes what else the machine was doing.
    """

    best: float
    typical: float


class Deployment(NamedTuple):
    """The runtime that a model will be deployed in, and the CPU threads that it will have."""

    runtime: str = RUNTIMES[0]
    threads: int = 1

    def __str__(self) -> str:
        return f"{RUNTIME_TARGETS[self.runtime].runtime} on {cpu_threads(self.threads)}"

    def timed_call(self, network: nn.Module, input_shape: Sequence[int]) -> TimedCall:
        """Return a call that runs the network on one picture. The network is left in eval mode."""
        target = RUNTIME_TARGETS[self.runtime]()
        return target.timed_network(network, input_shape, self.threads)

    def measure(
        self, network: nn.Module, input_shape: Sequence[int], seconds: float, limit: float | None = None
    ) -> float:
        """Return the network's best latency in milliseconds. `seconds` and `limit` are those of `latency`."""
        return latency(self.timed_call(network, input_shape), self.threads, seconds, limit).best


def cpu_threads(count: int) -> str:
    return "one CPU thread" if count == 1 else f"{count} CPU threads"


def latency(call: TimedCall, threads: int, seconds: float, limit: float | None = None) -> Latency:
    """Time `call` in short rounds for `seconds`, or for longer while its best is over `limit` milliseconds."""
    medians = []
    start = time.perf_counter()
    with inference(threads):
        while True:
            medians.append(timing.median_ms(call, _ROUND_SECONDS))
            duration = _PATIENCE * seconds if limit and min(medians) > limit else seconds
            if time.perf_counter() - start >= duration:
                return Latency(best=float(f"{min(medians):.4g}"), typical=float(f"{statistics.median(medians):.4g}"))


@contextmanager
def inference(threads: int) -> Iterator[None]:
    """Run PyTorch as a deployed model would: on this many threads, and without gradients."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.no_grad(), layout.unwatched():
            yield
    finally:
        torch.set_num_threads(before)
