"""Fits a run to the machine: its device, and its data in memory."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from netcarve import kernels
from netcarve.data.batches import Feed
from netcarve.data.dataset import Dataset, Source, Split, joined
from netcarve.data.pool import Pool
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import read_source
from netcarve.engine import MemoryPlan, devices, host, processes
from netcarve.engine.memory import used_memory
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.job.settings import DataFacts
from netcarve.models.catalogue import space_called
from netcarve.units import format_bytes

log = logging.getLogger(__name__)
_MOST_THREADS = 16  # networks of this size gain nothing from more
_LEAST_BYTES_TO_TRAIN = 150_000_000  # beyond the idle process and the data
_RESIDENT_SHARE = 0.4  # of a card's memory, for the pictures


def own_cores() -> int:
    _, local_processes = processes.place()
    return max(1, host.cores() // local_processes)


def choose_runtime(device: str, deterministic: bool) -> Runtime:
    chosen, passed_over = devices.usable(device)
    on_card = chosen.device.type != "cpu"
    _, local_processes = processes.place()
    if local_processes > 1 and on_card and ":" in device:
        raise InputError(f"{local_processes} processes cannot all use {device}. Give --device {chosen.device.type}.")
    if chosen.device.type == "meta":
        raise InputError("The meta device cannot train. Choose another with --device.")
    for card in passed_over:
        log.warning("Passed over %s, which %s.", card.device, card.problem)
    runtime = Runtime(
        device=str(chosen.device),
        precision="bf16" if on_card and devices.has_bfloat16(chosen.device) else "fp32",
        threads=min(own_cores(), torch.get_num_threads(), _MOST_THREADS),
        kernels=kernels.instruction_set(),
        deterministic=deterministic,
    )
    return runtime.in_plain_form() if chosen.device.type == "mps" else runtime  # see kernels/layout.py


def room_for_data(runtime: Runtime, memory: int | None) -> int:
    """Return the bytes that reading may use, or refuse a limit that leaves nothing to train in."""
    used = host.resident_memory()
    room = devices.free_memory(torch.device("cpu"))
    if memory is not None and runtime.device == "cpu":
        if memory < used + _LEAST_BYTES_TO_TRAIN:
            raise InputError(
                f"--memory {format_bytes(memory)} is too little: Python and PyTorch take {format_bytes(used)} "
                f"before any work. Allow at least {format_bytes(1.02 * (used + _LEAST_BYTES_TO_TRAIN))}."
            )
        room = min(room, memory - used)
    return room - _LEAST_BYTES_TO_TRAIN // 2


def load(data: Any, options: ReadOptions, runtime: Runtime, memory: int | None) -> Source:
    """Read the data: into memory, if that leaves enough to train in."""
    threads = runtime.threads
    if runtime.processes > 1:  # one process decodes for all
        threads = max(threads, min(host.cores(), _MOST_THREADS))
    return read_source(data, replace(options, max_bytes=room_for_data(runtime, memory), threads=threads))


def feeds(splits: Sequence[Split], facts: DataFacts, runtime: Runtime, memory: int | None) -> list[Feed]:
    """Return a feed of each split. The pictures stay on the device if they all fit there with ease."""
    device = torch.device(runtime.device)
    room = min(devices.free_memory(device), memory or math.inf)
    resident = sum(map(len, splits)) * math.prod(facts.input_shape) <= _RESIDENT_SHARE * room
    return [Feed(split, device, facts.mean, facts.std, resident) for split in splits]


def pool(data: Dataset, facts: DataFacts, runtime: Runtime, memory: int | None) -> Pool:
    """Return every picture but the test's, in one feed."""
    # The groups of the data's own validation split were found with the test pictures, which must decide nothing.
    validation = data.validation if "validation" in data.set_aside else replace(data.validation, groups=None)
    splits = [data.train, validation, *([data.unlabelled] if data.unlabelled else [])]
    (feed,) = feeds([joined(*splits)], facts, runtime, memory)
    return Pool(feed, len(data.train), len(data.validation), facts.metric == "balanced")


def has_spare_memory(memory: MemoryPlan, runtime: Runtime, space: str) -> bool:
    """Return whether the budget has room for a heap that fragments, which is the faster kind."""
    if runtime.device != "cpu":
        return True
    working = max(0, memory.peak - used_memory(torch.device("cpu")))
    # Fused cells ask for blocks of a few sizes, in the same order at every step, which leaves few holes.
    is_regular = space_called(space).info.regular_steps and runtime.kernels != "plain"
    holes = 0.35 if is_regular else 2
    return memory.peak + holes * working <= memory.budget
