"""Measures what predictions cannot settle: a candidate's latency or footprint, and what int8 does to its features."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import nn

from netcarve.errors import InputError
from netcarve.export.targets.int8 import quantise
from netcarve.export.targets.onnx import Onnx, to_onnx
from netcarve.limits import Footprint
from netcarve.methods.auto import portfolio
from netcarve.methods.auto.backbone import Backbone
from netcarve.methods.auto.candidate import Candidate, UserChoices
from netcarve.methods.auto.memo import Memo
from netcarve.methods.auto.probes import Probes, fit_probe
from netcarve.methods.latency_limit import MARGIN
from netcarve.models.cuts.labels import RESOLUTION
from netcarve.space import Architecture
from netcarve.training.prediction import predict

Timers = Mapping[str, Callable[[nn.Module], float]]  # of milliseconds, by precision

LEAST_INT8_SPEEDUP = 1.25  # less is not worth the loss of precision
_FAR_BELOW = 0.6  # of the limit, where a prediction needs no check
_INT8_SECONDS = (15, 60, 120, 240, 480)  # that a run needs to try each further backbone in int8, which takes a few
_COMPARED_PICTURES = 64
_LEAST_ERROR = 0.05  # of a probe, so that a perfect one does not make any drift look huge
_NO_INT8_FORM = 100.0  # as a harm
_MOST_TOO_SLOW = 8  # measurements, after which nothing is taken to fit


class Checks:
    """Keeps a selection's candidates within the limits, and its int8 ones honest.

    Args:
        timers: There are none unless latency is limited on this machine.
        asked: They have the precisions that are allowed.
        memo: Where the measurements are kept.

    Attributes:
        int8_speedups: For each backbone that was timed in both precisions, how many times as fast int8 is.
    """

    def __init__(self, timers: Timers, asked: UserChoices, memo: Memo) -> None:
        self.timers = timers
        self.asked = asked
        self.memo = memo
        self.int8_speedups: dict[str, float] = {}

    def calibrate(self, backbones: list[Backbone]) -> None:
        """Correct each backbone's predictions near the limit. Allow it int8 if floats cannot afford all its pixels."""
        preferred, *others = self.asked.precisions
        seconds = self.asked.seconds or math.inf
        int8_places = sum(seconds >= least for least in _INT8_SECONDS)
        for backbone in backbones:
            backbone.precisions = [preferred]
            top = backbone.uncut(self.asked.side or backbone.space.whole[RESOLUTION])
            if self.asked.architecture or self._needs_no_check(backbone, top, preferred):
                continue
            side = self.asked.side or backbone.largest_side(preferred) or backbone.space.resolution_for(1)
            latency = self._measure(backbone, backbone.uncut(side), preferred)
            member = portfolio.MEMBERS.get(backbone.source)
            if others and int8_places and not backbone.fits(top, preferred) and (not member or member.suits_int8):
                int8_places -= 1
                speedup = latency / self._measure(backbone, backbone.uncut(side), "int8")
                self.int8_speedups[backbone.source] = speedup
                if speedup >= LEAST_INT8_SPEEDUP:
                    backbone.precisions += others

    def _needs_no_check(self, backbone: Backbone, architecture: Architecture, precision: str) -> bool:
        predicted = backbone.latency(architecture, precision) or 0
        return not self.timers or predicted <= _FAR_BELOW * (backbone.space.limits.latency_ms or 0)

    def _measure(self, backbone: Backbone, architecture: Architecture, precision: str) -> float:
        """Return a cut's latency. The backbone's predictions learn from it."""
        name = f"latency of {dict(architecture)} in {precision}"
        latency = self.memo.cached(name, lambda: self.timers[precision](backbone.space.network(architecture)))
        backbone.correct_predictions(architecture, precision, latency)
        return latency

    def best(self, probes: Probes, among: Callable[[Candidate], bool] = lambda _: True) -> Candidate | None:
        """Return the best probed candidate of some kind that still leads, and fits, once it has been measured."""
        too_slow = 0
        while too_slow < _MOST_TOO_SLOW:
            best = next(filter(probes.fits, filter(among, probes.ranking())), None)
            if best is None:
                break
            if not (self._is_within_latency(best, probes) and self._is_within_footprint(best, probes)):
                too_slow += 1
                probes.probe_faster_alternative(best)
            elif _could_lose_by_int8(best, probes):
                self._measure_int8_harm(best, probes)
            else:
                return best
        return None

    def _is_within_latency(self, candidate: Candidate, probes: Probes) -> bool:
        backbone = probes.backbones[candidate.start]
        architecture = probes.architecture(candidate)
        if self.asked.architecture or self._needs_no_check(backbone, architecture, candidate.precision):
            return True
        latency = self._measure(backbone, architecture, candidate.precision)
        return latency <= MARGIN * (backbone.space.limits.latency_ms or 0)

    def _is_within_footprint(self, candidate: Candidate, probes: Probes) -> bool:
        measure = probes.context.measure_footprint
        if measure is None:
            return True
        backbone = probes.backbones[candidate.start]
        space = backbone.space
        architecture = probes.architecture(candidate)
        shape = space.trace(candidate.resolution).steps[0].shape[1:]
        name = f"footprint of {dict(architecture)}"

        def measure_without_resizing() -> tuple[float, ...]:
            *_, body, head = space.network(architecture)
            return tuple(measure(nn.Sequential(body, head), shape))

        measured = Footprint(*self.memo.cached(name, measure_without_resizing))
        limits = backbone.limits(candidate.precision)
        if limits.fraction_used(measured._asdict()) <= 1:
            return True
        backbone.footprint_scales = limits.corrected(space.blocks(architecture), measured).footprint_scales
        return False

    def _measure_int8_harm(self, candidate: Candidate, probes: Probes) -> None:
        """Some backbones bear quantising badly. It takes seconds, so one candidate stands for all of its backbone."""
        harm = self.memo.cached(f"harm of int8 to {candidate}", lambda: _int8_harm(candidate, probes))
        probes.add_int8_harm(candidate.start, harm)


def _could_lose_by_int8(candidate: Candidate, probes: Probes) -> bool:
    """Return whether the harm of int8 to a candidate is unknown, and some rival would not share it."""
    if candidate.precision != "int8" or candidate.start in probes.int8_harms:
        return False
    return any(rival.start != candidate.start or rival.precision != "int8" for rival in probes.ranking())


def _int8_harm(candidate: Candidate, probes: Probes) -> float:
    """Return the factor by which quantising a candidate raises the error of a head that was fitted in floats."""
    backbone = probes.backbones[candidate.start]
    floats = probes.features(candidate, len(probes.positions))
    fit = fit_probe(floats, probes.positions, probes.context)
    network, _ = backbone.build(probes.architecture(candidate))
    batches = [x.cpu() for x in backbone.batches(probes.positions[:_COMPARED_PICTURES], candidate.resolution)]
    try:
        content = quantise(to_onnx(network[:-1], batches[0].shape[1:]), batches)
    except InputError:
        return _NO_INT8_FORM
    quantised = predict(Onnx().load(content, torch.get_num_threads()), batches)
    drift = (quantised - floats[: len(quantised)]) @ fit.weight.T / probes.context.task.probe_scale
    return 1 + float(drift.square().sum(1).mean()) / max(fit.error, _LEAST_ERROR)
