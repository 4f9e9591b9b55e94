"""Takes a run from its request, or its last checkpoint, to a finished folder."""

import functools
import os
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from netcarve.data.batches import Feed
from netcarve.data.carrying import Earlier
from netcarve.data.dataset import Dataset, Shape
from netcarve.data.read_options import DataPreview, Progress, paced
from netcarve.data.sources import locate
from netcarve.engine import processes
from netcarve.engine.launch import launched
from netcarve.errors import InputError, StorageError
from netcarve.flags import SEARCH_FLAGS
from netcarve.job import latency_checks, resources, resuming, splitting
from netcarve.job.commands.report import write_report
from netcarve.job.components import Components
from netcarve.job.execution import Execution
from netcarve.job.folder import RunFolder, SuggestedPath
from netcarve.job.journal import Journal, Listener
from netcarve.job.loading import EarlierReading, load, require_agreement
from netcarve.job.loading_time import LoadingWatch
from netcarve.job.planner import Planner, plan_memory
from netcarve.job.reopening import place_of, sides_of
from netcarve.job.request import Request, live_objects, require_extras
from netcarve.job.run import Run
from netcarve.job.selecting import AutoPlanner
from netcarve.job.settings import DataFacts, Settings
from netcarve.job.sheets import draw_inputs
from netcarve.job.updating import UpdatePlanner
from netcarve.methods.catalogue import AUTO
from netcarve.training.clock import Stopwatch
from netcarve.units import parse_bytes


