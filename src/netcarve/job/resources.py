"""Fits a run to the machine: its device, its data in memory, its memory plan and its real speed."""

import dataclasses
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from netcarve import kernels
from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Dataset, Source, Split, Wanted
from netcarve.data.sources import read_source
from netcarve.engine import MemoryPlan, devices, host, plan_memory
from netcarve.engine.memory import used_memory
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.job.budget import Budget, Stopwatch
from netcarve.job.settings import DataFacts
from netcarve.methods.context import Context, Recipe
from netcarve.methods.training import Training
from netcarve.models import elastic
from netcarve.models.scaling import Task, options_around
from netcarve.space.layers import Elastic
from netcarve.space.paths import activate, live_modules
from netcarve.units import format_bytes

log = logging.getLogger(__name__)
MOST_THREADS = 16  # networks of this size gain nothing from more
_LEAST_TO_TRAIN = 150_000_000  # beyond the idle process and the data
_LIBRARIES = 20_000_000  # code that is loaded only for evaluation and export
_RESIDENT_SHARE = 0.4  # of a card's memory, for the pictures


def choose_runtime(device: str, deterministic: bool) -> Runtime:
    chosen, passed_over = devices.usable(device)
    if chosen.device.type == "meta":
        raise InputError("The meta device cannot train. Choose another with --device.")
    for card in passed_over:
        log.warning("Passed over %s, which %s.", card.device, card.problem)
    on_card = chosen.device.type != "cpu"
    return Runtime(
        device=str(chosen.device),
        precision="bf16" if on_card and devices.has_bfloat16(chosen.device) else "fp32",
        threads=min(host.cores(), torch.get_num_threads(), MOST_THREADS),
        kernels=kernels.instruction_set(),
        deterministic=deterministic,
    )


def load(data: str, wanted: Wanted, runtime: Runtime, memory: int | None) -> Source:
    """Read the data, unless it would leave no memory to train in."""
    used, room = host.resident_memory(), host.free_memory()
    if memory is not None and runtime.device == "cpu":
        if memory < used + _LEAST_TO_TRAIN:
            raise InputError(
                f"--memory {format_bytes(memory)} is too little: Python and PyTorch take {format_bytes(used)} "
                f"before any work. Allow at least {format_bytes(1.02 * (used + _LEAST_TO_TRAIN))}, and the data's size."
            )
        room = min(room, memory - used)
    return read_source(data, dataclasses.replace(wanted, max_bytes=room - _LEAST_TO_TRAIN // 2), runtime.threads)


def feeds(data: Dataset, facts: DataFacts, runtime: Runtime, memory: int | None) -> tuple[Feed, Feed]:
    device = torch.device(runtime.device)
    room = min(devices.free_memory(device), memory or math.inf)
    resident = (len(data.train) + len(data.validation)) * math.prod(data.shape) <= _RESIDENT_SHARE * room

    def feed(split: Split) -> Feed:
        return Feed(split, device, facts.mean, facts.std, resident)

    return feed(data.train), feed(data.validation)


def plan(
    task: Task, paths: Sequence[Mapping[str, Any]], train: Feed, batch: int, runtime: Runtime, memory: int | None
) -> MemoryPlan:
    """Plan for the largest phase of a run that trains `paths`: the heaviest of them, in their supernet."""
    largest = max(paths, key=lambda path: elastic.activations(task.layout(path)))
    network = elastic.network(largest, task.input_shape, task.classes)
    network.to(train.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    reserve = _bytes_beside_activations(task, paths, runtime)
    # A heap that grew here would be refilled by training, and its pages never returned.
    with kernels.accelerated(network), host.keeping_memory(False):
        example = train.plain(np.arange(2))
        loss = nn.CrossEntropyLoss()
        return plan_memory(network, example, batch, memory, loss, amp_mode=runtime.amp_mode, reserve=reserve)


def _bytes_beside_activations(task: Task, paths: Sequence[Mapping[str, Any]], runtime: Runtime) -> int:
    """What `plan_memory` cannot see in one plain network: the supernet, and the kernels' scratch."""
    reserve = _LIBRARIES
    if len(paths) > 1:
        with torch.device("meta"):
            supernet = elastic.build(task.input_shape, task.classes, options_around(paths[0]))
        used: dict[nn.Parameter, int] = {}
        for path in paths:  # only these get gradients and momenta
            activate(supernet, path)
            used |= {p: p.nbytes for module in live_modules(supernet) for p in _own_parameters(module)}
        reserve += sum(p.nbytes for p in supernet.parameters()) + 2 * sum(used.values())
    if runtime.device == "cpu":  # a transformed filter is four times the filter, and each thread sums its own
        reserve += 4 * 4 * runtime.threads * max(layer.weights for path in paths for layer in task.layout(path))
    return reserve


def _own_parameters(module: nn.Module) -> Iterator[nn.Parameter]:
    return module.parameters(recurse=isinstance(module, Elastic))


def spare_memory(memory: MemoryPlan, runtime: Runtime) -> bool:
    """Whether the budget has room for a heap that fragments, which is the faster kind."""
    working = max(0, memory.peak - used_memory(torch.device("cpu")))
    return runtime.device != "cpu" or memory.peak + 2 * working <= memory.budget


def measure_speed(
    task: Task,
    architecture: Mapping[str, Any],
    train: Feed,
    batch: int,
    runtime: Runtime,
    memory: MemoryPlan,
    most: float,
) -> float:
    """Pictures per second of training, from a few steps of a throwaway network, in about `most` seconds."""
    steps, ends = 12, []
    budget = Budget(Stopwatch(), steps, None, 0)
    context = Context(train, train, runtime, Recipe(batch, steps, Augmentation()), memory, 0, budget)
    training = Training(elastic.network(architecture, task.input_shape, task.classes), context)

    def after_step() -> None:
        devices.wait_for(train.device)
        ends.append(time.perf_counter())
        if len(ends) > 1 and ends[-1] - ends[0] > most:
            training.trainer.terminate()

    training.run(1, after_step)
    return batch / float(np.median(np.diff(ends)))
