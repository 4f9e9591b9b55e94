"""One pretrained network in a selection: the candidates that it offers within the limits, and their features."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.data.batches import Feed
from netcarve.engine.placement import to_training_layout
from netcarve.kernels import accelerated
from netcarve.limits import Limits
from netcarve.methods.auto.candidate import Candidate
from netcarve.methods.auto.portfolio import SIDES
from netcarve.methods.transfer.method import Transfer
from netcarve.methods.transfer.plan import slowness
from netcarve.methods.transfer.repair import adapt_batch_norms
from netcarve.models.cuts import shrinking
from netcarve.models.cuts.building import Builder
from netcarve.models.cuts.labels import END, NATURAL_END, RESOLUTION
from netcarve.models.cuts.space import CutSpace
from netcarve.models.cuts.stages import Frozen, stages_of
from netcarve.space import Architecture
from netcarve.training.context import Context

_PIXELS_PER_BATCH = 800_000  # on a CPU. More would take memory and gain nothing.
_CARD_BATCH = 64
_STATISTICS_PICTURES = 32
_SHORT_STRIDE = 16
_DISTINCT = 0.87  # a lower resolution is worth a probe of its own below this share of the highest
_UNPRUNED_SIDE = 64  # where this much fits, more pixels are not worth the loss of channels
_LAYOUT_STAGE = 3
_LAYOUT_SIDE = 3
_RANKING_PICTURES = 256


class Features(NamedTuple):
    """What a frozen network makes of some pictures.

    Attributes:
        last: What its head would read.
        layout: Its third stage, pooled to a coarse grid. Unlike `last`, this tells where things are.
    """

    last: Tensor
    layout: Tensor


class Backbone:
    """Builds a backbone's candidates, and runs them frozen on the pool's pictures.

    Args:
        space: Its cuts, within the run's limits.
        context: It must have a pool.
        statistics: The pictures' own mean and deviation, for weights that state none for these channels.

    Attributes:
        runtime: The run's, with what this network computes in.
        precisions: Those that its candidates may have, the preferred one first.
        latency_scales: For each precision, a cut's measured latency over the one that is predicted for floats.
        footprint_scales: The same for its RAM and its flash.
    """

    def __init__(self, space: CutSpace, context: Context, statistics: tuple[list[float], list[float]]) -> None:
        self.source = space.pretrained.source
        self.space = space
        self.context = context
        self.runtime = context.runtime
        self._statistics = statistics
        self.normalise(by_own_statistics=True)
        self.precisions = ["fp32"]
        self.latency_scales = {"fp32": 1.0, "int8": 1.0}
        self.footprint_scales = space.limits.footprint_scales

    def normalise(self, by_own_statistics: bool) -> None:
        """Set how its pictures are scaled. For colour the weights settle that, and for gray there is this choice."""
        pretrained = self.space.pretrained
        self.mean, self.std = self._statistics
        if pretrained.mean and pretrained.std:
            self.mean, self.std = pretrained.mean, pretrained.std
        elif pretrained.gray_statistics and not by_own_statistics:
            self.mean, self.std = ([value] * pretrained.channels for value in pretrained.gray_statistics)
        pool = self.context.pool
        assert pool
        self.feed = pool.feed.with_normalisation(self.mean, self.std)
        self.context = replace(self.context, train=self.feed.take(pool.train))

    # Fitting the limits.

    def limits(self, precision: str) -> Limits:
        """Return the limits, with a predictor of the latency in this precision."""
        limits = self.space.limits.but(footprint_scales=self.footprint_scales)
        if limits.predictor is None:
            return limits
        return limits.but(predictor=replace(limits.predictor, scale=self.latency_scales[precision]))

    def latency(self, architecture: Architecture, precision: str) -> float | None:
        """Return the predicted milliseconds, if latency is limited."""
        predictor = self.limits(precision).predictor
        return predictor(self.space.blocks(architecture)) if predictor else None

    def correct_predictions(self, architecture: Architecture, precision: str, measured_ms: float) -> None:
        self.latency_scales[precision] *= measured_ms / (self.latency(architecture, precision) or measured_ms)

    @functools.cached_property
    def ends(self) -> list[str]:
        """The natural end, and then that of the third stage. Past this, a network's maps are coarser than 1 in 16."""
        trace = self.space.trace()
        height = trace.steps[0].shape[2]
        early = [end for end in trace.ends if trace.feature_maps[end].shape[2] >= height // _SHORT_STRIDE]
        return [NATURAL_END, *early[:1]]

    def uncut(self, resolution: int, end: str = NATURAL_END) -> Architecture:
        return self.space.canonical(self.space.whole | {RESOLUTION: resolution, END: end})

    def fits(self, architecture: Architecture, precision: str) -> bool:
        return self.space.fraction_used(architecture, self.limits(precision)) <= 1

    def largest_side(self, precision: str, end: str = NATURAL_END) -> int | None:
        """Return the highest resolution at which the network fits with all its channels, if there is one."""
        space = self.space
        top = space.whole[RESOLUTION]
        limits = self.limits(precision)
        if space.fraction_used(self.uncut(top, end), Limits(params=limits.params, flash=limits.flash)) > 1:
            return None
        excess = space.fraction_used(self.uncut(top, end), limits.but(params=None, flash=None))
        sides = space.resolutions(1.1 * top / math.sqrt(max(excess, 1)))  # each takes a trace, so start near
        return next((side for side in sides if self.fits(self.uncut(side, end), precision)), None)

    def candidates(self, fixed_side: int | None) -> Iterator[Candidate]:
        """Yield what fits the limits, each in the first precision in which it does."""
        for end in self.ends:
            covered = 0
            for precision in self.precisions:
                if fixed_side:
                    sides = [fixed_side] if self.fits(self.uncut(fixed_side, end), precision) else []
                else:
                    top = self.largest_side(precision, end) or 0
                    sides = [top, *(side for side in SIDES if side < _DISTINCT * top)]
                yield from (Candidate(self.source, side, end, precision=precision) for side in sides if side > covered)
                covered = max([covered, *sides])
            if covered < (fixed_side or _UNPRUNED_SIDE):
                yield from self._pruned(end, self.precisions[-1], covered, fixed_side)

    def _pruned(self, end: str, precision: str, covered: int, fixed_side: int | None) -> Iterator[Candidate]:
        """Yield the network at higher resolutions than the `covered` one, if pruning can make that fit."""
        space = self.space
        sides: Iterable[int]
        if covered:
            sides = sorted(space.resolutions(1.5 * covered, at_least=1.2 * covered))
        else:
            sides = [fixed_side] if fixed_side else space.resolutions(space.resolution_for(1))
        for side in sides:
            if covered or self._can_be_pruned_to_fit(self.uncut(side, end), precision):
                lower = [] if fixed_side else [other for other in SIDES if covered < other < _DISTINCT * side]
                yield from (Candidate(self.source, each, end, True, precision) for each in (side, *lower))
                return

    def _can_be_pruned_to_fit(self, uncut: Architecture, precision: str) -> bool:
        harms = shrinking.guessed_harms(self.space.trace())
        return self.fits(self.space.fitted(uncut, harms, limits=self.limits(precision)), precision)

    def work(self, candidate: Candidate) -> float:
        """Estimate, without a trace, how many of a ResNet's multiply-accumulates a picture takes as long as."""
        top = self.space.whole[RESOLUTION]
        macs = self.space.cost(self.uncut(top, candidate.end)).macs * (candidate.resolution / top) ** 2
        return macs * self._slowness * (0.7 if candidate.is_pruned else 1)

    @functools.cached_property
    def _slowness(self) -> float:
        return slowness(self.space)

    # Building.

    @functools.cached_property
    def _pruner(self) -> Transfer:
        """Ranks the channels at a modest resolution, which serves for any other."""
        side = next(self.space.resolutions(128), self.space.whole[RESOLUTION])
        context = replace(self.context, train=self.context.train.some(_RANKING_PICTURES), shortlist=[self.uncut(side)])
        return Transfer(self.space, context, {"candidates": 1})

    def architecture(self, candidate: Candidate) -> Architecture:
        """Return a candidate's cut. One that is pruned loses no more than the limits demand."""
        uncut = self.uncut(candidate.resolution, candidate.end)
        if not candidate.is_pruned:
            return uncut
        return self.space.fitted(uncut, self._pruner.importance.harms, limits=self.limits(candidate.precision))

    def build(self, architecture: Architecture) -> tuple[nn.Sequential, Builder]:
        """Build a cut from its most important channels. Its head is not fitted yet."""
        if self.is_uncut(architecture):
            builder = self.space.builder(architecture)
            return self.space.assemble(builder), builder
        return self._pruner.repaired(architecture)

    def is_uncut(self, architecture: Architecture) -> bool:
        return architecture == self.uncut(architecture[RESOLUTION], architecture[END])

    def build_to_train(self, architecture: Architecture) -> tuple[nn.Sequential, Builder]:
        """Build a cut whose batch norms, in training mode, leave its features as they were."""
        network, builder = self.build(architecture)
        to_training_layout(network, self.feed.device)
        if self.is_uncut(architecture):  # pruning has done this already
            sample = self.context.train.some(_STATISTICS_PICTURES)
            adapt_batch_norms(network, inference_batches(sample, architecture[RESOLUTION]))
        return network, builder

    @contextmanager
    def feature_function(self, architecture: Architecture) -> Iterator[Callable[[Tensor], Features]]:
        """Yield a function from a batch of the feed to its features, on the CPU."""
        network, builder = self.build(architecture)
        stages, pooling = stages_of(builder)
        device = self.feed.device
        parts = Frozen(*list(network)[:-2], *stages[:_LAYOUT_STAGE]), Frozen(*stages[_LAYOUT_STAGE:], pooling)
        first, rest = (to_training_layout(part, device) for part in parts)

        def features(x: Tensor) -> Features:
            with self.runtime.computing():
                middle = first(x)
                last = rest(middle)
            layout = F.adaptive_avg_pool2d(middle.float().cpu(), min(_LAYOUT_SIDE, *middle.shape[2:]))
            return Features(last.float().cpu(), layout.flatten(1))

        with accelerated(first), accelerated(rest):
            yield features

    def features(self, architecture: Architecture, positions: np.ndarray) -> tuple[Features, float]:
        """Return the features of the pool's pictures at `positions`, and the seconds that one of them took."""
        parts = []
        times = []
        with self.feature_function(architecture) as function:
            for x in self.batches(positions, architecture[RESOLUTION]):
                start = time.perf_counter()
                parts.append(function(x))
                times.append((time.perf_counter() - start) / len(x))
        return Features(*map(torch.cat, zip(*parts))), float(np.median(times))

    def batches(self, positions: np.ndarray, resolution: int) -> Iterator[Tensor]:
        """Yield the pool's pictures at `positions`, in batches that suit inference at a resolution."""
        return inference_batches(self.feed.take(positions), resolution)


def inference_batches(feed: Feed, resolution: int) -> Iterator[Tensor]:
    size = max(2, min(64, _PIXELS_PER_BATCH // resolution**2)) if feed.device.type == "cpu" else _CARD_BATCH
    return (x for x, _ in feed.in_order(size))