class Job:
    """Starts or resumes a run. Every process does all of this, but only the first plans, writes and shows.

    Args:
        listener: Receives the run's events.
        audit: Whether to report a few steps' device copies and waits.
        started: The `time.monotonic()` from which a time budget counts. By default, now.
    """

    def __init__(self, listener: Listener | None, audit: bool = False, started: float | None = None) -> None:
        self.audit = audit
        self.stopwatch = Stopwatch(started)
        self.journal = Journal(self.stopwatch, listener, processes.team().leads)

    def start(self, request: Request, out: str | os.PathLike[str] | None, resume: str | None, overwrite: bool) -> Run:
        if resume not in (None, "auto") or (resume and overwrite):
            raise InputError("--resume takes only the value auto, and does not go with --overwrite.")
        with launched(request.devices, lambda: Job(None).start(request, out, resume, overwrite)):
            folder, resumes = processes.team().first(lambda: _choose_folder(request, out, resume))
            if resumes:
                data = request.objects.get("data", request.data)
                return self._resume(folder, request.device, request.memory, data, request.objects)
            with self.journal.catching_warnings(), ExitStack() as stack:
                is_numbered = isinstance(out, SuggestedPath | None) and not (resume or overwrite)
                return self._begin(request, _Claim(folder, overwrite, is_numbered, stack), stack)

    def _begin(self, request: Request, claim: "_Claim", stack: ExitStack) -> Run:
        team = processes.team()
        components = team.own(lambda: Components(request))
        team.first(claim.check)
        team.first(lambda: require_extras(request))
        runtime = team.own(lambda: resources.choose_runtime(request.device, deterministic=request.epochs is not None))
        runtime = replace(runtime, processes=team.size)
        if request.paper:
            runtime = replace(runtime, precision=components.options["precision"])
        stack.enter_context(runtime.applied())
        if request.max_latency and not (request.parent or request.updates):
            self.journal.emit("phase", phase="profile")
        limits = team.first(lambda: latency_checks.requested_limits(request, self._progress()))

        planner = _planner_class(request)(components, limits, runtime, self.stopwatch)
        updated = team.first(lambda: sides_of(RunFolder(request.updates), runtime) if request.updates else None)
        earlier = team.first(lambda: _parents_reading(request))
        watch = LoadingWatch(request.time, self.stopwatch)
        expect = watch.expect_decoding if request.time else None
        self.journal.emit("phase", phase="load")
        progress = self._progress(watch)
        choose = functools.partial(_input_shape, planner, earlier)
        data, layout, digest = load(request, runtime, choose, earlier, progress, expect, updated)
        facts = team.own(lambda: planner.data_facts(data, layout, digest))
        require_agreement(request.seed, _weights_digest(planner.components, facts))
        feeds = resources.feeds((data.train, data.validation), facts, runtime, request.memory)
        settings = team.first(lambda: _plan_and_save(planner, data, facts, feeds[0], claim, updated))
        folder = team.first(lambda: claim.folder)
        components = planner.components.after_planning(settings)
        return self._carry_out(folder, settings.for_this_process(request, runtime), components, data, feeds)

    def resume(
        self,
        folder: RunFolder,
        device: str | None = None,
        memory: Any = None,
        data_path: Any = None,
        objects: Any = None,
        count: int | None = None,
    ) -> Run:
        """Carry a run on. `count` is the number of processes to start; by default, as many as it began with."""
        count = SEARCH_FLAGS["devices"].stored(count)
        team = processes.team()
        to_start = team.first(lambda: _processes_to_start(folder, count))
        if team.size > 1:  # a launcher has started them
            to_start = count
        with launched(to_start, lambda: Job(None)._resume(folder, device, memory, data_path, objects)):
            return self._resume(folder, device, memory, data_path, objects)

    def _resume(self, folder: RunFolder, device: str | None, memory: Any, data_path: Any, objects: Any) -> Run:
        team = processes.team()
        if team.first(lambda: folder.finished):
            return self._announce(folder)
        with self.journal.catching_warnings(), ExitStack() as stack:
            team.first(lambda: stack.enter_context(folder.locked("Wait for it.")))
            stored = team.first(lambda: Settings.load(folder.settings))
            request = team.own(lambda: _updated_request(stored.request, folder, memory, data_path, objects))
            team.first(lambda: require_extras(request))
            components = team.own(lambda: Components(request).after_planning(stored))
            runtime = team.own(lambda: resuming.nearest_runtime(stored, device, team.size, self.journal))
            stack.enter_context(runtime.applied())

            shape = stored.data.shapes.input_shape
            self.journal.emit("phase", phase="load")
            data, _, _ = load(request, runtime, lambda _: shape, EarlierReading(folder, stored.data), self._progress())
            require_agreement(request.seed, team.own(lambda: _weights_digest(components, stored.data)))
            if data.unlabelled_fingerprint != stored.data.unlabelled:
                team.raise_together(
                    InputError(
                        f"The pictures in {request.unlabelled} have changed since the run in {folder} began. Put them "
                        "back as they were, or start a new run."
                    )
                )
            feeds = resources.feeds((data.train, data.validation), stored.data, runtime, request.memory)
            here = replace(stored, request=request, runtime=runtime)
            settings = team.first(lambda: self._replan_and_save(folder, stored, here, components, feeds[0]))
            return self._carry_out(folder, settings.for_this_process(request, runtime), components, data, feeds)

    def _replan_and_save(
        self, folder: RunFolder, stored: Settings, here: Settings, components: Components, train: Feed
    ) -> Settings:
        """Plan the memory again, for the request and the runtime of `here`."""
        is_same_budget = (
            here.request.memory == stored.request.memory and here.runtime.processes == stored.runtime.processes
        )
        if stored.method == AUTO:  # it has no network to plan for yet
            return here.without_objects()
        pairs = zip(stored.plans, plan_memory(components, here, train))
        settings = here.with_memory(
            [resuming.nearest_memory_plan(*pair, is_same_budget, self.journal) for pair in pairs]
        )
        settings.save(folder.settings)
        return settings.without_objects()

    def _progress(self, watch: LoadingWatch | None = None) -> Progress:
        def show(doing: str, fraction: float) -> None:
            self.journal.show("loading", doing=doing, fraction=fraction)
            if watch:
                watch.follow(doing, fraction)

        return paced(show)

    def _carry_out(
        self, folder: RunFolder, settings: Settings, components: Components, data: Dataset, feeds: list[Feed]
    ) -> Run:
        Execution(folder, settings, components, self.journal).run(data, feeds, self.audit)
        processes.team().first(lambda: self._report(folder))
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


