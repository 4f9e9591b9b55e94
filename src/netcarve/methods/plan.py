"""What a method is told before a run, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from netcarve.engine.runtime import Runtime
from netcarve.limits import Limits
from netcarve.models.space import Shapes, Space, Values
from netcarve.space import Architecture
from netcarve.training.clock import Stopwatch
from netcarve.training.recipe import Recipe


@dataclass(frozen=True)
class Problem:
    """What the user asked for, and on what data and machine.

    Attributes:
        shapes: The input shape and the number of classes.
        pictures: The size of the training split.
        validation_pictures: The size of the validation split.
        limits: The limits that were given.
        time: The seconds that were given, if any.
        epochs: The epochs that were given, if any.
        image_size: The height and width that were given, if any.
        memory: The most bytes to use, if that was given.
        seed: The run's seed.
        searches: False for `netcarve train`.
        architecture: What `netcarve train` was given, unless that was "default".
        options: The method's options, with its defaults filled in.
        space_options: The options that were given for the space.
        runtime: The device and the processes.
        stopwatch: The seconds that the run has used so far.
        create_space: Builds the run's space from shapes, limits and options.
    """

    shapes: Shapes
    pictures: int
    validation_pictures: int
    limits: Limits
    time: float | None
    epochs: int | None
    image_size: list[int] | None
    memory: int | None
    seed: int
    searches: bool
    architecture: Values | None
    options: dict[str, Any]
    space_options: dict[str, Any]
    runtime: Runtime
    stopwatch: Stopwatch
    create_space: Callable[[Shapes, Limits, dict[str, Any]], Space]

    def space(self, limits: Limits, options: dict[str, Any] | None = None) -> Space:
        """Return the run's space under these limits, with the given options unless others are passed."""
        return self.create_space(self.shapes, limits, self.space_options if options is None else options)

    def typical_architecture(self, limits: Limits) -> Architecture:
        """Return the network that the run will train, or one like it. Limits that it cannot meet are refused."""
        space = self.space(limits)
        return space.baseline() if self.architecture is None else space.adopt(self.architecture)

    @property
    def training_share(self) -> float:
        """The part of the budget that trains the winner. A run that stops at its pick is sized as if it had all."""
        share = self.options.get("share", 0.0)
        return 1.0 if share == 1 else 1 - share

    def seconds_for_loading(self) -> float:
        """Return the whole minutes that a default budget gains for data that was slow to load."""
        return 60 * (self.stopwatch.spent // 30)


@dataclass
class Plan:
    """A method's decisions for one run, as plain data. The planner adds memory, steps and augmentation.

    Attributes:
        limits: The limits to aim at: those given, or lower ones that suit the budget.
        seconds: The length of the whole command, or None under --epochs.
        recipe: How to train.
        shortlist: The architectures that the method starts from. Without a search, the one to train.
        options: Further options for the method, beside those of the user.
        space_options: Further options for the space.
        precision: "fp32" or "bf16", in place of the runtime's.
        recipe_is_final: Whether the planner must leave the recipe's steps and augmentation as they are.
        step_cost: How many passes of inference a training step takes. If None, the planner times a few steps.
        shift: The pixels to shift a picture by. If None, the planner lets that grow with the number of epochs.
        min_seconds: A time budget that leaves less for searching and training is refused.
        min_pictures: So is one in which fewer pictures than these could be trained on besides.
        min_steps_to_search: A run of fewer steps trains the first of the shortlist, with no search.
        original_cost: The MACs of the network that the result is compared with, if any, over the result's.
        notes: Sentences that explain these choices to the user.
        warnings: Sentences that warn the user.
    """

    limits: Limits
    seconds: float | None
    recipe: Recipe
    shortlist: list[Architecture] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    space_options: dict[str, Any] = field(default_factory=dict)
    precision: str | None = None
    recipe_is_final: bool = False
    step_cost: float | None = None
    shift: int | None = None
    min_seconds: float = 1.0
    min_pictures: float = 0.0
    min_steps_to_search: float = 0.0
    original_cost: float = 0.0
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Workload(NamedTuple):
    """The heaviest network that a phase trains, and the bytes that the phase needs besides."""

    network: nn.Module
    extra_bytes: int
