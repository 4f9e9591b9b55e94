"""Batch-1 latency in PyTorch."""

import statistics
import time
from collections.abc import Sequence

import torch
from torch import nn

SECONDS, FEWEST = 0.1, 3


def torch_latency_ms(model: nn.Module, input_shape: Sequence[int]) -> float:
    """The median time for one picture, on one CPU thread."""
    x, threads = torch.zeros(1, *input_shape), torch.get_num_threads()
    times: list[float] = []
    torch.set_num_threads(1)
    try:
        with torch.no_grad():
            model(x)
            while len(times) < FEWEST or sum(times) < SECONDS:
                start = time.perf_counter()
                model(x)
                times.append(time.perf_counter() - start)
    finally:
        torch.set_num_threads(threads)
    return round(1000 * statistics.median(times), 3)
