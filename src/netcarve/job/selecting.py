"""The planning of a run by the method auto: before its selection, and again once that has chosen."""

import math
from dataclasses import asdict, replace
from typing import Any

from netcarve.data.batches import Feed
from netcarve.data.dataset import Dataset, Shape
from netcarve.data.read_options import DataPreview
from netcarve.job import device_files, latency_checks
from netcarve.job.components import Components
from netcarve.job.from_scratch import plan_from_scratch
from netcarve.job.planner import Planner, export_seconds, plan_memory, require_time
from netcarve.job.request import Request
from netcarve.job.settings import DataFacts, Settings
from netcarve.limits import Limits
from netcarve.methods import sizing
from netcarve.methods.auto import inputs
from netcarve.methods.auto import plan as planning
from netcarve.methods.auto.allowance import TESTING_SLOWNESS
from netcarve.methods.auto.backbone import Backbone
from netcarve.methods.auto.candidate import Choice, FineTuning, UserChoices
from netcarve.methods.auto.plan import AutoPlan
from netcarve.methods.auto.recipes import ALL_STAGES
from netcarve.methods.auto.selection import Selection
from netcarve.methods.auto.teacher import load_teacher
from netcarve.methods.catalogue import AUTO, FINE_TUNE
from netcarve.methods.plan import Problem
from netcarve.models.cuts.space import CutSpace
from netcarve.models.elastic.space import ElasticSpace
from netcarve.models.space import Shapes
from netcarve.space import Architecture
from netcarve.training.context import Context
from netcarve.training.recipe import Recipe

_STEPS_PER_REPORT = 200  # a report of the validation accuracy takes as long as several steps
_MOST_REPORTS = 10
_MOST_KEPT_OUTPUTS = 10_000_000
_LEAST_TRAINING_SHARE = 0.15  # of the budget, below which the run warns
_LEAST_EXPORT_SECONDS = 3
_LEAST_SELECTING_SECONDS = 5


