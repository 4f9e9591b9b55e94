"""settings.json: the request and every automatic choice. A resumed run takes them from here."""

import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import PIL
import torch

from netcarve import storage
from netcarve.data.batches import Feed
from netcarve.data.dataset import CLASSES
from netcarve.data.tones import Tones
from netcarve.engine import MemoryPlan
from netcarve.engine.runtime import Runtime
from netcarve.export.bundle import Units
from netcarve.job.request import Request
from netcarve.limits import Limits
from netcarve.models.space import Shapes
from netcarve.space import Architecture
from netcarve.storage.schemas import SETTINGS
from netcarve.tasks import Task
from netcarve.tasks.catalogue import EXPORTED_SCORES
from netcarve.training.recipe import Recipe
from netcarve.version import VERSION

_UNPLANNED = MemoryPlan(1, False, 0, 0)


def versions() -> dict[str, str]:
    libraries = {"torch": str(torch.__version__), "numpy": np.__version__, "pillow": PIL.__version__}
    return {"netcarve": VERSION, "python": platform.python_version(), **libraries}


@dataclass(frozen=True)
class DataFacts:
    layout: str
    fingerprint: str
    input_shape: list[int]
    classes: list[str]
    samples: dict[str, int]
    mean: list[float]
    std: list[float]
    # "balanced" trains and searches with every class as frequent as any other. Tags have "exact", and numbers "r2".
    metric: str
    unlabelled: str | None = None  # the fingerprint of the unlabelled pictures, if there are any
    # The version of the rules of reading. Under 1, masks counted as pictures and colour profiles were ignored.
    rules: int = 1
    pixel_range: tuple[float, float] | None = None
    has_copies: bool = False  # whether the splits respect the near-duplicates in groups.npz
    description: list[tuple[str, str]] = field(default_factory=list)
    label_kind: str = CLASSES
    target_mean: list[float] = field(default_factory=list)  # of a regression's numbers, in the training split
    target_std: list[float] = field(default_factory=list)

    @property
    def units(self) -> Units | None:
        return (self.target_mean, self.target_std) if self.target_std else None

    def create_task(self, task_class: type[Task], scores: str) -> Task:
        return task_class(self.classes, scores, *(self.units or ()))

    @property
    def tones(self) -> Tones:
        return Tones(self.pixel_range, converts_profiles=self.rules > 1)

    @property
    def shapes(self) -> Shapes:
        channels, height, width = self.input_shape
        return Shapes((channels, height, width), len(self.classes))

    def weighted(self, feed: Feed) -> Feed:
        """Return the feed with each class as frequent as the metric counts it."""
        return feed.balanced() if self.metric == "balanced" and len(feed) else feed


@dataclass(frozen=True)
class Settings:
    request: Request
    data: DataFacts
    method: str  # "train" if there is no search
    space: str
    scores: str  # what the space's networks return: "logits" or "lengths"
    limits: Limits
    seconds: float | None  # of the whole command; None if `recipe.steps` is the budget
    recipe: Recipe
    runtime: Runtime
    architectures: list[dict[str, Any]]  # the plan's shortlist
    options: dict[str, Any]  # the method's
    space_options: dict[str, Any]
    pretrained: dict[str, str] | None  # the weights' source, licence and checksum
    warnings: list[str]
    notes: list[str] = field(default_factory=list)
    int8: bool | None = False  # whether model.onnx is quantised. None: if that changes hardly any answer.
    joins_validation: bool = False  # whether the last part of the training uses the validation pictures too
    selection: dict[str, Any] | None = None  # what the method auto tried and chose
    reserve: float = 0.0  # seconds kept back for evaluation and export
    memory: MemoryPlan = _UNPLANNED  # of the winner's training
    stage_memory: list[MemoryPlan] = field(default_factory=list)  # of each stage of the search before that
    versions: dict[str, str] = field(default_factory=versions)

    @property
    def task(self) -> Task:
        """The run's task. One from a user's file runs that file."""
        return self.data.create_task(self.request.task_class, self.scores)

    @property
    def exported_task(self) -> Task:
        """The same, for the outputs of the exported model."""
        return self.data.create_task(self.request.task_class, EXPORTED_SCORES.get(self.data.label_kind, self.scores))

    @property
    def shortlist(self) -> list[Architecture]:
        return [Architecture(values) for values in self.architectures]

    @property
    def plans(self) -> list[MemoryPlan]:
        return [*self.stage_memory, self.memory]

    @property
    def heaviest(self) -> MemoryPlan:
        return max(self.plans, key=lambda plan: (-plan.micro_batch, plan.recompute, plan.peak))

    def with_memory(self, plans: Sequence[MemoryPlan]) -> "Settings":
        return replace(self, stage_memory=list(plans[:-1]), memory=plans[-1])

    def without_objects(self) -> "Settings":
        """Return a copy without what was given as a Python object, which can be neither stored nor sent."""
        return replace(self, request=replace(self.request, objects={}))

    def for_this_process(self, request: Request, runtime: Runtime) -> "Settings":
        """Return the first process's settings, with this one's device and the objects that it was given."""
        return replace(self, request=request, runtime=replace(self.runtime, device=runtime.device))

    def save(self, path: Path) -> None:
        storage.write(path, SETTINGS, asdict(self.without_objects()))

    @staticmethod
    def load(path: Path) -> "Settings":
        return msgspec.convert(storage.read(path, SETTINGS), Settings)
