"""Carries a planned run out: it builds the context, runs the pipeline and delivers the result."""

import functools
import socket
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from netcarve.data.batches import Feed
from netcarve.data.dataset import Dataset
from netcarve.engine import host, processes
from netcarve.engine.runtime import seed_torch
from netcarve.errors import OutOfMemory, ProcessLost, StorageError
from netcarve.job import latency_checks, resources
from netcarve.job.components import Components, create_context
from netcarve.job.delivery import deliver
from netcarve.job.folder import RunFolder
from netcarve.job.interrupts import deferred_stop
from netcarve.job.journal import Journal
from netcarve.job.paper_log import PaperLog
from netcarve.job.settings import Settings
from netcarve.job.supervisor import RunSupervisor, load_supernet
from netcarve.job.tensorboard_log import TensorBoardLog
from netcarve.methods.pipeline import Pipeline
from netcarve.training.clock import Budget
from netcarve.training.context import Context


class Execution:
    """One attempt at a run, from its start or its last checkpoint. Every process of the run makes one."""

    def __init__(self, folder: RunFolder, settings: Settings, components: Components, journal: Journal) -> None:
        self.folder = folder
        self.settings = settings
        self.components = components
        self.journal = journal

    def run(self, data: Dataset, feeds: Sequence[Feed], audit: bool) -> None:
        """Finish the run. An error that leaves it resumable says so."""
        way_back = f"Carry on with `netcarve resume {self.folder.quoted}`."
        try:
            self._run(data, feeds, audit)
        except KeyboardInterrupt as interruption:
            interruption.args = (f"Interrupted. {way_back}",)
            raise
        except (OutOfMemory, ProcessLost, StorageError) as error:
            raise type(error)(f"{error} The run is safe. {way_back}") from error

    def _run(self, data: Dataset, feeds: Sequence[Feed], audit: bool) -> None:
        settings = self.settings
        budget = Budget(self.journal.stopwatch, settings.recipe.steps, settings.seconds, settings.reserve)
        has_room = all(resources.has_spare_memory(plan, settings.runtime, settings.space) for plan in settings.plans)
        with deferred_stop() as stop, ExitStack() as logs, host.keeping_memory(has_room):
            self._open_logs(logs)
            supervisor = RunSupervisor(self.folder, self.journal, budget, stop, audit)
            context = self._context(data, feeds, supervisor)
            seed_torch(context.seed, context.train.device)
            pipeline = Pipeline(self.components.create_method(settings, context), context)
            supervisor.attach(pipeline, settings)
            try:
                network = pipeline.run()
            except OutOfMemory:
                supervisor.save()
                raise
            processes.team().first(lambda: deliver(self.folder, settings, data, pipeline, network, self.journal))

    def _context(self, data: Dataset, feeds: Sequence[Feed], supervisor: RunSupervisor) -> Context:
        settings = self.settings
        request = settings.request
        context = replace(
            create_context(settings, feeds, supervisor.budget),
            supervisor=supervisor,
            timer=latency_checks.create_timer(request, settings.data.input_shape),
            load_supernet=functools.partial(load_supernet, request.parent or self.folder.path),
        )
        if request.paper and len(data.test):
            (test,) = resources.feeds([data.test], settings.data, settings.runtime, request.memory)
            context = replace(context, monitor=test)
        return context

    def _open_logs(self, stack: ExitStack) -> None:
        team = processes.team()
        settings = self.settings
        paper_log = PaperLog(self.folder, settings) if settings.request.paper else None
        team.first(lambda: self.journal.open(self.folder.events, paper_log))
        if settings.request.tensorboard and team.leads:
            self.journal.copies.append(stack.enter_context(closing(TensorBoardLog(self.folder.tensorboard))))
        places = team.gather((socket.gethostname(), settings.runtime.device))
        several_hosts = len({name for name, _ in places}) > 1
        devices = [f"{device} of {name}" if several_hosts else device for name, device in places]
        self.journal.emit("settings", folder=str(self.folder), devices=devices, **_summary(settings))
        for warning in settings.warnings:
            self.journal.warn(warning)


def _summary(settings: Settings) -> dict[str, Any]:
    data = settings.data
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
        "batch_size": settings.recipe.batch_size,
        "augmentation": str(settings.recipe.augmentation),
        "memory": str(settings.heaviest),
        "method": settings.method,
        "space": settings.space,
        "notes": settings.notes,
    }
