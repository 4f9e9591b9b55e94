"""Scores candidates in seconds, by a linear classifier on their frozen features and by how fast they would train."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.data.dataset import CLASSES
from netcarve.data.pool import HANDFUL
from netcarve.methods.auto import portfolio
from netcarve.methods.auto.allowance import Allowance
from netcarve.methods.auto.backbone import Backbone
from netcarve.methods.auto.candidate import Candidate, UserChoices
from netcarve.methods.auto.fine_tune import training_layers
from netcarve.methods.auto.memo import Memo
from netcarve.methods.auto.recipes import ALL_STAGES, Pace
from netcarve.methods.scoreboard import Score, Scoreboard
from netcarve.methods.transfer.probe import Probe, ridge
from netcarve.models.cuts.labels import END, RESOLUTION
from netcarve.space import Architecture
from netcarve.training.context import Context

_SHARE = 0.06  # of the budget
_LEAST_SECONDS = 1.5
_OVERRUN = 2.5  # no third or later probe may take the probing past this many times its share
_HEAD_SHARE = 0.2  # of the winner's time at most, for further features to fit its head to
_HEAD_ALONE_SHARE = 0.6  # if nothing else will train
_PLANNED_PROBES = 6  # among which the time is divided
_FEWEST_PROBES = 3
_MOST_PROBES = 12
_FEWEST_PICTURES = 160
_MOST_PICTURES = 1000
_BUILDING_WORK = 3e10  # of tracing and building a candidate
_PRUNING_WORK = 2e11  # of ranking its channels and repairing it


def fit_probe(features: Tensor, positions: np.ndarray, context: Context) -> Probe:
    """Fit a linear classifier to the features of the pool's pictures at `positions`."""
    assert context.pool
    pictures = context.pool.feed.split.take(positions)
    return ridge(features, torch.from_numpy(pictures.targets), torch.ones(len(pictures)), context.task, pictures.groups)


