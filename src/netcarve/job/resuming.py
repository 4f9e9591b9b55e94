"""Fits the settings of an interrupted run to the machine and the command that carry it on."""

from dataclasses import replace

import torch

from netcarve import kernels
from netcarve.engine import MemoryPlan, devices, processes
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.job import resources
from netcarve.job.folder import RunFolder
from netcarve.job.journal import Journal
from netcarve.job.request import ANY_BACKBONE, Request
from netcarve.job.settings import Settings, versions
from netcarve.methods.catalogue import AUTO, CARVE, TRANSFER
from netcarve.tasks.catalogue import DEFAULT_TASK
from netcarve.training.precision import Arithmetic

_MAY_CHANGE = ("device", "devices", "memory", "objects", "tensorboard", "parent")


def require_same_request(stored: Request, repeated: Request, folder: RunFolder) -> None:
    """Refuse a command that is not the run's own. An unfinished run's data is checked by its content instead."""
    for name, value in vars(repeated).items():
        may_change = name in _MAY_CHANGE or (name == "data" and not folder.finished)
        # A run with --pretrained may have been made in the space that `cuts` has succeeded.
        is_successor = name == "space" and (stored.space, value) == ("resnet", "cuts")
        is_any_backbone = name == "pretrained" and stored.space == "resnet" and value == ANY_BACKBONE
        # The command that now means the method auto used to mean `carve` or `transfer`.
        was_default = repeated.method == AUTO != stored.method and name in ("method", "space", "teacher")
        may_change = may_change or (was_default and stored.method in (CARVE, TRANSFER))
        may_change = may_change or (name == "task" and (stored.task, value) == ("classes", DEFAULT_TASK))
        if not (may_change or is_successor or is_any_backbone) and value != getattr(stored, name):
            raise InputError(
                f"The run in {folder} has {name} {getattr(stored, name)}, and this command has {value}. "
                f"Repeat its command exactly, or {'add --overwrite' if repeated.parent else 'choose another --out'}."
            )


def nearest_runtime(settings: Settings, device: str | None, process_count: int, journal: Journal) -> Runtime:
    """Return the stored runtime as far as this machine has it, and warn of what differs."""
    stored = settings.runtime
    stored_type = torch.device(stored.device).type
    runtime = resources.choose_runtime(device or settings.request.device, stored.deterministic)
    runtime = replace(runtime, processes=process_count)
    if stored_type == "cpu" and device in (None, "auto"):
        runtime = replace(runtime, device="cpu", contiguous=False)
    if torch.device(runtime.device).type == stored_type:
        runtime = replace(runtime, contiguous=runtime.contiguous or stored.contiguous)
        if runtime.processes == stored.processes:
            runtime = replace(runtime, threads=min(stored.threads, resources.own_cores()))
        with kernels.using(stored.kernels):
            if kernels.instruction_set() == stored.kernels:
                runtime = replace(runtime, kernels=stored.kernels)
        runtime = with_stored_arithmetic(stored, runtime)

    before = vars(stored) | settings.versions
    now = vars(runtime) | versions()
    local_rank, _ = processes.place()
    if local_rank:  # only the first process's card is stored
        before["device"] = now["device"]
    if changes := [f"{key} {now[key]}, not {before.get(key)}" for key in now if now[key] != before.get(key)]:
        _warn_inexact("; ".join(changes), journal)
    return runtime


def with_stored_arithmetic(stored: Runtime, runtime: Runtime) -> Runtime:
    """Return `runtime` with the precision that a run chose, if that was for the same kind of device."""
    is_same_kind = torch.device(stored.device).type == torch.device(runtime.device).type
    return _nearest_arithmetic(stored, runtime).applied_to(runtime) if is_same_kind else runtime


def _nearest_arithmetic(stored: Runtime, runtime: Runtime) -> Arithmetic:
    """Keep the stored precision, whatever is quickest here, unless this machine could only emulate it."""
    if runtime.device != "cpu":
        return Arithmetic(stored.precision if devices.has_bfloat16(torch.device(runtime.device)) else "fp32")
    if devices.pytorch_runs_bfloat16():
        return Arithmetic(stored.precision, stored.pytorch_products)
    has_lost_kernels = runtime.kernels == "plain" and stored.kernels != "plain"
    return Arithmetic("fp32" if has_lost_kernels else stored.precision)


def nearest_memory_plan(stored: MemoryPlan, fresh: MemoryPlan, is_same_budget: bool, journal: Journal) -> MemoryPlan:
    """Keep the stored micro-batch unless it must change, since it decides the batch norms' statistics."""
    if is_same_budget and fresh.micro_batch >= stored.micro_batch:
        return replace(stored, recompute=stored.recompute or fresh.recompute, budget=fresh.budget)
    if fresh.micro_batch != stored.micro_batch:
        _warn_inexact(f"a micro-batch of {fresh.micro_batch}, not {stored.micro_batch}", journal)
    return fresh


def _warn_inexact(change: str, journal: Journal) -> None:
    journal.warn(f"Resumed with {change}, so the weights may differ from those of an unbroken run.")
