"""From a request and its data to settings. Every automatic choice is made here or in `Method.plan`, once."""

import itertools
import math
from dataclasses import replace

import numpy as np
from torch import nn

from netcarve.data import augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import CLASSES, REGRESSION, Dataset, Shape, imbalance
from netcarve.data.read_options import DataPreview
from netcarve.engine import MemoryPlan, host
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.export.bundle import require_exportable
from netcarve.export.targets.base import random_pictures
from netcarve.job import device_files, footprint_checks, latency_checks, paper_protocol, resources
from netcarve.job.components import Components
from netcarve.job.folder import RunFolder
from netcarve.job.request import ANY_BACKBONE, Request
from netcarve.job.settings import DataFacts, Settings
from netcarve.job.supervisor import load_supernet
from netcarve.limits import Limits
from netcarve.methods.catalogue import CARVE, TRAIN
from netcarve.methods.plan import Plan, Problem
from netcarve.methods.transfer.normalisation import find_normalisation
from netcarve.models.cuts.space import CutSpace
from netcarve.models.pretrained import DEFAULT_BACKBONES
from netcarve.models.resnet import weights
from netcarve.models.space import Shapes, Space
from netcarve.own_code import is_reference
from netcarve.space import Architecture
from netcarve.training import prediction
from netcarve.training.clock import Stopwatch
from netcarve.training.precision import Arithmetic, family_of, fastest_arithmetic
from netcarve.training.profiler import Profiler

_IMBALANCED = 3  # times as many pictures in the largest class as in the smallest
_FEWEST_STEPS = 5  # of the winner's training


