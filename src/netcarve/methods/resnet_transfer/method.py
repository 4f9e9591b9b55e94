"""Cuts a network out of pretrained weights, and fine-tunes it.

A *cut* is the pretrained network without some of its blocks, channels or resolution. The weights are thus a
supernet that is trained already. So candidates are scored by a linear probe, and the winner's
probe becomes its classifier.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from netcarve.data.dataset import Shape
from netcarve.data.read_options import DataPreview
from netcarve.engine import host
from netcarve.methods import fronts
from netcarve.methods.base import Method
from netcarve.methods.plan import Plan, Problem, Workload
from netcarve.methods.resnet_transfer import plan as planning
from netcarve.methods.scoreboard import Score, Scores
from netcarve.methods.transfer.probe import features_of, probe_pictures, ridge
from netcarve.models.resnet.space import ResNetSpace
from netcarve.models.space import Space, Values
from netcarve.space import Architecture, extract
from netcarve.training.context import Context
from netcarve.training.final import FinalTraining
from netcarve.training.profiler import Profiler
from netcarve.training.trainer import Trainer

_HARM_WEIGHT = 0.5  # what the space's estimate of a cut's harm counts, against the probe's error
_SIZE_WEIGHT = 0.03  # what twice the MACs count against it, since a smaller network gets more steps


def _network_to_tune(space: ResNetSpace, architecture: Values) -> nn.Module:
    """Build a network and freeze its first layers, which suit any picture unless a cut in them has to heal."""
    network = space.network(architecture)
    network.get_submodule("stem").requires_grad_(False)
    is_whole = all(architecture[label] == space.whole[label] for label in ("stage1.depth", "stage1.width"))
    if is_whole and architecture["stages"] > 1:
        network.get_submodule("stage1").requires_grad_(False)
    return network


class ResNetTransfer(Method):
    """Probes the context's shortlist in order. A given network is a shortlist of one."""

    space: ResNetSpace
    default_space = "resnet"
    search_share = 0
    searcher = None
    keeps_weights = True
    _supernet: nn.Module | None = None  # only while the search runs

    @classmethod
    def input_shape(cls, problem: Problem, preview: DataPreview) -> Shape:
        return planning.input_shape(problem, preview)

    @classmethod
    def plan(cls, problem: Problem, profiler: Profiler) -> Plan:
        return planning.plan(problem)

    @classmethod
    def workloads(cls, space: Space, options: Values, shortlist: Sequence[Architecture]) -> Iterator[Workload]:
        space = cast(ResNetSpace, space)
        assert space.weights
        heaviest = max(shortlist, key=lambda cut: (cut["resolution"], space.cost(cut).macs))
        more_params = max(space.cost(cut).params for cut in shortlist) - space.cost(heaviest).params
        # The weights lie beside it twice, as read and as a supernet. A parameter takes 16 bytes under Adam.
        yield Workload(_network_to_tune(space, heaviest), 2 * space.weights.path.stat().st_size + 16 * more_params)

    def __init__(self, space: Space, context: Context, options: Values) -> None:
        super().__init__(space, context, options)
        self.choices = self.space.values

    @property
    def has_choice(self) -> bool:
        return len(self.context.shortlist) > 1

    def search(self) -> Sequence[Architecture]:
        context = self.context
        if self.has_choice:
            with torch.random.fork_rng(devices=[]):
                self._supernet = self.space.supernet()
        self.score_candidates(self._next_on_shortlist, stop=self._is_late)
        self._supernet = None
        host.release_memory()
        if self.has_choice:
            probed = context.train.some(probe_pictures(self.space.shapes.classes, len(context.train)))
            fronts.warn_if_uninformative(self.scoreboard, context.task, probed)
        scores = self.scoreboard.values()
        return sorted(scores, key=lambda cut: _SIZE_WEIGHT * math.log2(self.space.cost(cut).macs) - scores[cut])

    def _next_on_shortlist(self, scores: Scores) -> list[Architecture]:
        waiting = [cut for cut in self.context.shortlist if cut not in scores]
        return waiting[: self.context.runtime.processes]

    def _is_late(self) -> bool:
        clock = self.context.clock
        return len(self.scoreboard) > 0 and clock.timed and clock.fraction() >= planning.SEARCH_SHARE

    def score(self, candidate: Architecture) -> Score:
        with torch.random.fork_rng(devices=[]):
            network = extract(self._supernet, candidate) if self._supernet else self.space.network(candidate)
        count = probe_pictures(self.space.shapes.classes, len(self.context.train))
        sample = features_of(cast(nn.Sequential, network)[:-1], self.context, count, batch_stats=True)
        fit = ridge(*sample, self.context.task)
        return Score(-fit.error, fit.accuracy, fit.error, details={"head.weight": fit.weight, "head.bias": fit.bias})

    def prior_score(self, candidate: Architecture) -> float:
        return -_HARM_WEIGHT * self.space.harm(candidate)

    def expected_error(self, combined_score: float) -> float:
        return 0.01 - combined_score

    def _event_fields(self, score: Score) -> dict[str, Any]:
        return super()._event_fields(score) | {"split": "train"}

    def build_network(self, architecture: Architecture) -> nn.Module:
        return _network_to_tune(self.space, architecture)

    def initial_weights(self, winner: Architecture) -> Mapping[str, Tensor]:
        if winner not in self.scoreboard:  # every candidate measured too slow, so the space's baseline won
            self.scoreboard.score_all([winner], self.score)
        return self.scoreboard.scores[winner].details

    def finish(self, network: nn.Module, context: Context) -> FinalTraining:
        return FinalTraining(Trainer(network, context), reports=4)
