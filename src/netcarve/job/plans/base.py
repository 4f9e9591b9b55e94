"""What planning any kind of run involves."""

import math

from netcarve.data import augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Dataset, Shape, Source, imbalance
from netcarve.data.read_options import DataPreview
from netcarve.data.splits import make_splits
from netcarve.engine import MemoryPlan
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.job import resources
from netcarve.job.budget import Stopwatch
from netcarve.job.request import Request
from netcarve.job.settings import DataFacts, Settings
from netcarve.limits import Limits
from netcarve.methods.context import Context, Work
from netcarve.models.space import Shapes

UNPLANNED = MemoryPlan(1, False, 0, 0)
IMBALANCED = 3  # times


class Planner:
    """Making one refuses what can be refused without the data."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.asked = Limits(request.max_macs, request.max_params, request.max_latency)  # a job adds the predictor
        self.notes: list[str] = []  # of what it chose before there were settings

    def runtime(self) -> Runtime:
        return resources.choose_runtime(self.request.device, self.request.epochs is not None)

    def suited_to(self, glance: DataPreview) -> "Planner":
        """This one, unless the data calls for another."""
        return self

    def shape_for(self, glance: DataPreview, runtime: Runtime) -> Shape:
        height, width = self.request.image_size or glance.usual_size
        self.vet(Shapes(shape := (glance.channels, height, width), glance.classes))
        return shape

    def vet(self, task: Shapes) -> None:
        """May refuse a task before its pictures are decoded."""

    @staticmethod
    def split_for(source: Source, request: Request) -> Dataset:
        return make_splits(source, request.seed, request.group)

    def statistics(self, data: Dataset) -> tuple[list[float], list[float]]:
        return data.statistics()

    def metric(self, data: Dataset) -> str:
        if self.request.metric or (ratio := imbalance(data.train.labels)) < IMBALANCED:
            return self.request.metric or "accuracy"
        self.notes.append(
            f"The largest class is {ratio:.3g} times the smallest, so the run trains and searches for balanced "
            "accuracy. --metric accuracy would not."
        )
        return "balanced"

    def augmentation(self, data: Dataset, epochs: float) -> augmentation.Augmentation:
        chosen = augmentation.choose(
            data, epochs, None if self.request.augment is None else tuple(self.request.augment)
        )
        if self.request.augment is None and not chosen.mirror:
            self.notes.append(
                "Not mirroring: mirrored pictures look less like their own class. --augment overrides that."
            )
        return chosen

    def settings(
        self, data: Dataset, facts: DataFacts, train: Feed, runtime: Runtime, stopwatch: Stopwatch
    ) -> Settings:
        raise NotImplementedError

    def plans(self, settings: Settings, train: Feed) -> list[MemoryPlan]:
        """For each stage of the search, if it has any, and then for the last phase."""
        raise NotImplementedError

    def work(self, settings: Settings, context: Context, data: Dataset) -> Work:
        raise NotImplementedError


def require_time(seconds: float, overhead: float, least_training: float) -> None:
    if seconds < overhead + least_training:
        raise InputError(
            f"--time {seconds:g}s is too short: starting, loading, evaluating and exporting take {overhead:.0f}s "
            f"here, and the least training {least_training:.0f}s. "
            f"Give at least {math.ceil(1.2 * (overhead + least_training) + 1)}s."
        )
