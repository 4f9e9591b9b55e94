"""Plans a run of any method in any space: a search, and then its winner trained from scratch."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Dataset
from netcarve.engine import MemoryPlan, host
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.export.bundle import require_exportable
from netcarve.job import gauge, resources, sizing
from netcarve.job.budget import Stopwatch
from netcarve.job.plans.base import UNPLANNED, Planner, require_time
from netcarve.job.request import Request
from netcarve.job.settings import DataFacts, Settings
from netcarve.limits import Limits
from netcarve.methods.base import Method, SearchThenTrain
from netcarve.methods.catalogue import DEFAULT, METHODS, sorted_out
from netcarve.methods.context import Context, Recipe, Work
from netcarve.methods.fixed import FINAL_CALIBRATION, TrainOne
from netcarve.methods.oneshot.single_path import SinglePath
from netcarve.methods.searchers import SEARCHERS, Searcher
from netcarve.models import hooks
from netcarve.models.catalogue import SPACES
from netcarve.models.own import space_class
from netcarve.models.space import Shapes, Space
from netcarve.space import Architecture
from netcarve.units import format_count, format_seconds

_DEFAULT_SECONDS = 600
_FEWEST_STEPS, _ENOUGH_STEPS = 3, 100  # of a search's stage
_DEEP = 4  # with many small layers a step has a high fixed cost, so a run takes this many times fewer
_PER_MODULE = 4000  # bytes that a step needs for each module beside its tensors: records, and tensors' headers
_EXPORT_PER_MODULE = 0.005  # seconds


class GeneralPlanner(Planner):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        if request.method == DEFAULT:
            raise InputError(
                f"The method {DEFAULT} predicts speed and capacity from the layers of the elastic space, so it "
                f"searches no other. Leave --method out, or give one of {', '.join(METHODS)}."
            )
        self.method: type[Method] | None = (
            None if request.method == "train" else request.part("method", METHODS, SinglePath)
        )
        self.searcher = request.part("searcher", SEARCHERS, Searcher) if request.searcher else None
        if self.searcher and not (self.method and self.method.searcher):
            raise InputError(
                f"The method {request.method} learns its pick, and has no use for --searcher. Leave it out."
            )
        self.space_class = SPACES.get(request.space) or space_class(request.own("space"))
        self._spaces: dict[str, Space] = {}
        defaults, of_space = self._defaults(), self.space_class.info.defaults
        if isinstance(request.arch, dict):
            of_space = {key: value for key, value in of_space.items() if key not in self.space_class.info.for_search}
        given, self.space_options = sorted_out(request.options, defaults, of_space)
        self.options = defaults | given
        if self.method and not 0 < self.options["share"] <= 1:
            raise InputError(
                f"share is the search's part of the budget, above 0 and at most 1, not {self.options['share']}."
            )

    def _defaults(self) -> dict:
        """A class's options add to those of the classes that it derives from."""
        family = reversed(self.method.__mro__) if self.method else ()
        return {key: value for kind in family for key, value in vars(kind).get("defaults", {}).items()}

    def statistics(self, data: Dataset) -> tuple[list[float], list[float]]:
        return (
            data.statistics() if self.space_class.info.standardised else ([0.0] * data.shape[0], [1.0] * data.shape[0])
        )

    def space(self, settings: Settings) -> Space:
        return self._space(settings.data.task, settings.limits, settings.space_options)

    def _space(self, *arguments: Any) -> Space:
        """The same object each time, since a space remembers what it has measured."""
        return self._spaces.setdefault(repr(arguments), self.space_class(*arguments))

    def _draft(self, data: Dataset, facts: DataFacts, runtime: Runtime, limits: Limits, recipe: Recipe) -> Settings:
        request = self.request
        return Settings(
            *(request, facts, request.method, request.space, limits, None, 0.0, recipe, runtime, UNPLANNED),
            notes=[],
            warnings=list(data.warnings),
            architectures=[],
            options=self.options,
            space_options=self.space_options,
        )

    def settings(
        self, data: Dataset, facts: DataFacts, train: Feed, runtime: Runtime, stopwatch: Stopwatch
    ) -> Settings:
        request, pictures = self.request, len(data.train)
        asked = gauge.calibrated(
            request, self.asked, lambda limits: self._space(facts.task, limits, self.space_options), self._like
        )
        settings = self._draft(data, facts, runtime, asked, Recipe(2, 1, Augmentation()))
        given = isinstance(request.arch, dict)
        if not (asked or given) and self.space_class.info.scales:
            settings = dataclasses.replace(settings, limits=Limits(sizing.default_macs(facts.task)))
            settings.notes.append(f"No limit given: using --max-macs {format_count(settings.limits.macs or 0)}.")
        seconds = request.time or (0.0 if request.epochs else _DEFAULT_SECONDS)
        if not (request.time or request.epochs):
            settings.notes.append(f"No budget given: using --time {format_seconds(seconds)}.")
        share = self.options.get("share", 0.0)

        samples = float((request.epochs or 0) * pictures)
        if seconds:
            settings, speed = self._affordable(settings, train, (1 - share or 1) * (seconds - stopwatch.spent))
            samples = speed * (seconds - stopwatch.spent)
        if self.method and not self.method.searcher:  # all candidates run, and steps are few
            most = 64 * max(1, runtime.threads // 4) if runtime.device == "cpu" else 256
            batch = min(sizing.batch_size(pictures, samples, facts.task, runtime), most * runtime.processes)
        else:
            batch = sizing.batch_size(pictures, _DEEP * samples, facts.task, runtime)
        settings = dataclasses.replace(settings, recipe=Recipe(batch, 1, Augmentation()))
        if not self.method:
            settings.architectures.append(dict(self._network(settings)))
        if not self.space_class.info.scales:
            self._try_export(settings)
        searching = 0.0
        if seconds and self.method and self.method.passes(self.options):
            settings, searching = self._search_within(settings, train, share * (seconds - stopwatch.spent))
        settings = settings.planned(self.plans(settings, train))

        reserve = 0.0
        if seconds:
            reserve, speed = self._measure(settings, data, train, seconds)
            reserve = reserve if share < 1 else 1.0
            require_time(
                seconds, stopwatch.spent + reserve, max(searching / (share or 1), 5 * batch / speed / (1 - share or 1))
            )
            samples = runtime.processes * speed * (seconds - stopwatch.spent - reserve)
        recipe = Recipe(
            batch, max(1, math.ceil(samples / batch)), self.augmentation(data, (1 - share) * samples / pictures)
        )
        return dataclasses.replace(settings, recipe=recipe, seconds=seconds or None, reserve=reserve)

    def _try_export(self, settings: Settings) -> None:
        """Now, rather than after the training."""
        examples = torch.rand(2, *settings.data.input_shape, generator=torch.Generator().manual_seed(0))
        require_exportable(self.space(settings).network(self._network(settings)), examples)

    def vet(self, task: Shapes) -> None:
        self._like(self._space(task, Limits(self.request.max_macs, self.request.max_params), self.space_options))

    def _like(self, space: Space) -> Architecture:
        """The network that the run will train, or one like it."""
        return space.adopt(self.request.arch) if isinstance(self.request.arch, dict) else space.baseline()

    def _network(self, settings: Settings) -> Architecture:
        return self._like(self.space(settings))

    def _affordable(self, settings: Settings, train: Feed, seconds: float) -> tuple[Settings, float]:
        """Limits whose network can learn in the time, and a rough count of the pictures that it trains a second."""
        task, size, first = settings.data.task, _probe_size(settings), settings.limits
        while True:
            space, architecture = self.space(settings), self._network(settings)
            speed = size / resources.seconds_per_pass(space.network(architecture), train, size, settings.runtime, True)
            speed *= settings.runtime.processes
            lacking = speed * seconds / sizing.enough_pictures(len(train))
            macs, floor = space.cost(architecture).macs, sizing.default_macs(task) / 4
            if lacking >= 0.5 or macs <= floor or isinstance(self.request.arch, dict) or not space.info.scales:
                break
            lower = dataclasses.replace(settings, limits=first.but(macs=sizing.rounded(max(macs * lacking, floor))))
            try:
                self._network(lower)
            except InputError:
                break
            if lower.limits == settings.limits:
                break
            settings = lower
        if settings.limits != first:
            settings.notes.append(sizing.aiming_lower(settings.limits))
        return settings, speed

    def _search_within(self, settings: Settings, train: Feed, seconds: float) -> tuple[Settings, float]:
        """Narrows the supernet if the search would take too few steps. Also gives the least time that it needs."""
        assert self.method
        size, options = _probe_size(settings), settings.options

        def least(settings: Settings) -> float:
            times = [
                resources.seconds_per_pass(net, train, size, settings.runtime, True)
                for net in self._supernets(settings)
            ]
            return len(times) * max(times) * settings.runtime.share(settings.recipe.batch_size) / size

        step = least(settings) * self.method.passes(options)
        if step * _ENOUGH_STEPS > seconds and (lighter := hooks.lighter_options(self.space(settings))):
            settings = dataclasses.replace(settings, space_options=settings.space_options | lighter)
            changes = ", ".join(f"{key}={value}" for key, value in lighter.items())
            settings.notes.append(
                f"Searching with {changes}: the published supernet would take too few steps in this time."
            )
            step /= 2
        if step * _ENOUGH_STEPS > 4 * seconds:
            settings.warnings.append(
                f"The search has time for only about {max(1, round(seconds / step))} steps to a stage, so its pick "
                "is little better than chance. Give more --time, or use the default method."
            )
        return settings, _FEWEST_STEPS * step

    def _measure(self, settings: Settings, data: Dataset, train: Feed, seconds: float) -> tuple[float, float]:
        """The seconds to keep for evaluation and export, and the pictures that the last phase trains a second."""
        network, runtime, plan = (
            self.space(settings).network(self._network(settings)),
            settings.runtime,
            settings.memory,
        )
        with host.keeping_memory(resources.spare_memory(plan, runtime, settings.space)):
            speed = resources.measure_speed(
                network, train, settings.recipe.batch_size, runtime, plan, min(0.5, seconds / 100)
            )
            each = resources.seconds_per_pass(network, train, plan.micro_batch, runtime, False) / plan.micro_batch
        evaluated = min(FINAL_CALIBRATION, len(train)) + len(data.validation) + len(data.test)
        return sizing.export_seconds(self.request) + _EXPORT_PER_MODULE * len(
            list(network.modules())
        ) + each * evaluated, speed

    def _supernets(self, settings: Settings) -> Iterator[nn.Module]:
        return self.method.heaviest(self.space(settings), settings.options) if self.method else iter(())

    def _last(self, settings: Settings) -> Iterator[nn.Module]:
        space = self.space(settings)
        yield space.network(settings.architectures[0] if settings.architectures else hooks.heaviest_architecture(space))

    def plans(self, settings: Settings, train: Feed) -> list[MemoryPlan]:
        plans, copies = [], 3 if settings.options.get("order") == 2 else 1  # for a checkpoint, and a virtual step
        for networks in (self._supernets(settings), self._last(settings)):
            for network in networks:
                reserve = copies * sum(p.nbytes for p in network.parameters()) + _PER_MODULE * len(
                    list(network.modules())
                )
                batch, memory = settings.recipe.batch_size, settings.request.memory
                plans.append(resources.plan(network, train, batch, settings.runtime, memory, reserve))
        return plans

    def work(self, settings: Settings, context: Context, data: Dataset) -> Work:
        if self.method:
            return SearchThenTrain(
                dataclasses.replace(context, searcher=self.searcher),
                self.space(settings),
                self.method,
                settings.options,
            )
        return TrainOne(context, self.space(settings), Architecture(settings.architectures[0]))


def _probe_size(settings: Settings) -> int:
    """Few pictures, since no memory plan has been made yet."""
    if settings.runtime.device != "cpu":
        return 32
    return max(2, min(16, round(16 * 32**2 / settings.data.task.side**2) // (2 if settings.request.memory else 1)))
