"""The batch-1 latency of a network, in the runtime that it will be deployed in."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from netcarve.export.onnx_file import to_onnx
from netcarve.latency import timing
from netcarve.latency.timing import Run

RUNTIMES = ("onnxruntime", "torch")
_ROUND = 0.02  # seconds


class Deployment(NamedTuple):
    runtime: str = RUNTIMES[0]
    threads: int = 1

    def __str__(self) -> str:
        name = "PyTorch" if self.runtime == "torch" else "ONNX Runtime"
        return f"{name} on {'one CPU thread' if self.threads == 1 else f'{self.threads} CPU threads'}"

    def loaded(self, network: nn.Module, input_shape: Sequence[int]) -> Run:
        if self.runtime != "torch":
            return timing.one_picture(to_onnx(network, input_shape), self.threads)
        x, network = torch.rand(1, *input_shape, generator=torch.Generator().manual_seed(0)), network.eval()
        return lambda: network(x)

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with torch.no_grad():
                yield
        finally:
            torch.set_num_threads(before)

    def latency_ms(self, run: Run, seconds: float = 0.1, limit: float | None = None) -> float:
        """The least of the medians of short rounds, since other work only ever adds time.

        While that is over `limit`, it measures for up to five times as long, in case a busy spell passes.
        """
        least, start = float("inf"), time.perf_counter()
        with self.applied():
            while time.perf_counter() - start < seconds * (5 if limit and least > limit else 1):
                least = min(least, timing.median_ms(run, _ROUND))
        return float(f"{least:.4g}")
