"""What a method works with."""

import math
from dataclasses import dataclass, field
from typing import Any, Protocol

from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.engine import Engine, MemoryPlan
from netcarve.engine.runtime import Runtime

WARMUP = 0.02


@dataclass(frozen=True)
class Recipe:
    batch_size: int
    steps: int  # of the whole run; under a time budget, an estimate
    augmentation: Augmentation
    label_smoothing: float = 0.2

    def rate(self, fraction: float) -> float:
        """One triangle over the whole run. A longer run takes smaller steps, as a random walk would."""
        height = min((fraction + 1 / self.steps) / WARMUP, max(1 - fraction, 0))
        return height / math.sqrt(max(self.steps, 100))


class Clock(Protocol):
    @property
    def timed(self) -> bool: ...

    def fraction(self, step: int) -> float:
        """The share of the training budget that is spent after `step` steps."""


class Supervisor:
    """How a method reaches the run around it. This one ignores it all, as suits a throwaway trial."""

    def emit(self, event: str, **fields: Any) -> None:
        """Report something."""

    def pause(self) -> None:
        """To be called wherever the method's state is whole. It may save that state, or stop the run."""

    def save(self) -> None:
        """Save the method's state now."""

    def keep(self, name: str, state: dict[str, Any]) -> None:
        """Store something for good."""

    def watch(self, trainer: Engine) -> None:
        """Take note of a trainer that is about to run."""


@dataclass(frozen=True)
class Context:
    train: Feed
    validation: Feed
    runtime: Runtime
    recipe: Recipe
    memory: MemoryPlan
    seed: int
    clock: Clock
    supervisor: Supervisor = field(default_factory=Supervisor)
