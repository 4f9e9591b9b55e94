"""Carries a planned run out: it builds the context, runs the pipeline and delivers the result."""

import functools
import shutil
import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from netcarve.data.batches import Feed
from netcarve.data.dataset import Dataset, Shape
from netcarve.data.read_options import paced
from netcarve.engine import host, processes
from netcarve.engine.checkpoints import save_state
from netcarve.engine.runtime import seed_torch
from netcarve.errors import OutOfMemory, ProcessLost, StorageError
from netcarve.job import footprint_checks, latency_checks, loading, proving, resources, splitting
from netcarve.job.components import Components, create_context
from netcarve.job.delivery import deliver
from netcarve.job.folder import RunFolder
from netcarve.job.interrupts import deferred_stop
from netcarve.job.journal import Journal
from netcarve.job.paper_log import PaperLog
from netcarve.job.planner import plan_memory
from netcarve.job.selecting import AutoPlanner, create_selection
from netcarve.job.settings import Settings
from netcarve.job.sheets import draw_inputs
from netcarve.job.supervisor import RunSupervisor, load_kept, load_supernet
from netcarve.job.tensorboard_log import TensorBoardLog
from netcarve.methods.auto.candidate import Choice
from netcarve.methods.auto.inputs import colour_for_backbone
from netcarve.methods.catalogue import AUTO, FINE_TUNE
from netcarve.methods.pipeline import Pipeline
from netcarve.training.clock import Budget
from netcarve.training.context import Context
from netcarve.training.teaching import Lessons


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
        with deferred_stop() as stop, ExitStack() as stack:
            self._open_logs(stack)
            if self.settings.method == AUTO:
                self._prove_runtime(feeds[0], stack)
                data, feeds = self._choose_colour(data, feeds, self._supervisor(stop, audit))
                data, feeds = self._select(data, feeds, self._supervisor(stop, audit))
                feeds = [feed.with_normalisation(self.settings.data.mean, self.settings.data.std) for feed in feeds]
            self._prove_runtime(feeds[0], stack)
            self._train(data, feeds, self._supervisor(stop, audit))

    def _prove_runtime(self, train: Feed, stack: ExitStack) -> None:
        """Give up what this machine computes wrongly, for the rest of the run."""
        before = self.settings
        verdict = proving.verdict_for(before, self.components)
        for warning in verdict.warnings:
            self.journal.warn(warning)
        runtime = verdict.applied_to(before.runtime)
        if runtime != before.runtime:
            stack.enter_context(runtime.applied())
            planned = processes.team().first(lambda: self._replan_and_save(replace(before, runtime=runtime), train))
            self.settings = planned.for_this_process(before.request, runtime)

    def _replan_and_save(self, settings: Settings, train: Feed) -> Settings:
        if settings.method != AUTO:
            settings = settings.with_memory(plan_memory(self.components, settings, train))
        settings.save(self.folder.settings)
        return settings.without_objects()

    def _supervisor(self, stop: threading.Event, audit: bool) -> RunSupervisor:
        settings = self.settings
        budget = Budget(self.journal.stopwatch, settings.recipe.steps, settings.seconds, settings.reserve)
        return RunSupervisor(self.folder, self.journal, budget, stop, audit)

    def _choose_colour(
        self, data: Dataset, feeds: Sequence[Feed], supervisor: RunSupervisor
    ) -> tuple[Dataset, Sequence[Feed]]:
        """Settle whether a microcontroller's pretrained candidates get gray, which changes what fits its RAM."""
        options = self.settings.options
        is_open = options.get("searches_input") and not options["about_colour"] and self.settings.request.arch is None
        if not (is_open and options["backbones"] and data.shape[0] == 3):
            return data, feeds
        team = processes.team()
        context = self._context(data, feeds, supervisor)
        chosen = team.first(
            lambda: colour_for_backbone(create_selection(self.settings, self.components, context).backbones[0])
        )
        data, feeds = self._at_shape(data, feeds, chosen.shape)
        self.settings = replace(self.settings, options=options | {"about_colour": chosen.reason})
        team.first(lambda: self._save(self.settings, data))
        return data, feeds

    def _at_shape(self, data: Dataset, feeds: Sequence[Feed], shape: Shape | None) -> tuple[Dataset, Sequence[Feed]]:
        """Return the data as a network with this input gets it, and note that in the settings."""
        settings = self.settings
        if shape is None or shape == data.shape:
            return data, feeds
        progress = paced(lambda doing, fraction: self.journal.show("loading", doing=doing, fraction=fraction))
        again, facts = loading.at_shape(data, settings, shape, progress)
        self.settings = replace(settings, data=facts)
        return again, resources.feeds((again.train, again.validation), facts, settings.runtime, settings.request.memory)

    def _save(self, settings: Settings, data: Dataset) -> None:
        splitting.save_groups(self.folder, data, None)
        settings.save(self.folder.settings)

    def _select(
        self, data: Dataset, feeds: Sequence[Feed], supervisor: RunSupervisor
    ) -> tuple[Dataset, Sequence[Feed]]:
        """Let the method auto choose, and replace the settings and the components with those of its choice.

        Return the data, which is decoded again if the choice has another input.
        """
        team = processes.team()
        before = self.settings
        with host.keeping_memory(before.request.memory is None):
            context = self._context(data, feeds, supervisor)
            selection = team.own(lambda: create_selection(before, self.components, context))
            supervisor.attach(selection, before)
            choice = selection.run()
            del selection, supervisor.pipeline
            data, feeds = self._at_shape(data, feeds, choice.input_shape)
            planned = team.first(lambda: self._plan_and_save(choice, data, feeds[0]))
        self.settings = planned.for_this_process(before.request, before.runtime)
        self.components = self.components.after_planning(self.settings)
        self.journal.emit("chosen", **_summary(self.settings))
        for warning in self.settings.warnings:
            self.journal.warn(warning)
        return data, feeds

    def _plan_and_save(self, choice: Choice, data: Dataset, train: Feed) -> Settings:
        before = self.settings
        planner = AutoPlanner(self.components, before.limits, before.runtime, self.journal.stopwatch)
        settings = planner.after(choice, before, data, train)
        self.components = planner.components
        weights = choice.fine_tuning.weights if choice.fine_tuning else None
        save_state(self.folder.start, {"weights": weights, "lessons": choice.lessons and choice.lessons._asdict()})
        self._save(settings, data)  # from here on, a resumed run does not select again
        shutil.rmtree(self.folder.selection, ignore_errors=True)
        draw_inputs(self.folder.inputs, data.train, settings.recipe.augmentation)
        return settings.without_objects()

    def _train(self, data: Dataset, feeds: Sequence[Feed], supervisor: RunSupervisor) -> None:
        settings = self.settings
        has_room = all(resources.has_spare_memory(plan, settings.runtime, settings.space) for plan in settings.plans)
        with host.keeping_memory(has_room), settings.runtime.products():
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
            timer=latency_checks.create_timer(request, settings.data.input_shape, settings.int8),
            measure_footprint=footprint_checks.measure_footprint if settings.limits.is_micro else None,
            load_supernet=functools.partial(load_supernet, request.parent or self.folder.path),
        )
        if request.paper and len(data.test):
            (test,) = resources.feeds([data.test], settings.data, settings.runtime, request.memory)
            context = replace(context, monitor=test)
        has_teacher = bool(settings.selection and settings.selection["teacher"])
        if settings.method == FINE_TUNE or has_teacher or request.updates:
            start = processes.team().first(lambda: load_kept(self.folder.start, "What the run started from"))
            lessons = start["lessons"] and Lessons(**start["lessons"])
            context = replace(context, start_weights=start["weights"], lessons=lessons)
        if settings.method in (AUTO, FINE_TUNE) or settings.joins_validation or data.unlabelled or has_teacher:
            pool = resources.pool(data, settings.data, settings.runtime, request.memory)
            context = replace(context, pool=pool, joins_validation=settings.joins_validation)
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
            "metric": data.metric,
            "task": data.label_kind,
            "description": data.description,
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
        "selection": settings.selection,
    }
