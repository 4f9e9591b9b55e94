"""Plans a run in the default space, by the default method or for one network."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import nn

from netcarve.data.batches import Feed
from netcarve.data.dataset import Dataset
from netcarve.data.read_options import DataPreview
from netcarve.engine import MemoryPlan, devices, host
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.job import gauge, resources, sizing
from netcarve.job.budget import Stopwatch
from netcarve.job.folder import RunFolder
from netcarve.job.plans.base import Planner, require_time
from netcarve.job.plans.transfer import TransferPlanner, is_small_set_of_photographs
from netcarve.job.request import Request
from netcarve.job.settings import DataFacts, Settings
from netcarve.job.supervisor import kept_supernet
from netcarve.limits import Limits
from netcarve.methods import carve
from netcarve.methods.catalogue import sorted_out
from netcarve.methods.context import Context, Recipe, Work
from netcarve.methods.fixed import FINAL_CALIBRATION, TrainOne
from netcarve.methods.promise import Promise
from netcarve.methods.scoring import cost_in_pictures
from netcarve.methods.searchers import SEARCHERS, Searcher
from netcarve.models import elastic
from netcarve.models.elastic import scaling
from netcarve.models.elastic.space import ElasticSpace
from netcarve.models.space import Shapes, Values
from netcarve.space import Architecture
from netcarve.space.layers import Elastic
from netcarve.space.paths import activate, live_modules
from netcarve.units import format_count, format_seconds

FEWEST_STEPS_TO_SEARCH = 10
BF16_FROM_MACS = 100e6  # on a CPU, an estimate of where PyTorch's bfloat16 overtakes the float32 kernels


class CarvePlanner(Planner):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        sorted_out(request.options)
        self.searcher = request.part("searcher", SEARCHERS, Searcher) if request.searcher else None

    def suited_to(self, glance: DataPreview) -> Planner:
        if self.request.pretrained != "auto" or not is_small_set_of_photographs(glance):
            return self
        try:
            return TransferPlanner.by_default(self.request, self.asked, glance)
        except InputError as error:
            self.notes.append(
                f"Searching from scratch, although pretrained weights would suit so few photographs. {error}"
            )
            return self

    def vet(self, task: Shapes) -> None:
        if not isinstance(self.request.arch, dict):
            scaling.require_reachable(task, Limits(self.request.max_macs, self.request.max_params))

    def settings(
        self, data: Dataset, facts: DataFacts, train: Feed, runtime: Runtime, stopwatch: Stopwatch
    ) -> Settings:
        request = self.request
        task, pictures, warnings = facts.task, len(data.train), list(data.warnings)
        notes: list[str] = []
        limits, seconds = _limits_and_time(request, self.asked, task, pictures, runtime, stopwatch, notes)
        centre = Architecture(request.arch) if isinstance(request.arch, dict) else scaling.reference(task, limits)
        searching, space = request.arch is None, ElasticSpace(task, limits)

        if request.epochs:
            samples = float(request.epochs * pictures)
        else:
            samples = sizing.pictures_per_second(task, centre, pictures, runtime) * (seconds - stopwatch.spent)
        batch = sizing.batch_size(pictures, samples, task, runtime)
        if runtime.device == "cpu" and devices.has_bfloat16(train.device):
            pays = runtime.kernels == "plain" or elastic.cost(centre, *task).macs >= BF16_FROM_MACS
            runtime = dataclasses.replace(runtime, precision="bf16" if pays else "fp32")
        promise = Promise(task, limits, runtime, batch, max(0, samples / pictures) if seconds else None)
        paths = carve.shortlist(centre, promise, request.seed) if searching else [centre]
        memory = _plan(task, paths, train, batch, runtime, request.memory)

        reserve = 0.0
        if seconds:
            with host.keeping_memory(resources.spare_memory(memory, runtime)):
                speed = resources.measure_speed(
                    space.network(centre), train, batch, runtime, memory, min(0.5, seconds / 100)
                )
            # Evaluation runs the exported network, on plain PyTorch, as its user will.
            evaluated = min(FINAL_CALIBRATION, pictures) + len(data.validation) + len(data.test)
            reserve = sizing.export_seconds(request) + 0.6 * evaluated / speed
            require_time(seconds, stopwatch.spent + reserve, max(1, 5 * batch / speed))
            samples = runtime.processes * speed * (seconds - stopwatch.spent - reserve)
        steps = max(1, math.ceil(samples / batch))

        least_scoring = carve.FEWEST * cost_in_pictures(pictures, len(data.validation))
        if searching and (steps < FEWEST_STEPS_TO_SEARCH or (seconds and samples < 12 * least_scoring)):
            searching = False
            warnings.append(
                "The budget is too short to search, so one network that fits the limit is trained instead. "
                f"Give more {'--time' if seconds else '--epochs'} to search."
            )
        recipe = Recipe(batch, steps, self.augmentation(data, samples / pictures))
        return Settings(
            request=request,
            data=facts,
            method="carve" if searching else "train",
            limits=limits,
            space=space.info.name,
            options={"promise_epochs": promise.epochs, "inherits": self._inherits()},
            seconds=seconds or None,
            reserve=reserve,
            recipe=recipe,
            runtime=runtime,
            memory=memory,
            notes=notes,
            warnings=warnings,
            architectures=[dict(path) for path in (paths if searching else paths[:1])],
        )

    def _inherits(self) -> bool:
        """A point of the default method's front keeps its weights, as the winner did."""
        parent = self.request.parent
        return bool(parent and Settings.load(RunFolder(parent).settings).method == "carve" and kept_supernet(parent))

    def plans(self, settings: Settings, train: Feed) -> list[MemoryPlan]:
        task, batch = settings.data.task, settings.recipe.batch_size
        return [_plan(task, settings.architectures, train, batch, settings.runtime, settings.request.memory)]

    def work(self, settings: Settings, context: Context, data: Dataset) -> Work:
        task, paths = settings.data.task, [Architecture(values) for values in settings.architectures]
        if settings.options.get("inherits"):
            kept = kept_supernet(settings.request.parent or "")
            return carve.FinishAnother(context, ElasticSpace(task, settings.limits), paths[0], kept)
        if settings.method == "train":
            return TrainOne(context, ElasticSpace(task, settings.limits), paths[0])
        batch, epochs = settings.recipe.batch_size, settings.options["promise_epochs"]
        context = dataclasses.replace(context, searcher=self.searcher)
        return carve.Carve(context, Promise(task, settings.limits, settings.runtime, batch, epochs), paths)