class Planner:
    """Plans a new run in three steps: `input_shape` before decoding, `data_facts` after splitting, and `settings`.

    Attributes:
        components: The method and the space. Planning may replace them with more definite ones.
        limits: The limits that were asked for, with the latency predictor if there is one.
    """

    def __init__(self, components: Components, limits: Limits, runtime: Runtime, stopwatch: Stopwatch) -> None:
        self.components = components
        self.request = components.request
        self.limits = limits
        self.runtime = runtime
        self.stopwatch = stopwatch
        self._notes: list[str] = []

    def _problem(self, components: Components, shapes: Shapes, pictures: int, validation_pictures: int = 0) -> Problem:
        request = self.request
        return Problem(
            shapes=shapes,
            pictures=pictures,
            validation_pictures=validation_pictures,
            limits=self.limits,
            time=request.time,
            epochs=request.epochs,
            image_size=request.image_size,
            memory=request.memory,
            seed=request.seed,
            searches=request.arch is None,
            architecture=request.arch if isinstance(request.arch, dict) else None,
            options=components.options,
            space_options=components.space_options,
            runtime=self.runtime,
            stopwatch=self.stopwatch,
            create_space=components.create_space,
        )

    def input_shape(self, preview: DataPreview) -> Shape:
        """Return the shape to decode the pictures at."""
        height, width = self.request.image_size or preview.usual_size
        shapes = Shapes((preview.channels, height, width), preview.classes)
        if self.request.pretrained == ANY_BACKBONE:
            self._take_default_backbone(shapes)
        return self.components.method_class.input_shape(self._problem(self.components, shapes, preview.count), preview)

    def _take_default_backbone(self, shapes: Shapes) -> None:
        """Switch to the first default backbone that can be loaded, or raise the last one's error."""
        for source, following in itertools.zip_longest(DEFAULT_BACKBONES, DEFAULT_BACKBONES[1:]):
            components = Components(replace(self.request, space=CutSpace.info.name, pretrained=source))
            try:
                components.original(shapes)
            except InputError as error:
                if following is None:
                    raise
                self._notes.append(f"Trying {following} in place of {source}. {error}")
            else:
                self.components = components
                return

    def data_facts(self, data: Dataset, layout: str, fingerprint: str) -> DataFacts:
        mean, std = self._normalisation(data)
        numbers = data.train.targets.astype(float) if data.label_kind == REGRESSION else np.zeros((1, 0))
        return DataFacts(
            layout=layout,
            fingerprint=fingerprint,
            input_shape=list(data.shape),
            classes=list(data.classes),
            samples=data.samples,
            mean=mean,
            std=std,
            metric=self._metric(data),
            unlabelled=data.unlabelled_fingerprint,
            rules=2 if data.tones.converts_profiles else 1,  # a pick reads the data by its parent's rules
            pixel_range=data.tones.range,
            has_copies=data.copies is not None,
            description=list(data.description),
            label_kind=data.label_kind,
            target_mean=numbers.mean(0).tolist(),
            target_std=[deviation or 1.0 for deviation in numbers.std(0).tolist()],
        )

    def _normalisation(self, data: Dataset) -> tuple[list[float], list[float]]:
        channels = data.shape[0]
        if self.request.paper:
            return paper_protocol.statistics(data, self.request)
        if self.components.space_class is CutSpace:
            shapes = Shapes(data.shape, len(data.classes))
            space = CutSpace(shapes, Limits(), self.components.space_options, self.components.original(shapes))
            mean, std, note = find_normalisation(space, data)
            if self.request.model and is_reference(self.request.model) and not self.request.weights:
                self._notes.append("No --weights given, so the network has only those that its own code gives it.")
            if note:
                self._notes.append(note)
            return mean, std
        if self.components.weights and channels == 3:
            return weights.MEAN, weights.STD
        if not self.components.space_class.info.standardised:
            return [0.0] * channels, [1.0] * channels
        return data.statistics()

    def _metric(self, data: Dataset) -> str:
        if data.label_kind != CLASSES:
            return "r2" if data.label_kind == REGRESSION else "exact"
        ratio = imbalance(data.train.labels)
        if self.request.metric or self.request.paper or ratio < _IMBALANCED:
            return self.request.metric or "accuracy"
        self._notes.append(
            f"The largest class is {ratio:.3g} times the smallest, so the run trains and searches for balanced "
            "accuracy. --metric accuracy would not."
        )
        return "balanced"

    def settings(self, data: Dataset, facts: DataFacts, train: Feed) -> Settings:
        """Ask the method for its plan, and complete that with the memory plans, the steps and the augmentation."""
        components = self.components
        problem = self._problem(components, facts.shapes, len(data.train), len(data.validation))
        footprint_checks.require_convertible(self.request, problem)
        trims_winner = components.space_class is CutSpace and problem.searches
        problem = replace(problem, limits=latency_checks.calibrate_predictor(self.request, problem, trims_winner))
        scores = components.space_class.info.scores
        task = facts.create_task(self.request.task_class, scores)
        profiler = Profiler(train, task, self.runtime)
        plan = footprint_checks.plan_that_fits(problem, lambda each: components.method_class.plan(each, profiler))
        settings = Settings(
            request=self.request,
            data=facts,
            method=components.request.method,
            space=components.request.space,
            scores=scores,
            limits=plan.limits,
            seconds=plan.seconds,
            recipe=plan.recipe,
            runtime=self.runtime,
            warnings=[*data.warnings, *plan.warnings],
            architectures=[dict(architecture) for architecture in plan.shortlist],
            options=components.options | plan.options | _inheritance(self.request),
            space_options=components.space_options | plan.space_options,
            pretrained=components.about_weights(facts.shapes),
            int8=bool(self.request.int8),
        )
        space = components.space(settings)
        # Its network is built anew for each use: one that stayed would count in the memory plan.
        typical = plan.shortlist[0] if plan.shortlist else space.baseline()
        settings = replace(settings, runtime=self._arithmetic(plan, space, typical).applied_to(self.runtime))
        if not space.info.scales:  # it may be a user's code, which is better refused now than after the training
            require_exportable(space.network(typical), random_pictures(2, facts.input_shape))
        settings = settings.with_memory(plan_memory(components, settings, train))

        samples = float((self.request.epochs or 0) * len(data.train))
        if plan.seconds:
            samples, reserve = self._spend_time(problem, plan, settings, space.network(typical), train)
            settings = replace(settings, reserve=reserve)
        if not plan.recipe_is_final:
            epochs = (1 - settings.options.get("share", 0.0)) * samples / len(data.train)
            steps = max(1, math.ceil(samples / plan.recipe.batch_size))
            recipe = replace(plan.recipe, steps=steps, augmentation=self._augmentation(data, epochs, plan.shift))
            settings = replace(settings, recipe=recipe)
        if settings.recipe.steps < plan.min_steps_to_search:
            settings = _without_search(settings)
        departures = paper_protocol.departures(data, settings) if self.request.paper else []
        return replace(settings, notes=[*self._notes, *plan.notes, *departures])

    def save_start(self, folder: RunFolder) -> None:
        """Store the weights that the run starts from, if planning has made any."""

    def _arithmetic(self, plan: Plan, space: Space, typical: Architecture) -> Arithmetic:
        """Return what the plan or a paper's protocol asks for, or else the fastest for a built-in method and space."""
        # A user's code may not expect bfloat16.
        is_built_in = self.components.method_class.__module__.startswith("netcarve.") and space.info.name != "own"
        if plan.precision or self.request.paper or not is_built_in or self.runtime.device != "cpu":
            return Arithmetic(plan.precision or self.runtime.precision)
        return fastest_arithmetic(self.runtime, family_of(space.network(typical)))

    def _spend_time(
        self, problem: Problem, plan: Plan, settings: Settings, network: nn.Module, train: Feed
    ) -> tuple[float, float]:
        """Time a typical network. Return the samples that the run can train on, and the seconds to keep for the end."""
        seconds = plan.seconds or 0
        runtime = settings.runtime
        memory = settings.memory
        batch_size = plan.recipe.batch_size
        profiler = Profiler(train, settings.task, runtime)
        with host.keeping_memory(resources.has_spare_memory(memory, runtime, settings.space)):
            size = min(memory.micro_batch, max(16, prediction.batch_size(settings.data.input_shape)))
            inference = profiler.seconds_per_picture(network, size, backward=False)
            if plan.step_cost:
                speed = 1 / (plan.step_cost * inference)
            else:
                speed = profiler.training_speed(network, batch_size, memory, min(0.5, seconds / 100))

        samples = settings.data.samples
        evaluated = min(plan.recipe.calibration, samples["train"]) + samples["validation"] + samples["test"]
        reserve = export_seconds(network, self.request, settings.int8) + device_files.extra_seconds(settings)
        reserve += device_files.testing_slowness(settings) * inference * evaluated
        if plan.original_cost:
            compared = samples["validation"] + samples["test"]
            reserve += export_seconds(network, self.request, int8=False) / 2 + plan.original_cost * inference * compared
        if problem.options.get("share") == 1:  # the run stops at its pick, and exports nothing
            reserve = 1.0
        min_pictures = plan.min_pictures + _FEWEST_STEPS * batch_size / problem.training_share
        require_time(seconds, self.stopwatch.spent + reserve, max(plan.min_seconds, min_pictures / speed))
        return runtime.processes * speed * (seconds - self.stopwatch.spent - reserve), reserve

    def _augmentation(self, data: Dataset, epochs: float, shift: int | None) -> augmentation.Augmentation:
        kinds = None if self.request.augment is None else tuple(self.request.augment)
        # A plan that sets the shift wants none of the further changes that long runs get.
        chosen = augmentation.choose(data, epochs if shift is None else 0, kinds)
        if shift is not None and chosen.shift:
            chosen = replace(chosen, shift=shift)
        if kinds is None and not chosen.mirror:
            self._notes.append(
                "Not mirroring: mirrored pictures look less like their own class. --augment overrides that."
            )
        return chosen


