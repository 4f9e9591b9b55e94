"""Lets the device really run out of memory, and holds the memory plan to what a step really takes."""

import copy
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.engine import create_supervised_trainer, host, plan_memory
from netcarve.engine.memory import used_memory
from netcarve.job.commands.check.base import Bench, Check, Outcome
from netcarve.units import format_bytes

_ROOM = 400_000_000  # a whole step takes more than twice as much
_PICTURES, _SIDE, _WIDTH = 128, 128, 8
_SAME_UPDATE = 0.01


def checks(bench: Bench) -> Iterator[Check]:
    yield "memory plan", functools.partial(_plan_holds, bench)  # first, as in a run: a failure fragments the heap
    yield "out of memory", functools.partial(_recovers, bench)


def _problem(device: torch.device) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    """Return a network without batch norm, whose update is thus the same in pieces, and one batch."""
    blocks = (nn.Sequential(nn.Conv2d(_WIDTH, _WIDTH, 1), nn.Tanh()) for _ in range(14))
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(device)
    return model, (torch.randn(_PICTURES, _WIDTH, _SIDE, _SIDE), torch.randint(_WIDTH, (_PICTURES,)))


def _gradient(model: nn.Module, batch: Any, **options: Any) -> tuple[Tensor, dict[str, Any]]:
    """Take a step. Return its gradient, and the settings with which it fitted."""
    trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0), F.cross_entropy, **options)
    trainer.run([batch])
    gradients = [parameter.grad.flatten().cpu() for parameter in model.parameters() if parameter.grad is not None]
    return torch.cat(gradients), trainer.state_dict()["step"]["recovery"]


@contextmanager
def _limited(device: torch.device) -> Iterator[None]:
    """Make allocations fail beyond `_ROOM` more bytes than are in use."""
    host.release_memory()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        allowed = (torch.cuda.memory_reserved(device) + _ROOM) / torch.cuda.mem_get_info(device)[1]
        limit, before = functools.partial(torch.cuda.set_per_process_memory_fraction, device=device), 1.0
    elif device.type == "mps":
        torch.mps.empty_cache()
        allowed = (torch.mps.driver_allocated_memory() + _ROOM) / torch.mps.recommended_max_memory()
        limit, before = torch.mps.set_per_process_memory_fraction, 1.7  # type: ignore[assignment]
    else:
        process: Any = psutil.Process()
        before, most = process.rlimit(psutil.RLIMIT_AS)
        allowed = process.memory_info().vms + _ROOM

        def limit(size: float) -> None:  # type: ignore[misc]
            process.rlimit(psutil.RLIMIT_AS, (size, most))

    limit(allowed)
    try:
        yield
    finally:
        limit(before)


def _recovers(bench: Bench) -> Outcome:
    if bench.device.type not in ("cuda", "mps") and sys.platform != "linux":
        return Outcome(None, "this system cannot limit a process's memory", {})
    with bench.runtime.applied():
        model, batch = _problem(bench.device)
        expected, _ = _gradient(copy.deepcopy(model), batch, micro_batch=_PICTURES // 8)
        with _limited(bench.device):
            gradient, settings = _gradient(model, batch)
    error = float((gradient - expected).norm() / expected.norm())
    if not (settings["recompute"] or settings["micro_batch"]):
        return Outcome(None, "the limit on memory had no effect", settings)
    summary = f"recovered in pieces of {settings['micro_batch'] or _PICTURES}, with a gradient {error:.2%} off"
    return Outcome(error < _SAME_UPDATE, summary, settings | {"error": error})


def _plan_holds(bench: Bench) -> Outcome:
    device = bench.device
    with bench.runtime.applied(), host.keeping_memory(False):
        model, batch = _problem(device)
        host.release_memory()
        plan = plan_memory(model, batch, _PICTURES, used_memory(device) + _ROOM, F.cross_entropy)
        seen = []
        for layer in model.modules():
            layer.register_forward_hook(lambda *_: seen.append(used_memory(device)))
        for parameter in model.parameters():
            parameter.register_hook(lambda _: seen.append(used_memory(device)))
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        _gradient(model, batch, micro_batch=plan.micro_batch, recompute=plan.recompute)
    peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else max(seen)
    summary = f"{format_bytes(peak)} used, {format_bytes(plan.peak)} planned, {format_bytes(plan.budget)} allowed"
    return Outcome(peak <= plan.budget, summary, vars(plan) | {"measured": peak})
