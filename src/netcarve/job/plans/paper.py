"""Plans a P-DARTS search, or the training of a genotype, under the protocol of its paper."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from torch import nn

from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Dataset, Source
from netcarve.data.splits import relabel
from netcarve.engine import MemoryPlan
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.job import resources
from netcarve.job.budget import Stopwatch
from netcarve.job.plans.general import GeneralPlanner
from netcarve.job.request import Request
from netcarve.job.settings import DataFacts, Settings
from netcarve.limits import Limits
from netcarve.methods.context import Context, Recipe, Work
from netcarve.methods.darts.cell_training import CellTraining, TrainCells
from netcarve.methods.sgd import SGD
from netcarve.models.darts.space import DartsSpace
from netcarve.space import Architecture

_COMMON = {"batch_size": 96, "cutout": 0, "precision": "fp32", "classes": 10, "train_portion": 1.0, "departures": ("",)}
_TRAINING = {**SGD, "periods": 600, "auxiliary": False, "auxiliary_weight": 0.4, "drop_path": 0.3}
_STATISTICS = {
    10: ([0.49139968, 0.48215827, 0.44653124], [0.24703233, 0.24348505, 0.26158768]),
    100: ([0.5071, 0.4867, 0.4408], [0.2675, 0.2565, 0.2761]),
}
_SHIFT = 4


class PaperPlanner(GeneralPlanner):
    def _defaults(self) -> dict:
        return (super()._defaults() or _TRAINING) | _COMMON

    def runtime(self) -> Runtime:
        return dataclasses.replace(super().runtime(), precision=self.options["precision"])

    @staticmethod
    def split_for(source: Source, request: Request) -> Dataset:
        """A search trains its weights on the first of the training pictures, and the architecture on the rest."""
        if "train" not in source.parts:
            raise InputError(f"{request.data} has no training pictures. Put CIFAR's data_batch files, or train, there.")
        given, warnings = source.parts["train"], list(source.warnings)
        numbers = [str(label) for label in range(request.options["classes"])]
        is_cifar = source.layout.startswith("CIFAR")
        classes = numbers if is_cifar and set(given.names) <= set(numbers) else list(given.names)
        if is_cifar and len(classes) != len(numbers):
            flag = "Leave out" if len(numbers) == 100 else "Add"
            raise InputError(f"{request.data} has {len(classes)} classes, not {len(numbers)}. {flag} --cifar100.")
        whole = relabel(given, classes, "train", warnings)
        cut, order = int(request.options["train_portion"] * len(whole)), np.arange(len(whole))
        if cut < 2 or (request.arch is None and len(whole) - cut < 2):
            raise InputError(
                f"--train_portion leaves {cut} and {len(whole) - cut} pictures. Each part needs two or more."
            )
        if cut < len(whole) and len(whole) > 2 * len(classes) and (np.diff(whole.labels) >= 0).all():
            order = np.random.default_rng(request.seed).permutation(order)
            warnings.append(
                "The pictures are stored by class, so they were shuffled before the split, unlike the authors'."
            )
        unused = request.arch is None or "test" not in source.parts
        test = whole.take(slice(0)) if unused else relabel(source.parts["test"], classes, "test", warnings)
        return Dataset(whole.take(order[:cut]), whole.take(order[cut:]), test, tuple(classes), tuple(warnings))

    def statistics(self, data: Dataset) -> tuple[list[float], list[float]]:
        return _STATISTICS[self.options["classes"]] if self._like_cifar(data) else data.statistics()

    def metric(self, data: Dataset) -> str:
        return "accuracy"

    def _like_cifar(self, data: Dataset) -> bool:
        return data.shape == (3, 32, 32) and len(data.classes) == self.options["classes"]

    def settings(
        self, data: Dataset, facts: DataFacts, train: Feed, runtime: Runtime, stopwatch: Stopwatch
    ) -> Settings:
        options = self.options
        steps = (
            options["periods"] * train.batches_per_epoch(options["batch_size"]) * len(options.get("skip_dropout", "1"))
        )
        recipe = Recipe(
            options["batch_size"], steps, Augmentation(True, _SHIFT, 0.0, options["cutout"], classic=True), 0.0
        )
        settings = self._draft(data, facts, runtime, Limits(), recipe)
        if not self.method:
            settings.architectures.append(dict(self._network(settings)))
        settings = settings.planned(self.plans(settings, train))
        departures = [text for text in options["departures"] if text]
        if not self._like_cifar(data):
            departures.append("the data is not CIFAR, so it is normalised by its own mean and deviation")
        if (piece := settings.heaviest.micro_batch) < options["batch_size"]:
            why = "to fit the memory" if piece < runtime.share(options["batch_size"]) else "on several devices"
            departures.append(f"{why}, batch norm sees {piece} pictures at a time in the heaviest stage")
        settings.notes.extend(f"Departure from the authors: {text}." for text in departures)
        return settings

    def _last(self, settings: Settings) -> Iterator[nn.Module]:
        if not self.method:
            yield self._cells(settings).network(settings.architectures[0], settings.options["auxiliary"])

    def plans(self, settings: Settings, train: Feed) -> list[MemoryPlan]:
        plans = super().plans(settings, train)
        return [*plans, plans[-1]] if self.method else plans

    def _cells(self, settings: Settings) -> DartsSpace:
        return DartsSpace(settings.data.task, settings.limits)

    def work(self, settings: Settings, context: Context, data: Dataset) -> Work:
        if self.method:
            return super().work(settings, context, data)
        (test,) = resources.feeds([data.test], settings.data, settings.runtime, settings.request.memory)
        architecture = Architecture(settings.architectures[0])
        return TrainCells(CellTraining(context, self._cells(settings), architecture, settings.options, test))
