"""Takes a run from its request, or its last checkpoint, to a finished folder."""

import dataclasses
import os
import socket
from contextlib import ExitStack, closing
from typing import Any

import torch

from netcarve import kernels
from netcarve.data.batches import Feed
from netcarve.data.dataset import Dataset, Shape, fingerprint
from netcarve.data.read_options import DataPreview, Progress, ReadOptions, paced
from netcarve.data.sources import locate
from netcarve.engine import MemoryPlan, devices, host, processes
from netcarve.engine.launch import launched
from netcarve.engine.runtime import Runtime, seed_torch
from netcarve.errors import InputError, OutOfMemory, ProcessLost, StorageError
from netcarve.job import gauge, resources
from netcarve.job.budget import Budget, Stopwatch
from netcarve.job.commands.report import write_report
from netcarve.job.delivery import deliver
from netcarve.job.folder import RunFolder
from netcarve.job.interrupts import deferred_stop
from netcarve.job.journal import Journal, Listener
from netcarve.job.paper_log import PaperLog
from netcarve.job.plans import Planner, planner_for
from netcarve.job.request import Request, live_objects
from netcarve.job.run import Run
from netcarve.job.settings import DataFacts, Settings, versions
from netcarve.job.sheets import draw_inputs
from netcarve.job.supervisor import RunSupervisor
from netcarve.job.tensorboard_log import TensorBoardLog
from netcarve.methods.context import Context
from netcarve.units import parse_bytes


