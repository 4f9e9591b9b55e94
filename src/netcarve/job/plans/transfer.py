"""Plans a run that starts from pretrained weights."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from contextlib import suppress

from netcarve.data.augmentation import are_photographs
from netcarve.data.batches import Feed
from netcarve.data.dataset import Dataset, Shape
from netcarve.data.read_options import DataPreview
from netcarve.engine import MemoryPlan
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.job import gauge, resources, sizing
from netcarve.job.budget import Stopwatch
from netcarve.job.plans.base import UNPLANNED, Planner, require_time
from netcarve.job.request import Request
from netcarve.job.settings import DataFacts, Settings
from netcarve.limits import Limits
from netcarve.methods import fronts, probe, transfer
from netcarve.methods.catalogue import TRANSFER, sorted_out
from netcarve.methods.context import Context, Recipe, Work
from netcarve.models.resnet import weights
from netcarve.models.resnet.space import ResNetSpace
from netcarve.models.resnet.weights import Weights
from netcarve.models.space import Shapes
from netcarve.space import Architecture, Cost
from netcarve.units import format_count, format_seconds

FEW_PICTURES = 10_000
LEAST = Cost(1_500_000, 50_000_000)  # below these, too little of a ResNet is left to take it unasked
_LEAST_SECONDS, _OVERHEAD = 20, 8
_MACS_A_SECOND = {"cpu": 20e9, "card": 2e12}  # of fine-tuning, as forward MACs: on one core, and on one card
_MOST_CANDIDATES, _SMOOTHING = 12, 0.1


def is_small_set_of_photographs(glance: DataPreview) -> bool:
    might = glance.count <= FEW_PICTURES and glance.channels == 3 and min(glance.sizes["median"]) >= 32
    return might and are_photographs(glance.sample(32))


def _enough_pictures(pictures: int) -> float:
    """To fine-tune well: about 13 epochs of 1,000 pictures, or 23 of 300."""
    return 400 * math.sqrt(pictures)


def _speed(runtime: Runtime) -> float:
    each = _MACS_A_SECOND["cpu"] * runtime.threads**0.85 if runtime.device == "cpu" else _MACS_A_SECOND["card"]
    return each * runtime.processes


class TransferPlanner(Planner):
    def __init__(self, request: Request, source: str | None = None) -> None:
        super().__init__(request)
        sorted_out(request.options)
        self.source = source or str(request.pretrained)

    @staticmethod
    def by_default(request: Request, asked: Limits, glance: DataPreview) -> "TransferPlanner":
        """Refuses where a search from scratch is the better one, or the only one."""
        if asked.fraction_used(LEAST._asdict()) > 1:
            raise InputError(f"They need a limit of at least {Limits(LEAST.macs, LEAST.params)}.")
        if (request.time or math.inf) < _LEAST_SECONDS:
            raise InputError(f"They need --time {_LEAST_SECONDS}s or more.")
        planner = TransferPlanner(request, weights.DEFAULT)
        planner.asked, space = asked, planner.space(Shapes((3, 32, 32), glance.classes), asked)
        if space.cost(space.baseline()).macs < LEAST.macs * bool(asked.latency_ms):
            raise InputError(f"Within {asked}, too little of their network would be left.")
        planner.notes.append(
            "These are few photographs, which do best on pretrained weights. --pretrained none would not use any."
        )
        return planner

    @functools.cached_property
    def weights(self) -> Weights:
        return weights.fetch(self.source)

    def space(self, task: Shapes, limits: Limits) -> ResNetSpace:
        return ResNetSpace(task, limits, weights=self.weights)

    def _aim(self, task: Shapes, pictures: int, runtime: Runtime) -> tuple[Limits, float]:
        """The limits to aim at, and the seconds of the whole run (0 under --epochs)."""
        request = self.request
        space = self.space(task, asked := self.asked)
        if isinstance(request.arch, dict):
            macs = space.cost(space.adopt(request.arch)).macs
        else:
            whole = space.cost(space.baseline() if asked.latency_ms else space.whole).macs
            macs = min(asked.macs or (whole if asked.latency_ms else whole // 2), whole)
        each = _enough_pictures(pictures) / _speed(runtime)  # seconds, for each MAC of the network
        seconds = 0.0 if request.epochs else request.time or 60.0 * min(max(math.ceil(macs * each / 60), 1), 10)
        if isinstance(request.arch, dict):
            return asked, seconds
        affordable = max(sizing.rounded(max(seconds - _OVERHEAD, 0) / each), LEAST.macs) if seconds else macs
        usual = None if asked.latency_ms else macs
        return asked.but(macs=affordable if affordable < macs else asked.macs or usual), seconds

    def shape_for(self, glance: DataPreview, runtime: Runtime) -> Shape:
        """Large pictures are decoded at the resolution of the most promising network."""
        height, width = self.request.image_size or glance.shrunk(math.inf)
        task = Shapes((glance.channels, height, width), glance.classes)
        space, arch = self.space(task, self._aim(task, glance.count, runtime)[0]), self.request.arch
        side = (arch if isinstance(arch, dict) else space.baseline())["resolution"]
        return task.input_shape if self.request.image_size else (glance.channels, *glance.shrunk(side**2))

    def statistics(self, data: Dataset) -> tuple[list[float], list[float]]:
        return (weights.MEAN, weights.STD) if data.shape[0] == 3 else data.statistics()

    def settings(
        self, data: Dataset, facts: DataFacts, train: Feed, runtime: Runtime, stopwatch: Stopwatch
    ) -> Settings:
        request, pictures, task = self.request, len(data.train), facts.task
        arch = request.arch if isinstance(request.arch, dict) else None
        self.asked = gauge.calibrated(
            request,
            self.asked,
            lambda within: self.space(task, within),
            lambda space: space.adopt(arch) if arch else space.baseline(),
        )
        limits, seconds = self._aim(task, pictures, runtime)
        notes = [f"Starting from {self.source} (licence: {self.weights.licence}), which was trained on ImageNet."]
        if not (request.time or request.epochs):
            seconds += 60 * (stopwatch.spent // 30)
            notes.append(f"No budget given: using --time {format_seconds(seconds)}.")
        if limits.macs != request.max_macs:
            aim = f"No limit on MACs given: using --max-macs {format_count(limits.macs or 0, up=True)}."
            notes.append(sizing.aiming_lower(limits) if request.max_macs or request.max_latency else aim)
        space = self.space(task, limits)
        paths = [space.adopt(request.arch)] if isinstance(request.arch, dict) else space.shortlist()
        batch = min(pictures, (32 if runtime.device == "cpu" else 64) * max(1, runtime.processes // 2))
        samples = (request.epochs or 0) * pictures or seconds * _speed(runtime) / space.cost(paths[0]).macs
        each = probe.pictures_for(task.classes, pictures) / 2.5  # a candidate, in pictures trained on
        count = 1 if request.arch else min(_MOST_CANDIDATES, max(2, round(transfer.SEARCH_SHARE * samples / each)))
        settings = Settings(
            *(request, facts, "train" if request.arch else TRANSFER, space.info.name, limits, seconds or None, 0.0),
            *(Recipe(batch, 1, self.augmentation(data, 0)), runtime, UNPLANNED),
            notes=notes,
            warnings=list(data.warnings),
            architectures=[
                *map(
                    dict, dict.fromkeys([*paths[: min(count, 2)], *self._rungs(space, paths[0], count), *paths[:count]])
                )
            ],
            pretrained=self.weights.about,
        )
        settings, reserve = settings.planned(self.plans(settings, train)), 0.0
        if seconds:
            size, network = min(16, settings.memory.micro_batch), space.network(paths[0])
            one = resources.seconds_per_pass(network, train, size, runtime, False) / size
            evaluated = min(transfer.FineTune.calibration, pictures) + len(data.validation) + len(data.test)
            reserve = sizing.export_seconds(request) + 2.5e-7 * space.cost(paths[0]).params + one * evaluated
            require_time(seconds, stopwatch.spent + reserve, 1 + one * 2.5 * (each + 3 * batch))
            samples = runtime.processes * (seconds - stopwatch.spent - reserve) / (2 * one)
        changes = settings.recipe.augmentation  # a short run too gains from wide shifts, since it has little to learn
        changes = dataclasses.replace(changes, shift=min(data.shape[1:]) // 8 * bool(changes.shift))
        recipe = Recipe(batch, max(1, math.ceil(samples / batch)), changes, _SMOOTHING)
        return dataclasses.replace(settings, recipe=recipe, reserve=reserve)

    def _rungs(self, space: ResNetSpace, best: Architecture, count: int) -> Iterator[Architecture]:
        """Cheaper networks, for the front."""
        for times in fronts.RUNGS[: 2 * (count > 1)]:
            with suppress(InputError):
                yield self.space(space.shapes, space.limits.but(macs=space.cost(best).macs // times)).baseline()

    def plans(self, settings: Settings, train: Feed) -> list[MemoryPlan]:
        """For the heaviest candidate. The weights, as read and as a supernet, lie beside it at times."""
        if settings.pretrained and settings.pretrained["sha256"] != self.weights.digest:
            raise InputError(
                f"The weights {self.source} have changed since the run began. Put them back, or start anew."
            )
        space = self.space(settings.data.task, settings.limits)
        path = max(settings.architectures, key=lambda cut: (cut["resolution"], space.cost(cut).macs))
        network = transfer.for_tuning(space.network(path), space, path)
        most = max(space.cost(cut).params for cut in settings.architectures)
        reserve = 2 * self.weights.path.stat().st_size + 16 * (most - space.cost(path).params)
        return [
            resources.plan(
                network, train, settings.recipe.batch_size, settings.runtime, settings.request.memory, reserve
            )
        ]

    def work(self, settings: Settings, context: Context, data: Dataset) -> Work:
        space = self.space(settings.data.task, settings.limits)
        return transfer.Transfer(context, space, [*map(Architecture, settings.architectures)])
