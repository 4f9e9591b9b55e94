"""How a pretrained candidate of the method auto trains, given what is known of the data and how long it has."""

from collections.abc import Sequence
from typing import NamedTuple

from netcarve.data.augmentation import Augmentation, named
from netcarve.methods.auto import symmetry
from netcarve.methods.auto.candidate import Candidate
from netcarve.training.context import Context
from netcarve.training.recipe import Recipe

_STAGE_SHARES = (0.38, 0.2, 0.24, 0.18)  # of a backbone's time
ALL_STAGES = len(_STAGE_SHARES)
_TRAINING_PASSES = 4.6  # the time of training a stage, over that of running it frozen
_WHOLE_RATE = 0.07
_SHORT_RATE = 0.14  # a network that does better without its last stage has more to learn
_FILTER_RATE = 0.4
_CALIBRATION_PICTURES = 192

_WHOLE_ROUND_EPOCHS = 10
_SHORT_ROUND_EPOCHS = 30
_FEWEST_ROUND_STEPS = 60
_MOST_ROUNDS = 8
_DROPOUT = 0.1
_DROPOUT_FROM_EPOCHS = 8
_DROPOUT_UP_TO_PICTURES = 1000  # larger sets lose accuracy by it

_MOST_SCALE = 0.4  # for pictures that lose nothing by a crop
_ROTATE_FROM_EPOCHS = 25
_ROTATE_FROM_KEPT = 0.5  # of the crop's test: pictures whose layout is their class must not be rotated either
_COLOUR_FROM_EPOCHS = 50
_COLOUR_FROM_KEPT = 0.98


class Pace(NamedTuple):
    """How a candidate would train in this run.

    Attributes:
        frozen_stages: How many of its first stages stay as they are.
        seconds: What one process takes to train on one picture.
        epochs: How often it would get through the labelled pictures.
    """

    frozen_stages: int
    seconds: float
    epochs: float


def frozen_options(candidate: Candidate) -> list[tuple[int, float]]:
    """Return how many stages a candidate may freeze, from the fewest, each with the epochs that this needs."""
    return [(0, 8), (1, 0)] if candidate.is_short else [(1, 30), (2, 2), (3, 1), (ALL_STAGES, 0)]


def training_cost(frozen_stages: int) -> float:
    """Return how many times as long as classifying a picture it takes to train on one."""
    frozen = sum(_STAGE_SHARES[:frozen_stages])
    return frozen + _TRAINING_PASSES * (1 - frozen)


def batch_size(context: Context) -> int:
    """Return the pictures of one step, in one process."""
    assert context.pool
    return min(context.pool.train_count, 32 if context.runtime.device == "cpu" else 64)


def rounds(candidate: Candidate, epochs: float, steps: float) -> int:
    """Return how many trainings to average: as many as would each be long enough to fit the pictures."""
    round_epochs = _SHORT_ROUND_EPOCHS if candidate.is_short else _WHOLE_ROUND_EPOCHS
    return max(1, int(min(epochs / round_epochs, steps / _FEWEST_ROUND_STEPS, _MOST_ROUNDS)))


def dropout(epochs: float, pictures: int) -> float:
    """Return the share of the channels to drop between stages. It is for a small set that is seen often."""
    return _DROPOUT if epochs >= _DROPOUT_FROM_EPOCHS and pictures <= _DROPOUT_UP_TO_PICTURES else 0.0


def augmentation(kinds: Sequence[str] | None, evidence: symmetry.Evidence, epochs: float, side: int) -> Augmentation:
    """Return the kinds that the user named or, for None, those that the evidence allows and the epochs need."""
    if kinds is not None:
        return named(kinds, shift=side // 8, erase=0.0)
    flips = symmetry.symmetries(evidence)
    kept_by_crop, kept_by_fade = (min(evidence[name][0], 1) for name in ("crop", "fade"))
    rotate = 15.0 if epochs >= _ROTATE_FROM_EPOCHS and kept_by_crop >= _ROTATE_FROM_KEPT else 0.0
    if rotate and "turn" in flips:
        rotate = 180.0
    return Augmentation(
        mirror="mirror" in flips,
        vflip="vflip" in flips,
        scale=round(_MOST_SCALE * kept_by_crop, 2),
        rotate=rotate,
        colour=0.2 if epochs >= _COLOUR_FROM_EPOCHS and kept_by_fade >= _COLOUR_FROM_KEPT else 0.0,
    )


def fine_tuning_recipe(candidate: Candidate, batch_size: int, changes: Augmentation) -> Recipe:
    return Recipe(
        batch_size,
        augmentation=changes,
        label_smoothing=0.1,
        optimizer="muon",
        rate=candidate.rate * (_SHORT_RATE if candidate.is_short else _WHOLE_RATE),
        filter_rate=_FILTER_RATE,
        calibration=_CALIBRATION_PICTURES,
    )
