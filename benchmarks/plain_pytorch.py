"""The baseline of every speed figure: plain PyTorch in its fastest way on this machine, and the machine's peak."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from netcarve.engine import devices


class Way(NamedTuple):
    """A way to run a model, always in channels-last."""

    bfloat16: bool
    compiled: bool

    def __str__(self) -> str:
        return f"{'compiled' if self.compiled else 'eager'} {'bf16' if self.bfloat16 else 'fp32'}"

    def prepare(self, model: nn.Module, blocks: Iterable[nn.Module] | None = None) -> nn.Module:
        """Change a model to this way. With `blocks`, each of those is compiled by itself, and like ones only once."""
        model._apply(lambda x: x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x)
        if self.compiled:
            torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
            for block in [model] if blocks is None else blocks:
                block.compile(dynamic=False)
        return model

    def precision(self, device: str = "cpu") -> torch.autocast:
        return torch.autocast(torch.device(device).type, torch.bfloat16, enabled=self.bfloat16)


def ways(device: str = "cpu") -> dict[str, Way]:
    """Return them by name. bfloat16 is left out where PyTorch has only scalar code for it."""
    has_bfloat16 = devices.pytorch_runs_bfloat16() if device == "cpu" else devices.has_bfloat16(torch.device(device))
    found = [Way(bfloat16, compiled) for compiled in (False, True) for bfloat16 in (False, True)]
    return {str(way): way for way in found if has_bfloat16 or not way.bfloat16}


def channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def peak(device: str = "cpu") -> float:
    """Return the most FLOP/s that PyTorch reaches, on a large matrix product or convolution, in either precision."""
    rates = []
    for dtype in {torch.bfloat16 if way.bfloat16 else torch.float32 for way in ways(device).values()}:
        matrix = torch.randn(2048, 2048, device=device).to(dtype)
        x, weight = (
            channels_last(torch.randn(size, device=device).to(dtype)) for size in ((32, 256, 30, 30), (256, 256, 3, 3))
        )
        for work in (lambda matrix=matrix: matrix @ matrix, lambda x=x, weight=weight: F.conv2d(x, weight)):
            times = []
            for _ in range(8):
                start = time.perf_counter()
                work().flatten()[0].item()  # waits for the device
                times.append(time.perf_counter() - start)
            rates.append(forward_flops(work) / min(times))
    return max(rates)


def forward_flops(work: Callable[[], object]) -> int:
    """Count the arithmetic of the convolutions and matrix products in their direct form. A step has thrice as much."""
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        work()
    return counter.get_total_flops()