def _plan(
    task: Shapes, paths: Sequence[Values], train: Feed, batch: int, runtime: Runtime, memory: int | None
) -> MemoryPlan:
    """Plan for the largest phase of a run that trains `paths`: the heaviest of them, in their supernet."""
    largest, reserve = max(paths, key=lambda path: elastic.activations(elastic.layout(path, *task))), 0
    if len(paths) > 1:
        with torch.device("meta"):
            supernet = elastic.build(task.input_shape, task.classes, scaling.options_around(paths[0]))
        used: dict[nn.Parameter, int] = {}
        for path in paths:  # only these get gradients and momenta
            activate(supernet, path)
            used |= {p: p.nbytes for m in live_modules(supernet) for p in m.parameters(isinstance(m, Elastic))}
        reserve = sum(p.nbytes for p in supernet.parameters()) + 2 * sum(used.values())
    return resources.plan(
        elastic.network(largest, task.input_shape, task.classes), train, batch, runtime, memory, reserve
    )


def _limits_and_time(
    request: Request,
    asked: Limits,
    task: Shapes,
    pictures: int,
    runtime: Runtime,
    stopwatch: Stopwatch,
    notes: list[str],
) -> tuple[Limits, float]:
    """The limits to aim at, and the seconds of the whole run (0 under --epochs)."""
    arch = request.arch if isinstance(request.arch, dict) else None
    asked = gauge.calibrated(
        request,
        asked,
        lambda within: ElasticSpace(task, within),
        lambda space: space.adopt(arch) if arch else space.baseline(),
    )
    if isinstance(request.arch, dict):
        limits, centre = asked, ElasticSpace(task, asked).adopt(request.arch)
    else:
        scaling.require_reachable(task, asked)
        least = max(elastic.cost(net, *task).macs for net in scaling.smallest(task))
        usual = None if asked.latency_ms else max(sizing.default_macs(task) * (4 if asked.params else 1), least)
        limits = asked.but(macs=asked.macs or usual)
        centre = scaling.reference(task, limits)

    seconds = request.time or 0.0
    if not (request.time or request.epochs):
        seconds = sizing.default_seconds(task, centre, pictures, runtime) + 60 * (stopwatch.spent // 30)
        notes.append(f"No budget given: using --time {format_seconds(seconds)}.")
    if not isinstance(request.arch, dict):
        if seconds:
            limits = sizing.affordable(task, limits, pictures, seconds - stopwatch.spent, runtime)
        aim = format_count(limits.macs or 0)
        if not (asked.macs or asked.latency_ms):
            notes.append(f"No {'limit on MACs' if asked.params else 'limit'} given: using --max-macs {aim}.")
        elif limits != asked:
            notes.append(sizing.aiming_lower(limits))
    return limits, seconds