class AutoPlanner(Planner):
    """Plans a selection or, if there is nothing to try, a search from scratch."""

    plan: AutoPlan

    def input_shape(self, preview: DataPreview) -> Shape:
        request = self.request
        height, width = request.image_size or preview.usual_size
        shapes = Shapes((preview.channels, height, width), preview.classes)
        problem = replace(self._problem(self.components, shapes, preview.count), architecture=None)
        self.plan = planning.make_plan(problem, preview, request.pretrained, request.teacher, bool(request.unlabelled))
        if self.plan.scratch:
            self._require_reachable(problem, preview)
        return planning.input_shape(problem, preview) if self.plan.backbones else shapes.input_shape

    def _require_reachable(self, problem: Problem, preview: DataPreview) -> None:
        if self.plan.searches_input:
            shape = inputs.least_shape(problem.shapes.input_shape, keeps_size=bool(problem.image_size))
            problem = replace(problem, shapes=Shapes(shape, preview.classes))
        self.components.method_class.input_shape(problem, preview)

    def settings(self, data: Dataset, facts: DataFacts, train: Feed) -> Settings:
        plan = self.plan
        if plan.seconds and not self.request.time:
            plan.seconds += self._problem(self.components, facts.shapes, len(data.train)).seconds_for_loading()
            plan.notes.append(sizing.default_budget_note(plan.seconds))
        if plan.has_trials and plan.seconds:
            self._fit_into_time_left(plan.seconds)
        self._notes += plan.notes
        if not plan.has_trials:
            reasons = [f"Training from scratch. {plan.reason}"]
            selection = {"tried": [], "reasons": reasons, "teacher": None, "weights": [], "lacking": plan.lacking}
            return self._from_scratch(data, facts, train, selection, plan.seconds)
        if not plan.scratch and self.request.arch is None:  # no network from scratch will stand in, so refuse now
            cut_space(self.components, plan.backbones[0], facts, self._hopeful_limits()).baseline()
        seconds_left = plan.seconds and plan.seconds - self.stopwatch.spent
        return Settings(
            request=self.request,
            data=facts,
            method=AUTO,
            space=self.request.space,
            scores="logits",
            limits=self.limits,
            seconds=plan.seconds,
            recipe=Recipe(batch_size=1),
            runtime=self.runtime,
            architectures=[],
            options=asdict(plan) | {"seconds_left": seconds_left},
            space_options={},
            pretrained=None,
            warnings=list(data.warnings),
            notes=self._notes,
            joins_validation=_is_small(facts),
        )

    def _fit_into_time_left(self, seconds: float) -> None:
        """Try less if starting and loading have taken most of the budget, as timing a new machine's blocks may."""
        plan = self.plan
        overhead = self.stopwatch.spent + _LEAST_EXPORT_SECONDS
        if seconds - overhead < 2 * _LEAST_SELECTING_SECONDS:
            del plan.backbones[1:]
        if not plan.scratch or self.request.teacher not in (planning.ANY, None):
            require_time(seconds, overhead, _LEAST_SELECTING_SECONDS)
        elif seconds - overhead < _LEAST_SELECTING_SECONDS:
            plan.backbones, plan.teacher = [], None
            plan.reason = "After loading, too little time was left to try pretrained weights."

    def _hopeful_limits(self) -> Limits:
        limits = self.limits
        return limits.but(latency_ms=2 * limits.latency_ms) if limits.latency_ms else limits

    def after(self, choice: Choice, before: Settings, data: Dataset, train: Feed) -> Settings:
        """Return the settings of the run that a selection has chosen. `train` is normalised as `before` says."""
        selection = choice.record | {"lacking": before.options["lacking"]}
        if about_colour := before.options.get("about_colour"):
            selection["reasons"] = [*selection["reasons"], about_colour]
        if choice.fine_tuning:
            settings = self._fine_tuning(choice, choice.fine_tuning, before, train)
            return replace(settings, selection=selection)
        if before.options["reason"]:
            selection["reasons"] = [f"Training from scratch. {before.options['reason']}", *selection["reasons"][1:]]
        self._notes = list(before.notes)
        return self._from_scratch(data, before.data, train, selection, before.seconds)

    def _from_scratch(
        self, data: Dataset, facts: DataFacts, train: Feed, selection: dict[str, Any], seconds: float | None
    ) -> Settings:
        settings = plan_from_scratch(self, data, facts, train, selection, seconds)
        return replace(
            settings,
            int8=_int8(self.request, is_needed=bool(settings.int8)),
            joins_validation=_is_small(facts),
            selection=selection,
            notes=[*self._notes, *settings.notes],
        )

    def _fine_tuning(self, choice: Choice, chosen: FineTuning, before: Settings, train: Feed) -> Settings:
        facts = replace(before.data, mean=chosen.mean, std=chosen.std)
        original = self.components.backbone(choice.winner.start, facts.input_shape[0])
        settings = replace(
            before,
            data=facts,
            method=FINE_TUNE,
            space=CutSpace.info.name,
            limits=chosen.limits,
            runtime=chosen.runtime,
            architectures=[dict(chosen.architecture)],
            pretrained=original.pretrained.about,
            int8=_int8(self.request, is_needed=choice.winner.precision == "int8"),
        )
        self.components = self.components.after_planning(settings)
        samples = float((self.request.epochs or 0) * facts.samples["train"])
        if before.seconds:
            network = self.components.space(settings).network(chosen.architecture)
            inferred = chosen.recipe.calibration + _tested_pictures(before)
            reserve = export_seconds(network, self.request, settings.int8) + device_files.extra_seconds(settings)
            slowness = max(TESTING_SLOWNESS, device_files.testing_slowness(settings))
            reserve += slowness * chosen.inference_seconds * inferred
            seconds = before.seconds - self.stopwatch.spent - reserve
            samples = before.runtime.processes * seconds / chosen.training_seconds
            settings = replace(settings, reserve=reserve)
            if seconds < _LEAST_TRAINING_SHARE * before.seconds and chosen.frozen_stages < ALL_STAGES:
                warning = f"Only {max(seconds, 0):.0f}s are left for the winner's training. Give more --time."
                settings = replace(settings, warnings=[*settings.warnings, warning])
        steps = max(1, math.ceil(samples / chosen.recipe.batch_size))
        findings = {
            "front": chosen.front if self.request.arch is None else [],
            "candidates": len(choice.record["tried"]),
        }
        reports = min(_MOST_REPORTS, math.ceil(steps / _STEPS_PER_REPORT))
        options = {
            "frozen_stages": chosen.frozen_stages,
            "dropout": chosen.dropout,
            "reports": reports,
            "findings": findings,
        }
        changes = chosen.recipe.augmentation
        if changes.shift:  # it is in pixels, and the pictures may have been decoded again
            changes = replace(changes, shift=min(facts.input_shape[1:]) // 8)
        settings = replace(settings, recipe=replace(chosen.recipe, steps=steps, augmentation=changes), options=options)
        return settings.with_memory(plan_memory(self.components, settings, train))


def _is_small(facts: DataFacts) -> bool:
    """Return whether the validation pictures are worth training on, and their outputs few enough to keep."""
    outputs = facts.samples["validation"] * len(facts.classes)
    return facts.samples["train"] < planning.MANY_PICTURES and outputs <= _MOST_KEPT_OUTPUTS


def _tested_pictures(settings: Settings) -> int:
    """Return how many pictures the exported model is measured on."""
    samples = settings.data.samples
    return samples["test"] if settings.joins_validation else samples["test"] + samples["validation"]


def _int8(request: Request, is_needed: bool) -> bool | None:
    """Return the settings' `int8`. Under a limit on size alone, a file of a quarter of the bytes is worth a try."""
    if is_needed:
        return True
    if request.int8 is not None:
        return request.int8
    return None if request.max_params and not (request.max_latency or request.target) else False


def cut_space(components: Components, source: str, facts: DataFacts, limits: Limits) -> CutSpace:
    space = CutSpace(facts.shapes, limits, None, components.backbone(source, facts.input_shape[0]))
    space.resizes_outside = limits.is_micro
    return space


def create_selection(settings: Settings, components: Components, context: Context) -> Selection:
    """Return the selection that a run's settings describe, until it has chosen."""
    request = settings.request
    facts = settings.data
    options = settings.options
    precisions = ["int8" if request.int8 else "fp32"]
    if latency_checks.may_choose_int8(request):
        precisions.append("int8")
    asked = UserChoices(
        precisions=precisions,
        side=round(facts.shapes.side) if request.image_size else None,
        augment=request.augment,
        architecture=Architecture(request.arch) if isinstance(request.arch, dict) else None,
        needs_teacher=request.teacher != planning.ANY,
        seconds=options["seconds_left"],
        epochs=request.epochs,
        memory=request.memory,
    )
    spaces = [cut_space(components, source, facts, settings.limits) for source in options["backbones"]]
    return Selection(
        context,
        asked,
        backbones=[Backbone(space, context, (facts.mean, facts.std)) for space in spaces],
        scratch=ElasticSpace(facts.shapes, _scratch_limits(settings)) if options["scratch"] else None,
        teacher=load_teacher(options["teacher"]) if options["teacher"] else None,
        timers=latency_checks.timers(request, facts.input_shape),
        tested_pictures=_tested_pictures(settings),
    )


def _scratch_limits(settings: Settings) -> Limits:
    """Return the limits of the network that stands for `carve` in a trial: no more than that would take unasked."""
    usual = sizing.default_macs(settings.data.shapes)
    return settings.limits.but(macs=min(settings.limits.macs or usual, usual))
