"""For a microcontroller: whether a network gets colour, and how many pixels. The picture itself takes RAM there."""

import functools
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.data.dataset import Shape
from netcarve.engine.runtime import seed_torch
from netcarve.engine.snapshots import scratch_random
from netcarve.errors import InputError
from netcarve.limits import Limits
from netcarve.methods import sizing
from netcarve.methods.auto.backbone import Backbone
from netcarve.methods.auto.candidate import UserChoices
from netcarve.methods.auto.memo import Memo
from netcarve.methods.auto.probes import fit_probe
from netcarve.methods.auto.survey import survey_side
from netcarve.methods.auto.trials import ShortTraining
from netcarve.methods.carve.prior import step_seconds
from netcarve.models.cuts.space import resized
from netcarve.models.elastic.space import ElasticSpace
from netcarve.models.space import Shapes
from netcarve.training.context import Context
from netcarve.training.recipe import Recipe

_LUMA = (0.299, 0.587, 0.114)  # as Pillow has it
_PROBED_PICTURES = 320
_SIDES = (96, 64, 48, 32, 24, 16, 8)
_LEAST_SIDE = 8
_INPUTS_PER_ARENA = 4  # the picture, its normalised copy, and room for a first layer
_SHARE = 0.02  # of the budget, for each trial
_BATCH = 32
_FEWEST_STEPS, _MOST_STEPS = 10, 400
_CLEARLY_LOWER = 0.97  # a loss. Fewer pixels and gray learn sooner, so a short trial flatters them.


class InputChoice(NamedTuple):
    shape: Shape
    reason: str


def _gray(x: Tensor) -> Tensor:
    return (x * x.new_tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)


def colour_for_backbone(backbone: Backbone) -> InputChoice:
    """Choose gray for colour pictures if a probe does no worse without their colour."""
    assert backbone.context.pool
    positions = backbone.context.pool.sample(_PROBED_PICTURES)
    side = survey_side(backbone)
    mean, std = (
        torch.tensor(values, device=backbone.feed.device).view(3, 1, 1) for values in (backbone.mean, backbone.std)
    )
    in_colour, in_gray = [], []
    with backbone.feature_function(backbone.uncut(side, backbone.ends[-1])) as features:
        for x in backbone.batches(positions, side):
            grayed = (_gray(x * std + mean) - mean) / std
            in_colour.append(features(x).last)
            in_gray.append(features(grayed.contiguous(memory_format=torch.channels_last)).last)
    colour, gray = (fit_probe(torch.cat(found), positions, backbone.context).error for found in (in_colour, in_gray))
    _, height, width = backbone.space.shapes.input_shape
    name, channels = ("gray", 1) if gray <= colour else ("colour", 3)
    reason = f"It takes {name} pictures: a probe's squared error is {gray:.3f} in gray, and {colour:.3f} in colour."
    return InputChoice((channels, height, width), reason)


def least_shape(shape: Shape, keeps_size: bool) -> Shape:
    """Return the smallest input that a search may come to."""
    side = round(math.sqrt(shape[1] * shape[2]))
    side = side if keeps_size else min(side, _LEAST_SIDE)
    return (1 if shape[0] == 3 else shape[0], *resized(shape, side))


def largest_side(limits: Limits, channels: int) -> float:
    return math.sqrt(limits.ram / (_INPUTS_PER_ARENA * channels)) if limits.ram else math.inf


