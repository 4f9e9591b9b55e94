"""What a run hands to the code that trains and searches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from netcarve.data.batches import Feed
from netcarve.data.pool import Pool
from netcarve.engine import Engine, MemoryPlan
from netcarve.engine.runtime import Runtime
from netcarve.limits import Footprint
from netcarve.space import Architecture
from netcarve.tasks import Task
from netcarve.training.clock import Clock, Span
from netcarve.training.recipe import Recipe
from netcarve.training.teaching import Lessons


class Supervisor:
    """The link to the run folder and the display. This base class ignores everything, as suits a short trial."""

    def emit(self, event: str, **fields: Any) -> None:
        """Record an event and show it."""

    def pause(self) -> None:
        """Let the run save a checkpoint or stop. Call this wherever the state is consistent."""

    def save(self) -> None:
        """Save a checkpoint now."""

    def save_supernet(self, state: dict[str, Any]) -> None:
        """Store the finished search's supernet, for `netcarve verify` and `export --pick`."""

    def watch(self, trainer: Engine) -> None:
        """Attach to a training engine that is about to run."""


@dataclass(frozen=True)
class Context:
    """The data, the budget and the machine of one part of a run.

    Attributes:
        train: The training pictures.
        validation: The pictures that compare candidates.
        task: What the labels mean.
        runtime: The device, precision and processes.
        recipe: How to train.
        memory: The micro-batch that fits this part's network.
        seed: The source of all randomness, together with the step.
        clock: How much of this part's budget is spent.
        supervisor: Takes events and checkpoints.
        stage_memory: A memory plan for each stage of the search.
        shortlist: The architectures that the plan chose, if any.
        timer: Measures a network's latency, if that is limited on this machine.
        measure_footprint: Measures a network's RAM and flash for an input shape, if they are limited.
        load_supernet: Reads what an earlier search stored with `Supervisor.save_supernet`.
        monitor: Pictures that are scored for the log alone, under the P-DARTS paper's protocol.
        planned_runtime: The runtime of a finished search, when that is scored again on another.
        pool: Every picture that the winner may train on, if that is more than `train`.
        joins_validation: Whether the winner trains on the pool's validation pictures too, in the end.
        lessons: What a teacher made of the pool's pictures, if the winner has one.
        start_weights: The state dict to start from, if the method auto chose pretrained weights or a run is updated.
    """

    train: Feed
    validation: Feed
    task: Task
    runtime: Runtime
    recipe: Recipe
    memory: MemoryPlan
    seed: int
    clock: Clock
    supervisor: Supervisor = field(default_factory=Supervisor)
    stage_memory: Sequence[MemoryPlan] = ()
    shortlist: Sequence[Architecture] = ()
    timer: Callable[[nn.Module], float] | None = None
    load_supernet: Callable[[], dict[str, Any]] = dict
    monitor: Feed | None = None
    planned_runtime: Runtime | None = None
    pool: Pool | None = None
    joins_validation: bool = False
    lessons: Lessons | None = None
    start_weights: dict[str, Tensor] | None = None
    measure_footprint: Callable[[nn.Module, Sequence[int]], Footprint] | None = None

    def part(self, start: float, end: float, stage: int | None = None) -> "Context":
        """Return the context for the work between two fractions of the budget, with that stage's memory plan."""
        steps = max(1, round(end * self.recipe.steps) - round(start * self.recipe.steps))
        memory = self.memory if stage is None else self.stage_memory[stage]
        return replace(self.with_recipe(steps=steps), clock=Span(self.clock, start, end, steps), memory=memory)

    def with_recipe(self, **changes: Any) -> "Context":
        return replace(self, recipe=replace(self.recipe, **changes))
