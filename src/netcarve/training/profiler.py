"""Measures what a network needs of this machine: its memory plan and its real speed."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from netcarve import kernels
from netcarve.data.batches import Feed
from netcarve.engine import MemoryPlan, devices, host, plan_memory
from netcarve.engine.forward import autocast
from netcarve.engine.placement import to_training_layout
from netcarve.engine.runtime import Runtime
from netcarve.kernels.views import lenient_views
from netcarve.outputs import class_scores
from netcarve.tasks import Task
from netcarve.training.clock import Budget, Stopwatch
from netcarve.training.context import Context
from netcarve.training.muon import Muon
from netcarve.training.recipe import Recipe
from netcarve.training.trainer import Trainer, loss_for

_LIBRARY_BYTES = 40_000_000  # code that is loaded only for evaluation and export
_MOST_STEPS = 12  # of a measurement of speed


def weight_bytes(network: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in network.parameters())


@dataclass(frozen=True)
class Profiler:
    """Tries throwaway networks on the run's own pictures and device."""

    train: Feed
    task: Task
    runtime: Runtime

    def plan_memory(self, network: nn.Module, batch_size: int, most: int | None, extra: int = 0) -> MemoryPlan:
        """Return the fastest way to train a network within `most` bytes, of which other things need `extra`."""
        runtime = self.runtime
        own_pictures = runtime.share(batch_size)
        to_training_layout(network, self.train.device)
        reserve = extra + _LIBRARY_BYTES
        if runtime.device == "cpu":  # a Winograd filter is four times the filter, and each thread sums its own
            reserve += 4 * runtime.threads * max((p.nbytes for p in network.parameters() if p.ndim == 4), default=0)
        if runtime.processes > 1:  # the message that carries the gradients
            reserve += weight_bytes(network)
        # A heap that grew here would be refilled by training, and its pages never returned.
        with kernels.accelerated(network), runtime.products(), host.keeping_memory(False):
            example = self.train.plain(np.arange(2) % len(self.train))
            loss = loss_for(network, self.task)
            options: dict[str, Any] = {"amp_mode": runtime.amp_mode, "reserve": reserve}
            optimizer = Muon(network)  # like every recipe's, it needs no copy to skip an update
            return plan_memory(network, example, own_pictures, most, loss, optimizer=optimizer, **options)

    def training_speed(self, network: nn.Module, batch_size: int, memory: MemoryPlan, seconds: float) -> float:
        """Return the pictures that one process trains in a second, measured over a few steps or `seconds`."""
        recipe = Recipe(self.runtime.share(batch_size), _MOST_STEPS)
        clock = Budget(Stopwatch(), _MOST_STEPS)
        trainer = Trainer(network, Context(self.train, self.train, self.task, self.runtime, recipe, memory, 0, clock))
        ends: list[float] = []

        def note_time() -> None:
            devices.wait_for(self.train.device)
            ends.append(time.perf_counter())

        with self.runtime.products():
            trainer.train(lambda: len(ends) == _MOST_STEPS or ends[-1] - ends[0] > seconds, after_step=note_time)
        return recipe.batch_size / float(np.median(np.diff(ends)))

    def seconds_per_picture(self, network: nn.Module, batch_size: int, backward: bool) -> float:
        """Time a forward and backward pass with the kernels or, without `backward`, a plain network's inference."""
        device = self.train.device
        x, _ = self.train.plain(np.arange(batch_size) % len(self.train))
        to_training_layout(network, device).train(backward)
        precision = autocast(self.runtime.amp_mode if backward else None, device)
        routing = kernels.accelerated if backward else lenient_views
        times = []
        with routing(network), self.runtime.products(), torch.set_grad_enabled(backward):
            for _ in range(2):
                start = time.perf_counter()
                with precision:
                    total = class_scores(network(x)).sum()
                if backward:
                    total.backward()
                devices.wait_for(device)
                times.append(time.perf_counter() - start)
        return min(times) / batch_size
