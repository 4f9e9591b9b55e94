"""What planning any kind of run involves."""

import math

from netcarve.data import augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Dataset, Source, Wanted
from netcarve.data.splits import make_splits
from netcarve.engine import MemoryPlan
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.job import resources
from netcarve.job.budget import Stopwatch
from netcarve.job.request import Request
from netcarve.job.settings import DataFacts, Settings
from netcarve.methods.context import Context, Work
from netcarve.models.scaling import Task


class Planner:
    """Making one refuses what can be refused without the data."""

    def __init__(self, request: Request) -> None:
        self.request = request

    def runtime(self) -> Runtime:
        return resources.choose_runtime(self.request.device, self.request.epochs is not None)

    def wanted(self) -> Wanted:
        size = self.request.image_size
        return Wanted((size[0], size[1]) if size else None, vet=lambda shape, classes: self.vet(Task(shape, classes)))

    def vet(self, task: Task) -> None:
        """May refuse a task before its pictures are decoded."""

    @staticmethod
    def split_for(source: Source, request: Request) -> Dataset:
        return make_splits(source, request.seed)

    def statistics(self, data: Dataset) -> tuple[list[float], list[float]]:
        return data.statistics()

    def augmentation(self, data: Dataset, epochs: float) -> augmentation.Augmentation:
        return augmentation.choose(data, epochs, None if self.request.augment is None else tuple(self.request.augment))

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