class Job:
    """Every process of a run does all of this. The first alone plans, writes and shows."""

    def __init__(self, listener: Listener | None, audit: bool = False, started: float | None = None) -> None:
        """`started` is the `time.monotonic()` from which a time budget counts; by default, now."""
        self.stopwatch, self.audit = Stopwatch(started), audit
        self.journal = Journal(self.stopwatch, listener, processes.team().leads)

    def start(self, request: Request, out: str | os.PathLike[str] | None, resume: str | None, overwrite: bool) -> Run:
        if resume not in (None, "auto") or (resume and overwrite):
            raise InputError("--resume takes only the value auto, and does not go with --overwrite.")
        with launched(request.devices, lambda: Job(None).start(request, out, resume, overwrite)):
            folder, resumes = processes.team().first(lambda: _folder_for(request, out, resume, overwrite))
            if resumes:
                return self._resume(
                    folder, request.device, request.memory, request.objects.get("data", request.data), request.objects
                )
            with self.journal.catching_warnings():
                return self._begin(request, folder, overwrite)

    def _begin(self, request: Request, folder: RunFolder, overwrite: bool) -> Run:
        team = processes.team()
        with ExitStack() as stack:

            def claim(lock: bool) -> bool:
                if lock:
                    stack.enter_context(folder.locked())
                folder.require_free(overwrite)
                return lock

            def plan() -> Settings:
                if (
                    request.parent
                    and facts.fingerprint != Settings.load(RunFolder(request.parent).settings).data.fingerprint
                ):
                    raise InputError(
                        f"That is not the data that {request.parent} was made from. Give it as it was then."
                    )
                settings = planner.settings(data, facts, feeds[0], runtime, self.stopwatch)
                settings.notes[:0] = planner.notes
                claim(not locked)  # only now, with nothing left to refuse, is anything written or removed
                folder.clear()
                settings.save(folder.settings)
                draw_inputs(folder.inputs, data.train, settings.recipe.augmentation)
                return settings.stored

            planner = team.own(lambda: planner_for(request))
            locked = team.first(lambda: claim(folder.started))
            runtime = dataclasses.replace(team.own(planner.runtime), processes=team.size)
            stack.enter_context(runtime.applied())
            if request.max_latency and not request.parent:
                self.journal.emit("phase", phase="profile")
            planner.asked = team.first(lambda: gauge.asked_limits(request, self._progress()))
            planner, data, facts = self._load(planner, runtime)
            feeds = resources.feeds((data.train, data.validation), facts, runtime, request.memory)
            return self._carry_out(folder, planner, _as_here(team.first(plan), request, runtime), data, feeds)

    def resume(
        self,
        folder: RunFolder,
        device: str | None = None,
        memory: Any = None,
        data_path: Any = None,
        objects: Any = None,
        count: int | None = None,
    ) -> Run:
        """`count` is of the processes to start; by default, as many as the run began by starting."""

        def started_with() -> int | None:
            folder.require_started()
            return 1 if folder.finished else count or Settings.load(folder.settings).request.devices

        if count is not None and count < 1:
            raise InputError(f"--devices is {count}, but must be a whole number from 1.")
        stored = processes.team().first(started_with)
        given = (folder, device, memory, data_path, objects)
        with launched(stored if processes.team().size == 1 else count, lambda: Job(None)._resume(*given)):
            return self._resume(*given)

    def _resume(self, folder: RunFolder, device: str | None, memory: Any, data_path: Any, objects: Any) -> Run:
        team = processes.team()
        if team.first(lambda: folder.finished):
            return self._announce(folder)
        with self.journal.catching_warnings(), ExitStack() as stack:

            def claim() -> Settings:
                stack.enter_context(folder.locked())
                return Settings.load(folder.settings)

            def prepare() -> tuple[Planner, Runtime]:
                changes: Any = {"data": locate(stored.request.data if data_path is None else data_path)}
                changes["objects"] = (objects or {}) | live_objects(data=data_path)
                changes["parent"] = stored.request.parent and str(
                    folder.path.absolute().parent.parent
                )  # it may have moved
                if memory is not None:
                    changes["memory"] = parse_bytes(memory, "--memory")
                return planner_for(dataclasses.replace(stored.request, **changes), stored), self._runtime_for(
                    stored, device, team.size
                )

            def replan() -> Settings:
                if facts.fingerprint != stored.data.fingerprint:
                    raise InputError(
                        f"The data in {request.data} has changed since the run in {folder} began. Put it back "
                        "as it was, give its new place with --data, or start a new run."
                    )
                as_before = (request.memory, runtime.processes) == (stored.request.memory, stored.runtime.processes)
                settings = dataclasses.replace(stored, request=request, runtime=runtime)
                pairs = zip(settings.plans, planner.plans(settings, feeds[0]))
                settings = settings.planned([self._replanned(old, plan, as_before) for old, plan in pairs])
                settings.save(folder.settings)
                return settings.stored

            stored = team.first(claim)
            planner, runtime = team.own(prepare)
            request = planner.request
            stack.enter_context(runtime.applied())
            _, data, facts = self._load(planner, runtime, stored.data.input_shape)
            feeds = resources.feeds((data.train, data.validation), stored.data, runtime, request.memory)
            return self._carry_out(folder, planner, _as_here(team.first(replan), request, runtime), data, feeds)

    def _replanned(self, stored: MemoryPlan, plan: MemoryPlan, as_before: bool) -> MemoryPlan:
        if plan.micro_batch >= stored.micro_batch and as_before:
            # The pieces decide the batch-norm statistics, so they stay unless they must change.
            return dataclasses.replace(stored, recompute=stored.recompute or plan.recompute, budget=plan.budget)
        if plan.micro_batch != stored.micro_batch:
            self._warn_inexact(f"a micro-batch of {plan.micro_batch}, not {stored.micro_batch}")
        return plan

    def _runtime_for(self, settings: Settings, device: str | None, count: int) -> Runtime:
        """The stored runtime, as far as this machine has it."""
        stored = settings.runtime
        here = resources.choose_runtime(device or settings.request.device, stored.deterministic)
        here = dataclasses.replace(here, processes=count)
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
                threads=min(stored.threads, resources.own_cores()) if count == stored.processes else here.threads,
                kernels=stored.kernels if same_kernels else here.kernels,
            )
        before, now = vars(stored) | settings.versions, vars(runtime) | versions()
        if processes.place()[0]:
            before["device"] = now["device"]
        if changes := [f"{key} {now[key]}, not {before.get(key)}" for key in now if now[key] != before.get(key)]:
            self._warn_inexact("; ".join(changes))
        return runtime

    def _warn_inexact(self, change: str) -> None:
        self.journal.warn(f"Resumed with {change}, so the weights may differ from those of an unbroken run.")

    def _progress(self) -> Progress:
        return paced(lambda doing, fraction: self.journal.show("loading", doing=doing, fraction=fraction))

    def _load(self, planner: Planner, runtime: Runtime, shape: Any = None) -> tuple[Planner, Dataset, DataFacts]:
        """Unless the `shape` is settled, a first glance at the data may call for another planner."""
        request = planner.request
        self.journal.emit("phase", phase="load")

        def choose(glance: DataPreview) -> Shape:
            nonlocal planner
            return tuple(shape) if shape else (planner := planner.suited_to(glance)).shape_for(glance, runtime)

        def load() -> tuple[Dataset, DataFacts]:
            wanted = ReadOptions(resize=request.resize, group=request.group, choose=choose, progress=self._progress())
            source = resources.load(request.objects.get("data", request.data), wanted, runtime, request.memory)
            data = planner.split_for(source, request)
            about = (source.layout, fingerprint(source), list(data.shape), list(data.classes), data.samples)
            return data, DataFacts(*about, *planner.statistics(data), planner.metric(data))

        with host.keeping_memory(False):
            data, facts = (team := processes.team()).own(load)
        if len(set(team.gather((facts.fingerprint, request.seed, type(planner))))) > 1:
            team.raise_together(
                InputError("The processes have different data, seeds or weights. Give them all the same.")
            )
        return planner, data, facts

    def _carry_out(
        self, folder: RunFolder, planner: Planner, settings: Settings, data: Dataset, feeds: list[Feed]
    ) -> Run:
        journal, runtime, recipe = self.journal, settings.runtime, settings.recipe
        budget = Budget(self.stopwatch, recipe.steps, settings.seconds, settings.reserve)
        team = processes.team()
        way_back = f"Carry on with `netcarve resume {folder.quoted}`."
        try:
            with (
                deferred_stop() as stop,
                ExitStack() as boards,
                host.keeping_memory(
                    all(resources.spare_memory(plan, runtime, settings.space) for plan in settings.plans)
                ),
            ):
                team.first(
                    lambda: journal.open(folder.events, PaperLog(folder, settings) if settings.request.paper else None)
                )
                if settings.request.tensorboard and team.leads:
                    journal.copies.append(boards.enter_context(closing(TensorBoardLog(folder.tensorboard))))
                journal.emit("settings", folder=str(folder), devices=_devices(team, runtime), **_summary(settings))
                for warning in settings.warnings:
                    journal.warn(warning)
                supervisor = RunSupervisor(folder, journal, budget, stop, self.audit)
                train, validation = (feed.balanced() if settings.data.metric == "balanced" else feed for feed in feeds)
                seed = settings.request.seed
                context = Context(
                    train, validation, runtime, recipe, settings.memory, seed, budget, supervisor, settings.stage_memory
                )
                context = dataclasses.replace(context, timer=gauge.timer(settings.request, settings.data.input_shape))
                seed_torch(seed, train.device)
                supervisor.take_charge(work := planner.work(settings, context, data))
                try:
                    network = work.run()
                except OutOfMemory:
                    supervisor.save()
                    raise
                team.first(lambda: deliver(folder, settings, data, work, network, journal))
        except KeyboardInterrupt as interruption:
            interruption.args = (f"Interrupted. {way_back}",)
            raise
        except (OutOfMemory, ProcessLost, StorageError) as error:
            raise type(error)(f"{error} The run is safe. {way_back}") from error
        team.first(lambda: self._report(folder))
        return self._announce(folder)

    def _report(self, folder: RunFolder) -> None:
        try:
            write_report(folder)
        except (InputError, StorageError) as error:
            self.journal.show("warning", message=f"The run is finished, but has no report. {error}")

    def _announce(self, folder: RunFolder) -> Run:
        run = Run(folder.path, processes.team().first(lambda: Run(folder.path).result))
        self.journal.show("result", run=run)
        return run


