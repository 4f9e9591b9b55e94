"""What the method auto compares, and what it hands on."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor

from netcarve.data.dataset import Shape
from netcarve.engine.runtime import Runtime
from netcarve.limits import Limits
from netcarve.models.cuts.labels import NATURAL_END
from netcarve.space import Architecture
from netcarve.training.recipe import Recipe
from netcarve.training.teaching import Lessons

SCRATCH = "scratch"  # in place of a backbone: a network of the elastic space, with random weights


@dataclass(frozen=True)
class Candidate:
    """One way to spend the run.

    Attributes:
        start: Where a backbone's weights are, or `SCRATCH`.
        resolution: The side of the pictures that the network works on.
        end: The last layer that is kept, as in a cut's architecture.
        is_pruned: Whether it must lose channels or blocks to fit the limits.
        precision: That of model.onnx: "fp32" or "int8".
        rate: A factor on the learning rate that the evidence suggests.
    """

    start: str
    resolution: int
    end: str = NATURAL_END
    is_pruned: bool = False
    precision: str = "fp32"
    rate: float = 1.0

    @property
    def key(self) -> Architecture:
        """Its name on a scoreboard."""
        return Architecture(asdict(self))

    @property
    def at_usual_rate(self) -> "Candidate":
        return replace(self, rate=1.0)

    @property
    def is_short(self) -> bool:
        """Whether it lacks the backbone's last stage."""
        return self.end != NATURAL_END


@dataclass(frozen=True)
class UserChoices:
    """What the user has settled.

    Attributes:
        precisions: Those that model.onnx may have, the preferred one first.
        side: The resolution, if --image-size gives it.
        augment: The kinds of augmentation, if --augment names them.
        architecture: The one cut to train, for a point of an earlier run's front.
        needs_teacher: Whether the teacher was named, and so must be used.
        seconds: The time that is left for selecting and training, or None under --epochs.
        epochs: The epochs, if they were given.
        memory: The most bytes to use, if that was given.
    """

    precisions: list[str]
    side: int | None
    augment: list[str] | None
    architecture: Architecture | None
    needs_teacher: bool
    seconds: float | None
    epochs: int | None
    memory: int | None


@dataclass(frozen=True)
class FineTuning:
    """A pretrained winner, ready to train.

    Attributes:
        architecture: Its cut.
        weights: The state dict that it starts from.
        mean: With `std`, how its pictures are normalised.
        recipe: How it trains. Its steps are left to the planner.
        frozen_stages: How many of its first stages stay as they are.
        dropout: The share of the channels that is dropped between the stages that train.
        runtime: The run's, with what the training computes in.
        training_seconds: What one picture takes to train on, under a time budget.
        inference_seconds: What one picture takes to classify, likewise.
        limits: The run's, with a predictor of latency that suits its backbone and precision.
        front: The candidates that no cheaper one beat, for result.json.
    """

    architecture: Architecture
    weights: dict[str, Tensor]
    mean: list[float]
    std: list[float]
    recipe: Recipe
    frozen_stages: int
    dropout: float
    runtime: Runtime
    training_seconds: float
    inference_seconds: float
    limits: Limits
    front: list[dict[str, Any]]


@dataclass(frozen=True)
class Choice:
    """The outcome of a selection.

    Attributes:
        winner: The best candidate.
        fine_tuning: None if that starts from scratch.
        lessons: The teacher's, if one is to be used.
        record: What was tried and why the winner won, as result.json has it.
        input_shape: What to decode the pictures at from here on, if the input was searched.
    """

    winner: Candidate
    fine_tuning: FineTuning | None
    lessons: Lessons | None
    record: dict[str, Any]
    input_shape: Shape | None = None
