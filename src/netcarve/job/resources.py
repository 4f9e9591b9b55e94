"""Fits a run to the machine: its device, its data in memory, its memory plan and its real speed."""

import dataclasses
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from netcarve import kernels
from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Source, Split
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import read_source
from netcarve.engine import MemoryPlan, devices, host, plan_memory, processes
from netcarve.engine.forward import Forward
from netcarve.engine.memory import used_memory
from netcarve.engine.placement import to_channels_last
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.job.budget import Budget, Stopwatch
from netcarve.job.settings import DataFacts
from netcarve.kernels.views import lenient_views
from netcarve.methods.context import Context, Recipe
from netcarve.methods.training import Training, loss_for
from netcarve.models.catalogue import space_called
from netcarve.outputs import class_scores
from netcarve.units import format_bytes

log = logging.getLogger(__name__)
MOST_THREADS = 16  # networks of this size gain nothing from more
_LEAST_TO_TRAIN = 150_000_000  # beyond the idle process and the data
_LIBRARIES = 40_000_000  # code that is loaded only for evaluation and export
_RESIDENT_SHARE = 0.4  # of a card's memory, for the pictures


def own_cores() -> int:
    return max(1, host.cores() // processes.place()[1])


def choose_runtime(device: str, deterministic: bool) -> Runtime:
    chosen, passed_over = devices.usable(device)
    if (here := processes.place()[1]) > 1 and chosen.device.type != "cpu" and ":" in device:
        raise InputError(f"{here} processes cannot all use {device}. Give --device {chosen.device.type}.")
    if chosen.device.type == "meta":
        raise InputError("The meta device cannot train. Choose another with --device.")
    for card in passed_over:
        log.warning("Passed over %s, which %s.", card.device, card.problem)
    on_card = chosen.device.type != "cpu"
    return Runtime(
        device=str(chosen.device),
        precision="bf16" if on_card and devices.has_bfloat16(chosen.device) else "fp32",
        threads=min(own_cores(), torch.get_num_threads(), MOST_THREADS),
        kernels=kernels.instruction_set(),
        deterministic=deterministic,
    )


def load(data: Any, wanted: ReadOptions, runtime: Runtime, memory: int | None) -> Source:
    """Read the data: into memory, if that leaves enough to train in."""
    used, room = host.resident_memory(), devices.free_memory(torch.device("cpu"))
    if memory is not None and runtime.device == "cpu":
        if memory < used + _LEAST_TO_TRAIN:
            raise InputError(
                f"--memory {format_bytes(memory)} is too little: Python and PyTorch take {format_bytes(used)} "
                f"before any work. Allow at least {format_bytes(1.02 * (used + _LEAST_TO_TRAIN))}."
            )
        room = min(room, memory - used)
    threads = max(
        runtime.threads, min(host.cores(), MOST_THREADS) if runtime.processes > 1 else 1
    )  # one decodes for all
    return read_source(data, dataclasses.replace(wanted, max_bytes=room - _LEAST_TO_TRAIN // 2, threads=threads))


def feeds(splits: Sequence[Split], facts: DataFacts, runtime: Runtime, memory: int | None) -> list[Feed]:
    device = torch.device(runtime.device)
    room = min(devices.free_memory(device), memory or math.inf)
    resident = sum(map(len, splits)) * math.prod(facts.input_shape) <= _RESIDENT_SHARE * room
    return [Feed(split, device, facts.mean, facts.std, resident) for split in splits]


def plan(
    network: nn.Module, train: Feed, batch: int, runtime: Runtime, memory: int | None, reserve: int = 0
) -> MemoryPlan:
    """`reserve` is what the run needs besides one step of this network."""
    to_channels_last(network, train.device)
    if runtime.device == "cpu":  # a transformed filter is four times the filter, and each thread sums its own
        reserve += 4 * runtime.threads * max((p.nbytes for p in network.parameters() if p.ndim == 4), default=0)
    reserve += (
        4 * (batch - runtime.share(batch)) * math.prod(train.split.store.shape[1:])
    )  # the others' part of a batch
    if runtime.processes > 1:  # the message of the gradients
        reserve += sum(p.nbytes for p in network.parameters())
    # A heap that grew here would be refilled by training, and its pages never returned.
    with kernels.accelerated(network), host.keeping_memory(False):
        example, loss = train.plain(np.arange(2) % len(train)), loss_for(network)
        return plan_memory(
            network,
            example,
            runtime.share(batch),
            memory,
            loss,
            amp_mode=runtime.amp_mode,
            reserve=reserve + _LIBRARIES,
        )


def spare_memory(memory: MemoryPlan, runtime: Runtime, space: str = "") -> bool:
    """Whether the budget has room for a heap that fragments, which is the faster kind."""
    working = max(0, memory.peak - used_memory(torch.device("cpu")))
    # Fused cells ask for blocks of a few sizes, in the same order at every step, which leaves few holes.
    holes = (
        0.35
        if space_called(space).info.regular_steps and runtime.kernels != "plain" and runtime.precision == "fp32"
        else 2
    )
    return runtime.device != "cpu" or memory.peak + holes * working <= memory.budget


def measure_speed(
    network: nn.Module, train: Feed, batch: int, runtime: Runtime, memory: MemoryPlan, most: float
) -> float:
    """Pictures per second that one process trains, from a few steps of a throwaway network, in about `most` seconds."""
    steps, ends, batch = 12, [], runtime.share(batch)
    budget = Budget(Stopwatch(), steps, None, 0)
    context = Context(train, train, runtime, Recipe(batch, steps, Augmentation()), memory, 0, budget)
    training = Training(network, context)

    def after_step() -> None:
        devices.wait_for(train.device)
        ends.append(time.perf_counter())
        if len(ends) > 1 and ends[-1] - ends[0] > most:
            training.trainer.terminate()

    training.run(1, after_step)
    return batch / float(np.median(np.diff(ends)))


def seconds_per_pass(network: nn.Module, train: Feed, size: int, runtime: Runtime, backward: bool) -> float:
    """Of a training pass over a batch or, without `backward`, of a plain network's evaluation of it."""
    (x, _), times = train.plain(np.arange(size) % len(train)), []
    to_channels_last(network, train.device).train(backward)
    precision = Forward(network, amp_mode=runtime.amp_mode if backward else None).precision(train.device)
    with (kernels.accelerated if backward else lenient_views)(network), torch.set_grad_enabled(backward):
        for _ in range(2):
            start = time.perf_counter()
            with precision:
                total = class_scores(network(x)).sum()
            if backward:
                total.backward()
            devices.wait_for(train.device)
            times.append(time.perf_counter() - start)
    return min(times)