def _folder_for(request: Request, out: Any, resume: str | None, overwrite: bool) -> tuple[RunFolder, bool]:
    """And whether it holds this run already."""
    folder = RunFolder.for_data(request.data, not (resume or overwrite)) if out is None else RunFolder(out)
    folder.will_log = request.paper
    if resumes := bool(resume and folder.started):
        _require_same(Settings.load(folder.settings).request, request, folder)
    return folder, resumes


def _as_here(settings: Settings, request: Request, runtime: Runtime) -> Settings:
    """The first process's settings, with this one's device and the objects that it was given."""
    own = dataclasses.replace(settings.runtime, device=runtime.device)
    return dataclasses.replace(settings, request=request, runtime=own)


def _devices(team: processes.Team, runtime: Runtime) -> list[str]:
    places = team.gather((socket.gethostname(), runtime.device))
    return [f"{device} of {name}" if len(dict(places)) > 1 else device for name, device in places]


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
        exempt = name in ("device", "devices", "memory", "objects", "tensorboard", "parent") or (
            name == "data" and not folder.finished
        )
        if not exempt and value != getattr(stored, name):
            raise InputError(
                f"The run in {folder} has {name} {getattr(stored, name)}, and this command has {value}. "
                f"Repeat its command exactly, or {'add --overwrite' if asked.parent else 'choose another --out'}."
            )
