"""What a method works with."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import nn

from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.engine import Engine, MemoryPlan
from netcarve.engine.runtime import Runtime
from netcarve.methods.searchers import Searcher
from netcarve.models.space import Space
from netcarve.space import Architecture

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


@dataclass(frozen=True)
class Span:
    """The clock of one part of a budget."""

    whole: Clock
    start: float
    end: float
    steps: int

    @property
    def timed(self) -> bool:
        return self.whole.timed

    def fraction(self, step: int) -> float:
        return (
            max(0, self.whole.fraction(0) - self.start) / (self.end - self.start) if self.timed else step / self.steps
        )


class Judge(NamedTuple):
    """A finished search's opinion of further candidates."""

    options: Mapping[str, Sequence[Any]]
    opinion: Callable[[Architecture], dict[str, float]]  # of a pick: its "score", and what went into that


class Work(Protocol):
    """All that a run trains. `run()` may be called on a fresh one, or after `load_state_dict`."""

    architecture: Architecture

    @property
    def space(self) -> Space: ...

    @property
    def phase(self) -> str: ...

    @property
    def step(self) -> int: ...

    def run(self) -> nn.Module | None:
        """The trained network of `architecture`, unless the run stops at finding that."""

    def findings(self) -> dict[str, Any]:
        """Further fields of the result."""

    def judge(self, kept: Callable[[], dict[str, Any]]) -> Judge:
        """Of a fresh one. `kept` reads what its run stored as "supernet"."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, saved: dict[str, Any]) -> None: ...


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
    stage_memory: Sequence[MemoryPlan] = ()  # of a search's stages; `memory` is of the last phase
    searcher: type[Searcher] | None = None  # in place of the method's own
    timer: Callable[[nn.Module], float] | None = None  # measures latency, if its limit is for this machine

    def part(self, start: float, end: float, stage: int | None = None) -> "Context":
        """For the work between two fractions of the budget, which counts its steps from zero."""
        steps = max(1, round(end * self.recipe.steps) - round(start * self.recipe.steps))
        return dataclasses.replace(
            self,
            recipe=dataclasses.replace(self.recipe, steps=steps),
            clock=Span(self.clock, start, end, steps),
            memory=self.memory if stage is None else self.stage_memory[stage],
        )