class _AsInput(nn.Module):
    """Gives pictures another shape, much as decoding them at that shape would."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] != self.shape[0]:
            x = _gray(x)
        if x.shape[2:] != self.shape[1:]:
            x = F.interpolate(x.float(), self.shape[1:], mode="bilinear", antialias=True)
        return x.contiguous(memory_format=torch.channels_last)


class InputTrials:
    """Chooses the input of a network from scratch. Each shape gets the typical network that fits the limits with it.

    Args:
        space: At the shape of the pool's pictures, and with a limit on MACs.
        context: It must have a pool.
        asked: What the user has settled.
        memo: Where the trials' results are kept.
    """

    def __init__(self, space: ElasticSpace, context: Context, asked: UserChoices, memo: Memo) -> None:
        self.space = space
        self.context = context
        self.asked = asked
        self.memo = memo
        self.training = ShortTraining(context, asked.memory)
        self.losses: dict[Shape, float] = {}

    def run(self) -> InputChoice:
        """Try the largest input that suits the RAM, then gray, and then fewer pixels for as long as that helps."""
        channels = self.space.shapes.input_shape[0]
        least = least_shape(self.space.shapes.input_shape, keeps_size=bool(self.asked.side))
        ladders = [self._shapes(channels), *([self._shapes(1)] if channels == 3 else [])]
        ladders = [ladder for ladder in ladders if ladder] or [[least]]
        best, *others = ladders[0]
        if len(ladders) == 1 and not others:
            return InputChoice(best, f"It takes {_name(best)}, the only input that was open.")
        steps = self._steps(best)
        if len(ladders) > 1 and self._is_better(ladders[1][0], best, steps):
            best, *others = ladders[1]
        for smaller in others[:2]:
            if not self._is_better(smaller, best, steps):
                break
            best = smaller
        tried = ", ".join(f"{loss:.3f} with {_name(shape)}" for shape, loss in self.losses.items())
        return InputChoice(best, f"It takes {_name(best)}. After {steps} steps, a network's loss was {tried}.")

    def _space_for(self, shape: Shape) -> ElasticSpace:
        shapes = Shapes(shape, self.space.shapes.classes)
        limits = self.space.limits
        return ElasticSpace(shapes, limits.but(macs=min(limits.macs or 0, sizing.default_macs(shapes))))

    def _shapes(self, channels: int) -> list[Shape]:
        """Return the inputs with so many channels for which a network fits, the largest first."""
        shapes = self.space.shapes
        sides: Sequence[int] = [round(shapes.side)]
        if not self.asked.side:
            most = min(max(largest_side(self.space.limits, channels), _LEAST_SIDE), _SIDES[0])
            sides = [side for side in (*sides, *(s for s in _SIDES if s < 0.9 * shapes.side)) if side <= most]
        fitting = []
        for side in sides:
            with suppress(InputError):
                shape = (channels, *resized(shapes.input_shape, side))
                self._space_for(shape).baseline()
                fitting.append(shape)
        return fitting

    def _steps(self, shape: Shape) -> int:
        """Return the steps of every trial. They depend on no timing but the budget."""
        space = self._space_for(shape)
        if self.asked.seconds:
            seconds = step_seconds(space.layout(space.baseline()), _BATCH, self.training.context.runtime)
            affordable = self.asked.seconds / seconds
        else:
            affordable = (self.asked.epochs or 0) * len(self.training.positions) / _BATCH
        return self.memo.cached(
            "steps of inputs", lambda: min(max(round(_SHARE * affordable), _FEWEST_STEPS), _MOST_STEPS)
        )

    def _is_better(self, shape: Shape, other: Shape, steps: int) -> bool:
        for each in (other, shape):
            self.losses[each] = self.memo.cached(f"loss with {each}", functools.partial(self._loss, each, steps))
        return self.losses[shape] < _CLEARLY_LOWER * self.losses[other]

    def _loss(self, shape: Shape, steps: int) -> float:
        context = self.training.context
        assert context.pool
        space = self._space_for(shape)
        recipe = Recipe(min(_BATCH, len(self.training.positions)), steps)
        with scratch_random(context.train.device):
            seed_torch(context.seed, context.train.device)
            network = nn.Sequential(_AsInput(shape), space.network(space.baseline()))
            return self.training.train_and_test(network, context.pool.feed, recipe, context)[1]


def _name(shape: Shape) -> str:
    channels, height, width = shape
    return f"{height}x{width} " + {1: "gray", 3: "colour"}.get(channels, f"by {channels}")
