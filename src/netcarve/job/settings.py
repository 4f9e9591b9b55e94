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
from netcarve.data.tones import Tones
from netcarve.engine import MemoryPlan
from netcarve.engine.runtime import Runtime
from netcarve.job.request import Request
from netcarve.limits import Limits
from netcarve.models.space import Shapes
from netcarve.space import Architecture
from netcarve.storage.schemas import SETTINGS
from netcarve.tasks import Task
from netcarve.tasks.catalogue import TASKS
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
    metric: str  # "balanced" trains and searches with every class as frequent as any other
    unlabelled: str | None = None  # the fingerprint of the unlabelled pictures, if there are any
    # The version of the rules of reading. Under 1, masks counted as pictures and colour profiles were ignored.
    rules: int = 1
    pixel_range: tuple[float, float] | None = None
    has_copies: bool = False  # whether the splits respect the near-duplicates in groups.npz
    description: list[tuple[str, str]] = field(default_factory=list)

    @property
    def tones(self) -> Tones:
        return Tones(self.pixel_range, converts_profiles=self.rules > 1)

    @property
    def shapes(self) -> Shapes:
        channels, height, width = self.input_shape
        return Shapes((channels, height, width), len(self.classes))

    def weighted(self, feed: Feed) -> Feed:
        """Return the feed with each class as frequent as the metric counts it."""
        return feed.balanced() if self.metric == "balanced" else feed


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
        return self.request.part("task", TASKS, Task)(self.data.classes, self.scores)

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