class Probes:
    """Probes the backbones' candidates, always the one next that has the best chance of winning.

    Attributes:
        board: A score's value is minus the predicted logarithm of the error, and its loss is the probe's error.
        positions: Those of the pool's pictures that are probed on.
        int8_harms: For each backbone that was quantised, the factor by which that raised a probe's error.
    """

    def __init__(
        self, backbones: list[Backbone], context: Context, asked: UserChoices, allowance: Allowance, memo: Memo
    ) -> None:
        assert context.pool
        self.backbones = {backbone.source: backbone for backbone in backbones}
        self.context = context
        self.pool = context.pool
        self.asked = asked
        self.allowance = allowance
        self.memo = memo
        self.board = Scoreboard(parallel=True)
        self.positions = self.pool.sample(_FEWEST_PICTURES)
        self.int8_harms: dict[str, float] = {}

    # What is known of a candidate that has been probed.

    def ranking(self) -> list[Candidate]:
        return [Candidate(**key) for key in self.board.ranking()]

    def score(self, candidate: Candidate) -> Score:
        return self.board.scores[candidate.at_usual_rate.key]

    def architecture(self, candidate: Candidate) -> Architecture:
        return Architecture(self.score(candidate).details["architecture"])

    def pace(self, candidate: Candidate) -> Pace:
        return self.allowance.pace(candidate, self.score(candidate).details["seconds"])

    def fits(self, candidate: Candidate) -> bool:
        """Return whether it is predicted to be within the limits, by all that has been measured so far."""
        backbone = self.backbones[candidate.start]
        return bool(self.asked.architecture) or backbone.fits(self.architecture(candidate), candidate.precision)

    def harm(self, candidate: Candidate) -> float:
        """Return the factor by which its precision raises its probe's error, as far as that has been measured."""
        return self.int8_harms.get(candidate.start, 1.0) if candidate.precision == "int8" else 1.0

    # Probing.

    def run(self) -> None:
        """Probe until the time for that is spent, or no candidate that is left has a chance."""
        waiting = [candidate for backbone in self.backbones.values() for candidate in self._candidates(backbone)]
        if not waiting:
            return
        processes = self.context.runtime.processes
        allowed = max(_SHARE * self.allowance.seconds, _LEAST_SECONDS) * processes
        self.positions = self.pool.sample(self._affordable_pictures(waiting, allowed))
        spent = 0.0
        while waiting and len(self.board) < _MOST_PROBES:
            waiting.sort(key=self._best_case)
            if len(self.board) >= _FEWEST_PROBES and (spent >= allowed or not self._has_a_chance(waiting[0])):
                break
            self._probe_all(waiting[:processes])
            spent += sum(map(self._probing_seconds, waiting[:processes]))
            room = _OVERRUN * allowed - spent if self.allowance.is_timed and len(self.board) > 1 else math.inf
            waiting = [candidate for candidate in waiting[processes:] if self._probing_seconds(candidate) <= room]

    def _affordable_pictures(self, candidates: list[Candidate], seconds: float) -> int:
        whole = [candidate for candidate in candidates if not candidate.is_short]
        likeliest = min(whole or candidates, key=self._best_case)
        affordable = seconds / (_PLANNED_PROBES * self._inference_seconds(likeliest))
        return round(min(max(affordable, _FEWEST_PICTURES), _MOST_PICTURES))

    def probe_faster_alternative(self, slow: Candidate) -> None:
        """Probe the best candidate of the same backbone that may fit, now that one has measured too slow."""
        candidates = self._candidates(self.backbones[slow.start])
        alike = [candidate for candidate in candidates if candidate.is_short == slow.is_short]
        self._probe_all(sorted(alike or candidates, key=self._best_case)[:1])

    def add_int8_harm(self, source: str, harm: float) -> None:
        """Lower the scores of a backbone's int8 candidates, those that are probed later too."""
        self.int8_harms[source] = harm
        self._lower_by_harm([candidate for candidate in self.ranking() if candidate.start == source])

    def _lower_by_harm(self, candidates: list[Candidate]) -> None:
        for candidate in candidates:
            score = self.score(candidate)
            penalty = portfolio.PROBE_WEIGHT * math.log(self.harm(candidate))
            self.board.add(candidate.key, score._replace(value=score.value - penalty))

    def _candidates(self, backbone: Backbone) -> list[Candidate]:
        if cut := self.asked.architecture:
            is_pruned = not backbone.is_uncut(cut)
            return [Candidate(backbone.source, cut[RESOLUTION], cut[END], is_pruned, backbone.precisions[0])]
        return list(backbone.candidates(self.asked.side))

    def _inference_seconds(self, candidate: Candidate) -> float:
        return self.allowance.seconds_for(self.backbones[candidate.start].work(candidate))

    def _probing_seconds(self, candidate: Candidate) -> float:
        building = self.allowance.seconds_for(_PRUNING_WORK if candidate.is_pruned else _BUILDING_WORK)
        return building + len(self.positions) * self._inference_seconds(candidate)

    def _best_case(self, candidate: Candidate) -> float:
        """Return the lowest logarithm of the error that a candidate's probe is likely to predict."""
        nearest = min(self.ranking(), key=lambda probed: portfolio.uncertainty(candidate, probed), default=None)
        if nearest is None or nearest.is_short != candidate.is_short:
            error, uncertainty = portfolio.expected_probe_error(candidate), 100.0  # the first of its family comes first
        else:
            error = portfolio.expected_probe_error(candidate, nearest, self.score(nearest).loss)
            uncertainty = portfolio.uncertainty(candidate, nearest)
        return self._log_error(candidate, error, self._inference_seconds(candidate)) - uncertainty

    def _log_error(self, candidate: Candidate, probe_error: float, inference_seconds: float) -> float:
        epochs = self.allowance.pace(candidate, inference_seconds).epochs
        has_classes = self.context.task.label_kind == CLASSES
        return portfolio.predicted_log_error(candidate, probe_error, epochs, len(self.pool.labelled), has_classes)

    def _has_a_chance(self, candidate: Candidate) -> bool:
        return -self._best_case(candidate) > self.score(self.ranking()[0]).value

    def _probe_all(self, candidates: list[Candidate]) -> None:
        self.memo.score(self.board, candidates, self._name, self._probe, by="probe")
        self._lower_by_harm(candidates)

    def _name(self, candidate: Candidate) -> str:
        """A pruned candidate is another network once its backbone has been measured again."""
        backbone = self.backbones[candidate.start]
        scales = (
            backbone.footprint_scales
            if backbone.space.limits.is_micro
            else backbone.latency_scales[candidate.precision]
        )
        scale = scales if candidate.is_pruned else 1
        return f"probe of {candidate} on {len(self.positions)} pictures, at {scale}"

    def _probe(self, candidate: Candidate) -> Score:
        backbone = self.backbones[candidate.start]
        architecture = self.asked.architecture or backbone.architecture(candidate)
        features, seconds = backbone.features(architecture, self.positions)
        # A short network's last map is not yet pooled well. Its layout shows better what training will make of it.
        kinds = features if candidate.is_short else [features.last]
        fit = min((fit_probe(kind, self.positions, self.context) for kind in kinds), key=lambda fit: fit.error)
        seconds = seconds if self.allowance.is_timed else self._inference_seconds(candidate)
        value = -self._log_error(candidate, fit.error, seconds)
        details = {"architecture": dict(architecture), "features": features.last, "seconds": seconds}
        return Score(value, fit.accuracy, fit.error, details=details)

    # Handing on.

    def features(self, candidate: Candidate, count: int) -> Tensor:
        """Return what a candidate's head reads, for the pool's sample of `count` pictures."""
        known = self.score(candidate).details["features"]
        further = self.pool.sample(count)[len(known) :]
        if not len(further):
            return known[:count]
        features, _ = self.backbones[candidate.start].features(self.architecture(candidate), further)
        return torch.cat([known, features.last])

    def head_pictures(self, candidate: Candidate) -> int:
        """Return how many pictures a head is fitted to. With many classes, the probes' do not cover them all."""
        seconds = _HEAD_SHARE * self.allowance.winner_seconds
        wanted = HANDFUL * len(self.context.task.classes)
        if self.pace(candidate).frozen_stages == ALL_STAGES:  # fitting the head outright beats part of an epoch
            seconds = _HEAD_ALONE_SHARE * self.allowance.winner_seconds
            wanted = len(self.pool.labelled)
        affordable = seconds / self.score(candidate).details["seconds"]
        return max(len(self.positions), min(wanted, len(self.positions) + math.floor(affordable), 4 * _MOST_PICTURES))

    def with_head(self, candidate: Candidate, features: Tensor, allowed: np.ndarray) -> tuple[nn.Module, nn.Module]:
        """Return a candidate's network and its layers to train. Its head is fitted to the `allowed` pictures alone."""
        network, builder = self.backbones[candidate.start].build_to_train(self.architecture(candidate))
        positions = self.pool.sample(len(features))
        is_allowed = np.isin(positions, allowed)
        fit = fit_probe(features[torch.from_numpy(is_allowed)], positions[is_allowed], self.context)
        network[-1].load_state_dict({"weight": fit.weight, "bias": fit.bias})
        return network, training_layers(network, builder, self.pace(candidate).frozen_stages)
