"""settings.json: the request and every automatic choice. A resumed run takes them from here."""

import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch

from netcarve import storage
from netcarve.data.augmentation import Augmentation
from netcarve.engine import MemoryPlan
from netcarve.engine.runtime import Runtime
from netcarve.files import reading
from netcarve.job.request import Request
from netcarve.limits import Limits, Predictor
from netcarve.methods.context import Recipe
from netcarve.models.space import Shapes
from netcarve.storage.schemas import SETTINGS
from netcarve.version import VERSION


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

    @property
    def task(self) -> Shapes:
        channels, height, width = self.input_shape
        return Shapes((channels, height, width), len(self.classes))


@dataclass(frozen=True)
class Settings:
    request: Request
    data: DataFacts
    method: str  # "carve" searches from the shortlist `architectures`; "train" trains the first of them
    space: str
    limits: Limits
    seconds: float | None  # of the whole command; None if `recipe.steps` is the budget
    reserve: float  # seconds kept back for evaluation and export
    recipe: Recipe
    runtime: Runtime
    memory: MemoryPlan  # of the last phase
    notes: list[str]
    warnings: list[str]
    architectures: list[dict[str, Any]]
    options: dict[str, Any] = field(default_factory=dict)  # the method's
    space_options: dict[str, Any] = field(default_factory=dict)
    pretrained: dict[str, str] | None = None  # the weights' source, licence and checksum
    stage_memory: list[MemoryPlan] = field(default_factory=list)  # of a search that comes before the last phase
    versions: dict[str, str] = field(default_factory=versions)

    @property
    def plans(self) -> list[MemoryPlan]:
        return [*self.stage_memory, self.memory]

    @property
    def heaviest(self) -> MemoryPlan:
        return max(self.plans, key=lambda plan: (-plan.micro_batch, plan.recompute, plan.peak))

    def planned(self, plans: Sequence[MemoryPlan]) -> "Settings":
        return replace(self, stage_memory=list(plans[:-1]), memory=plans[-1])

    @property
    def stored(self) -> "Settings":
        """Without the objects that were given from Python."""
        return replace(self, request=replace(self.request, objects={}))

    def save(self, path: Path) -> None:
        storage.write(path, SETTINGS, asdict(self.stored))

    @staticmethod
    def load(path: Path) -> "Settings":
        stored = storage.read(path, SETTINGS)
        with reading(path):
            del stored["format"]
            stored["recipe"]["augmentation"] = Augmentation(**stored["recipe"]["augmentation"])
            stored["stage_memory"] = [MemoryPlan(**plan) for plan in stored["stage_memory"]]
            if predictor := stored["limits"].get("predictor"):
                stored["limits"]["predictor"] = Predictor(**predictor)
            parts: Any = {part.name: part.type for part in fields(Settings) if is_dataclass(part.type)}
            return Settings(**stored | {name: kind(**stored[name]) for name, kind in parts.items()})