def plan_memory(components: Components, settings: Settings, train: Feed) -> list[MemoryPlan]:
    """Return a plan for each stage of the search, if it has any, and then for the winner's training."""
    profiler = Profiler(train, settings.task, settings.runtime)
    workloads = components.method_class.workloads(components.space(settings), settings.options, settings.shortlist)
    return [
        profiler.plan_memory(network, settings.recipe.batch_size, settings.request.memory, extra_bytes)
        for network, extra_bytes in workloads
    ]


def _inheritance(request: Request) -> dict[str, bool]:
    """Return the option by which a point of carve's front keeps its weights, as the winner did."""
    if not request.parent or Settings.load(RunFolder(request.parent).settings).method != CARVE:
        return {}
    load_supernet(request.parent)  # a damaged one is refused before anything is written
    return {"inherits": True}


def _without_search(settings: Settings) -> Settings:
    warning = (
        "The budget is too short to search, so one network that fits the limit is trained instead. "
        f"Give more {'--time' if settings.seconds else '--epochs'} to search."
    )
    warnings = [*settings.warnings, warning]
    return replace(settings, method=TRAIN, architectures=settings.architectures[:1], warnings=warnings)


def export_seconds(network: nn.Module, request: Request, int8: bool | None) -> float:
    """Estimate the time to write, check and time a network, and to write the report."""
    fixed = 2.0 if request.max_latency else 1.7
    seconds = fixed + 0.005 * len(list(network.modules())) + 2.5e-7 * sum(p.numel() for p in network.parameters())
    return seconds if int8 is False else 2 * seconds


def require_time(seconds: float, overhead: float, least_training: float) -> None:
    """Refuse a budget of `seconds` that the two amounts do not fit in."""
    if seconds < overhead + least_training:
        raise InputError(
            f"--time {seconds:g}s is too short: starting, loading, evaluating and exporting take {overhead:.0f}s "
            f"here, and the least training {least_training:.0f}s. "
            f"Give at least {math.ceil(1.2 * (overhead + least_training) + 1)}s."
        )