class _Claim:
    """A new run's hold on its folder. A lock creates the folder, so one that holds no run is locked only late.

    If `is_numbered`, the run gets the first of NAME, NAME-2 and so on that is free at that moment.
    """

    def __init__(self, folder: RunFolder, overwrite: bool, is_numbered: bool, stack: ExitStack) -> None:
        self.folder = folder
        self.overwrite = overwrite
        self.is_numbered = is_numbered
        self.stack = stack
        self.is_locked = False

    def check(self) -> None:
        if self.is_numbered:
            self.folder.require_creatable()
        elif self.folder.started:
            self.take()
        else:
            self.folder.require_free(self.overwrite)

    def take(self) -> None:
        if not self.is_locked:
            if self.is_numbered:
                self.folder = self.folder.create_numbered()
            self.stack.enter_context(self.folder.locked())
            self.is_locked = True
        self.folder.require_free(self.overwrite)


def _choose_folder(request: Request, out: Any, resume: str | None) -> tuple[RunFolder, bool]:
    """Return the run's folder, and whether it holds this run already."""
    folder = RunFolder.for_data(request.data) if out is None else RunFolder(out)
    folder.will_log = request.paper
    resumes = bool(resume and folder.started)
    if resumes:
        resuming.require_same_request(Settings.load(folder.settings).request, request, folder)
    return folder, resumes


def _planner_class(request: Request) -> type[Planner]:
    if request.updates:
        return UpdatePlanner
    return AutoPlanner if request.method == AUTO else Planner


def _input_shape(planner: Planner, parent: EarlierReading | None, preview: DataPreview) -> Shape:
    """A point of a front is gray if its parent's search has chosen that."""
    return planner.input_shape(replace(preview, channels=parent.facts.input_shape[0]) if parent else preview)


def _plan_and_save(
    planner: Planner, data: Dataset, facts: DataFacts, train: Feed, claim: _Claim, updated: Earlier | None
) -> Settings:
    parent = planner.request.parent
    settings = planner.settings(data, facts, train)
    if parent:
        _require_on_front(planner.request, Run(parent))
    claim.take()  # only now, with nothing left to refuse, is anything written or removed
    claim.folder.clear()
    splitting.save_groups(claim.folder, data, updated)
    planner.save_start(claim.folder)
    settings.save(claim.folder.settings)
    draw_inputs(claim.folder.inputs, data.train, settings.recipe.augmentation)
    return settings.without_objects()


def _parents_reading(request: Request) -> EarlierReading | None:
    if not request.parent:
        return None
    parent = RunFolder(request.parent)
    return EarlierReading(parent, Settings.load(parent.settings).data)


def _require_on_front(request: Request, parent: Run) -> None:
    """Refuse a pick whose run was replaced while the pick was being planned, and so held no lock."""
    if not any(point["id"] == request.pick and point["architecture"] == request.arch for point in parent.front):
        raise InputError(f"The run in {parent.path} has been replaced meanwhile. Pick a point of its new front.")


def _processes_to_start(folder: RunFolder, count: int | None) -> int | None:
    folder.require_started()
    return 1 if folder.finished else count or Settings.load(folder.settings).request.devices


def _updated_request(stored: Request, folder: RunFolder, memory: Any, data_path: Any, objects: Any) -> Request:
    """Return the stored request with what the resuming command gives anew."""
    return replace(
        stored,
        data=locate(place_of(folder, stored, data_path)),
        objects=(objects or {}) | live_objects(data=data_path),
        parent=str(folder.path.absolute().parent.parent) if stored.parent else None,  # it may have moved
        memory=stored.memory if memory is None else parse_bytes(memory, "--memory"),
    )


def _weights_digest(components: Components, facts: DataFacts) -> str | None:
    about = components.about_weights(facts.shapes)
    return about["sha256"] if about else None
