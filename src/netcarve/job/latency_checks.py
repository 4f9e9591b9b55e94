"""A run's limit on latency: the predictor that it searches by, and the measurements that keep that true."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from netcarve import storage
from netcarve.data.read_options import Progress
from netcarve.errors import InputError
from netcarve.export.bundle import as_shipped
from netcarve.export.targets.int8 import Int8Model
from netcarve.export.targets.litert import LiteRtInt8
from netcarve.job.folder import RunFolder
from netcarve.job.request import Request
from netcarve.job.settings import Settings
from netcarve.latency import fitting, measure, tables
from netcarve.limits import Limits
from netcarve.methods.latency_limit import MARGIN
from netcarve.methods.plan import Problem
from netcarve.space import Architecture
from netcarve.space.blocks import traced
from netcarve.storage.schemas import MEASUREMENT

SECONDS = 0.2  # of one measurement
_ROUNDS = 5


def requested_limits(request: Request, progress: Progress) -> Limits:
    """Return the request's limits, with a predictor if latency is limited. A new machine is profiled for that."""
    limits = Limits(
        request.max_macs, request.max_params, request.max_latency, ram=request.max_ram, flash=request.max_flash
    )
    if earlier := request.parent or request.updates:
        learnt = Settings.load(RunFolder(earlier).settings).limits
        return limits.but(predictor=learnt.predictor, footprint_scales=learnt.footprint_scales)
    if request.latency_table:
        table = tables.read_table(Path(request.latency_table))
        return limits.but(predictor=fitting.fit_predictor(table, winner_is_measured=False))
    if request.max_latency:
        table, _ = tables.own_table(
            request.deployment, lambda done: progress("timing blocks, once for this machine", done)
        )
        return limits.but(predictor=fitting.fit_predictor(table))
    return limits


@dataclass(frozen=True)
class Timer:
    """Measures a network's latency in milliseconds, as it would be shipped."""

    request: Request
    input_shape: Sequence[int]
    int8: bool = False

    def __call__(self, network: nn.Module) -> float:
        # Under --epochs no choice may depend on a timing, so a network's first measurement stands.
        return self._stored(network) if self.request.epochs else self._measure(network)

    def _stored(self, network: nn.Module) -> float:
        """Return the first measurement that this machine made of such a network."""
        name = hashlib.sha256(repr(traced(network, self.input_shape)).encode()).hexdigest()[:24]
        with tables.own_folder(self.request.deployment) as folder:
            path = folder / (f"{name}-int8.json" if self.int8 else f"{name}.json")
            with suppress(InputError):
                return float(storage.read(path, MEASUREMENT)["ms"])
            latency = self._measure(network)
            storage.write(path, MEASUREMENT, {"ms": latency})
        return latency

    def _measure(self, network: nn.Module) -> float:
        shipped = as_shipped(network, self.input_shape[0])
        bound = MARGIN * (self.request.max_latency or 0)
        deployment = self.request.deployment
        if not self.int8:
            return deployment.measure(shipped, self.input_shape, SECONDS, bound)
        target = LiteRtInt8() if self.request.target else Int8Model()
        call = target.timed_network(shipped, self.input_shape, deployment.threads)
        return measure.latency(call, deployment.threads, SECONDS, bound).best


def _is_timed_here(request: Request) -> bool:
    return bool(request.max_latency) and not request.latency_table


def create_timer(request: Request, input_shape: Sequence[int], int8: bool | None) -> Timer | None:
    """Return a timer if the run limits latency on this machine. `int8` says that model.onnx will be quantised."""
    if not _is_timed_here(request):
        return None
    return Timer(request, input_shape, bool(int8) and request.runtime != "torch")


def timers(request: Request, input_shape: Sequence[int]) -> dict[str, Timer]:
    """Return a timer for each precision, or none unless the run limits latency on this machine."""
    both = {name: create_timer(request, input_shape, name == "int8") for name in ("fp32", "int8")}
    return {name: timer for name, timer in both.items() if timer}


def may_choose_int8(request: Request) -> bool:
    """Return whether the user has left int8 open, and the limit is on a model.onnx that can be timed here."""
    return request.int8 is None and _is_timed_here(request) and request.runtime != "torch"


def calibrate_predictor(request: Request, problem: Problem, once: bool = False) -> Limits:
    """Return the limits, with the predictor scaled by measurements until the typical network really fits.

    `once` stops at the first measurement, for a search that needs no such network to fall back on.
    """
    limits = problem.limits
    predictor = limits.predictor
    timer = create_timer(request, problem.shapes.input_shape, request.int8)
    if request.parent or predictor is None or timer is None:
        return limits
    if problem.architecture is not None:  # it is measured itself, so there is no error of prediction to allow for
        predictor = replace(predictor, headroom=MARGIN)
    space = problem.space(limits)
    for round_number in range(_ROUNDS):
        scaled = limits.but(predictor=predictor)
        architecture = problem.typical_architecture(scaled) if round_number else _nearest_to_limits(problem, scaled)
        with torch.random.fork_rng(devices=[]):
            latency = timer(space.network(architecture))
        if round_number and latency <= MARGIN * (limits.latency_ms or 0):
            return scaled
        predictor = replace(predictor, scale=float(f"{latency / space.meter.latency(architecture):.4g}"))
        if once:
            return limits.but(predictor=predictor)
    raise InputError(
        f"Networks that should be within {limits} keep measuring slower; the last took {latency:.3g} ms. Let the "
        "machine be idle and run `netcarve profile --here`, or raise the limit."
    )


def _nearest_to_limits(problem: Problem, limits: Limits) -> Architecture:
    """Return the typical network, under a looser limit if need be: an unchecked prediction must not refuse a run."""
    for slack in (1, 1.5, 3, 10, 1000):
        with suppress(InputError):
            return problem.typical_architecture(limits.but(latency_ms=slack * (limits.latency_ms or 0)))
    return problem.typical_architecture(limits)
