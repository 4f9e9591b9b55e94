"""Takes a run from its request, or its last checkpoint, to a finished folder."""

import dataclasses
import os
from contextlib import ExitStack
from typing import Any

import torch

from netcarve import kernels
from netcarve.data.batches import Feed
from netcarve.data.dataset import Dataset, Wanted, fingerprint
from netcarve.data.sources import locate
from netcarve.engine import MemoryPlan, devices, host
from netcarve.engine.runtime import Runtime, seed_torch
from netcarve.errors import InputError, OutOfMemory, StorageError
from netcarve.job import resources
from netcarve.job.budget import Budget, Stopwatch
from netcarve.job.delivery import deliver
from netcarve.job.folder import RunFolder
from netcarve.job.interrupts import deferred_stop
from netcarve.job.journal import Journal, Listener
from netcarve.job.paper_log import PaperLog
from netcarve.job.plans import Planner, planner_for
from netcarve.job.request import Request
from netcarve.job.run import Run
from netcarve.job.settings import DataFacts, Settings, versions
from netcarve.job.supervisor import RunSupervisor
from netcarve.methods.context import Context
from netcarve.units import parse_bytes


class Job:
    def __init__(self, listener: Listener | None, audit: bool = False, started: float | None = None) -> None:
        """`started` is the `time.monotonic()` from which a time budget counts; by default, now."""
        self.stopwatch, self.audit = Stopwatch(started), audit
        self.journal = Journal(self.stopwatch, listener)

    def start(self, request: Request, out: str | os.PathLike[str] | None, resume: str | None, overwrite: bool) -> Run:
        if resume not in (None, "auto") or (resume and overwrite):
            raise InputError("--resume takes only the value auto, and does not go with --overwrite.")
        planner = planner_for(request)
        folder = RunFolder.for_data(request.data, not (resume or overwrite)) if out is None else RunFolder(out)
        folder.will_log = request.paper
        if resume and folder.started:
            _require_same(Settings.load(folder.settings).request, request, folder)
            return self.resume(folder, request.device, request.memory, request.data, request.objects)
        with ExitStack() as stack:
            stack.enter_context(self.journal.catching_warnings())
            if early := folder.started:
                stack.enter_context(folder.locked())
            folder.require_free(overwrite)
            runtime = planner.runtime()
            stack.enter_context(runtime.applied())
            data, facts = self._load(planner, planner.wanted(), runtime)
            feeds = resources.feeds((data.train, data.validation), facts, runtime, request.memory)
            settings = planner.settings(data, facts, feeds[0], runtime, self.stopwatch)
            # Only now, with nothing left to refuse, is anything written or removed.
            if not early:
                stack.enter_context(folder.locked())
            folder.require_free(overwrite)
            folder.clear()
            settings.save(folder.settings)
            return self._carry_out(folder, planner, settings, data, feeds)

    def resume(
        self,
        folder: RunFolder,
        device: str | None = None,
        memory: Any = None,
        data_path: Any = None,
        objects: Any = None,
    ) -> Run:
        folder.require_started()
        if folder.finished:
            return self._announce(folder)
        with self.journal.catching_warnings(), folder.locked():
            settings = Settings.load(folder.settings)
            memory = settings.request.memory if memory is None else parse_bytes(memory, "--memory")
            request = dataclasses.replace(
                settings.request, data=locate(data_path or settings.request.data), memory=memory, objects=objects or {}
            )
            runtime, planner = self._runtime_for(settings, device), planner_for(request)
            with runtime.applied():
                channels, height, width = settings.data.input_shape
                data, facts = self._load(planner, Wanted((height, width), channels), runtime)
                if facts.fingerprint != settings.data.fingerprint:
                    raise InputError(
                        f"The data in {request.data} has changed since the run in {folder} began. Put it back "
                        "as it was, give its new place with --data, or start a new run."
                    )
                feeds = resources.feeds((data.train, data.validation), settings.data, runtime, memory)
                same_limit = memory == settings.request.memory
                settings = dataclasses.replace(settings, request=request, runtime=runtime)
                pairs = zip(settings.plans, planner.plans(settings, feeds[0]))
                settings = settings.planned([self._replanned(stored, plan, same_limit) for stored, plan in pairs])
                settings.save(folder.settings)
                return self._carry_out(folder, planner, settings, data, feeds)

    def _replanned(self, stored: MemoryPlan, plan: MemoryPlan, same_limit: bool) -> MemoryPlan:
        if plan.micro_batch >= stored.micro_batch and same_limit:
            # The pieces decide the batch-norm statistics, so they stay unless they must change.
            return dataclasses.replace(stored, recompute=stored.recompute or plan.recompute, budget=plan.budget)
        if plan.micro_batch != stored.micro_batch:
            self._warn_inexact(f"a micro-batch of {plan.micro_batch}, not {stored.micro_batch}")
        return plan

    def _runtime_for(self, settings: Settings, device: str | None) -> Runtime:
        """The stored runtime, as far as this machine has it."""
        stored = settings.runtime
        here = resources.choose_runtime(device or settings.request.device, stored.deterministic)
        kind = torch.device(stored.device).type
        if kind == "cpu" and device in (None, "auto"):
            here = dataclasses.replace(here, device="cpu")
        runtime = here
        if torch.device(here.device).type == kind:
            with kernels.using(stored.kernels):
                same_kernels = kernels.instruction_set() == stored.kernels
            runtime = dataclasses.replace(
                here,
                precision=stored.precision if devices.has_bfloat16(torch.device(here.device)) else "fp32",
                threads=min(stored.threads, host.cores()),
                kernels=stored.kernels if same_kernels else here.kernels,
            )
        before, now = vars(stored) | settings.versions, vars(runtime) | versions()
        if changes := [f"{key} {now[key]}, not {before.get(key)}" for key in now if now[key] != before.get(key)]:
            self._warn_inexact("; ".join(changes))
        return runtime

    def _warn_inexact(self, change: str) -> None:
        self.journal.warn(f"Resumed with {change}, so the weights may differ from those of an unbroken run.")

    def _load(self, planner: Planner, wanted: Wanted, runtime: Runtime) -> tuple[Dataset, DataFacts]:
        request = planner.request
        self.journal.emit("phase", phase="load")
        with host.keeping_memory(False):
            source = resources.load(request.data, wanted, runtime, request.memory)
            data = planner.split_for(source, request)
            shape, classes = list(data.shape), list(data.classes)
            return data, DataFacts(
                source.layout, fingerprint(source), shape, classes, data.samples, *planner.statistics(data)
            )

    def _carry_out(
        self, folder: RunFolder, planner: Planner, settings: Settings, data: Dataset, feeds: list[Feed]
    ) -> Run:
        journal, runtime, recipe = self.journal, settings.runtime, settings.recipe
        budget = Budget(self.stopwatch, recipe.steps, settings.seconds, settings.reserve)
        way_back = f"Carry on with `netcarve resume {folder.quoted}`."
        try:
            with (
                deferred_stop() as stop,
                host.keeping_memory(
                    all(resources.spare_memory(plan, runtime, settings.space) for plan in settings.plans)
                ),
            ):
                journal.open(folder.events, PaperLog(folder, settings) if settings.request.paper else None)
                journal.emit("settings", folder=str(folder), **_summary(settings))
                for warning in settings.warnings:
                    journal.warn(warning)
                supervisor = RunSupervisor(folder, journal, budget, stop, self.audit)
                (train, validation), seed = feeds, settings.request.seed
                context = Context(
                    train, validation, runtime, recipe, settings.memory, seed, budget, supervisor, settings.stage_memory
                )
                seed_torch(seed, train.device)
                supervisor.take_charge(work := planner.work(settings, context, data))
                try:
                    network = work.run()
                except OutOfMemory:
                    supervisor.save()
                    raise
                deliver(folder, settings, data, work, network, journal)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"Interrupted. {way_back}") from None
        except (OutOfMemory, StorageError) as error:
            raise type(error)(f"{error} The run is safe. {way_back}") from error
        return self._announce(folder)

    def _announce(self, folder: RunFolder) -> Run:
        self.journal.show("result", run=(run := Run(folder.path)))
        return run


def _summary(settings: Settings) -> dict[str, Any]:
    data, recipe = settings.data, settings.recipe
    return {
        "data": {
            "layout": data.layout,
            "input_shape": data.input_shape,
            "classes": len(data.classes),
            "samples": data.samples,
        },
        "runtime": vars(settings.runtime),
        "limits": str(settings.limits),
        "time": settings.seconds,
        "epochs": settings.request.epochs,
        "batch_size": recipe.batch_size,
        "augmentation": str(recipe.augmentation),
        "memory": str(settings.heaviest),
        "method": settings.method,
        "space": settings.space,
        "notes": settings.notes,
    }


def _require_same(stored: Request, asked: Request, folder: RunFolder) -> None:
    """Device and memory belong to the node, and the data is known by its content once it is read."""
    for name, value in vars(asked).items():
        exempt = name in ("device", "memory", "objects") or (name == "data" and not folder.finished)
        if not exempt and value != getattr(stored, name):
            raise InputError(
                f"The run in {folder} has {name} {getattr(stored, name)}, and this command has {value}. "
                "Repeat its command exactly, or choose another --out."
            )
