"""A run's limit on latency: the predictor that it searches by, and the measurements that keep that true."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from netcarve import storage
from netcarve.data.read_options import Progress
from netcarve.errors import InputError
from netcarve.export.bundle import as_shipped
from netcarve.job.folder import RunFolder
from netcarve.job.request import Request
from netcarve.job.settings import Settings
from netcarve.latency import fitting, tables
from netcarve.limits import Limits
from netcarve.methods.confirming import WITHIN
from netcarve.models.space import Space
from netcarve.space import Architecture
from netcarve.space.blocks import traced
from netcarve.storage.schemas import MEASUREMENT

SECONDS = 0.2  # of one measurement
_ROUNDS = 5


def asked_limits(request: Request, progress: Progress) -> Limits:
    """With a predictor, if latency is limited. The first time on a machine, that takes a profile."""
    limits = Limits(request.max_macs, request.max_params, request.max_latency)
    if request.parent:
        return limits.but(predictor=Settings.load(RunFolder(request.parent).settings).limits.predictor)
    if request.latency_table:
        return limits.but(predictor=fitting.fitted(tables.read_table(Path(request.latency_table)), confirmed=False))
    if request.max_latency:
        table, _ = tables.own_table(
            request.deployment, lambda done: progress("timing blocks, once for this machine", done)
        )
        return limits.but(predictor=fitting.fitted(table))
    return limits


def timer(request: Request, input_shape: Sequence[int]) -> Callable[[nn.Module], float] | None:
    """Under --epochs no choice may depend on a timing, so a network's first measurement is stored and stands."""
    if not request.max_latency or request.latency_table:
        return None
    deployment, bound = request.deployment, WITHIN * request.max_latency

    def measured(network: nn.Module) -> float:
        return deployment.measure(as_shipped(network, input_shape[0]), input_shape, SECONDS, bound)

    def stored(network: nn.Module) -> float:
        name = hashlib.sha256(repr(traced(network, input_shape)).encode()).hexdigest()[:24]
        with tables.own_folder(deployment) as folder:
            with suppress(InputError):
                return float(storage.read(folder / f"{name}.json", MEASUREMENT)["ms"])
            storage.write(folder / f"{name}.json", MEASUREMENT, {"ms": (found := measured(network))})
        return found

    return stored if request.epochs else measured


def calibrated(
    request: Request, limits: Limits, space_for: Callable[[Limits], Space], network: Callable[[Space], Architecture]
) -> Limits:
    """Scales the predictions by a measurement of the space's `network`, until that is really within the limit."""
    if request.parent or not (limits.predictor and (measure := timer(request, space_for(limits).shapes.input_shape))):
        return limits
    predictor, bound, first = limits.predictor, WITHIN * (limits.latency_ms or 0), True
    if isinstance(request.arch, dict):  # it is measured itself, so there is no error of prediction to allow for
        predictor = dataclasses.replace(predictor, headroom=WITHIN)
    for _ in range(_ROUNDS):
        architecture = _nearest(space_for, limits.but(predictor=predictor), network, first)
        with torch.random.fork_rng(devices=[]):
            found = measure((space := space_for(limits)).network(architecture))
        if found <= bound and not first:
            return limits.but(predictor=predictor)
        scale = float(f"{found / space.meter.latency(architecture):.4g}")
        predictor, first = dataclasses.replace(predictor, scale=scale), False
    raise InputError(
        f"Networks that should be within {limits} keep measuring slower; the last took {found:.3g} ms. Let the machine "
        "be idle and run `netcarve profile --here`, or raise the limit."
    )


def _nearest(
    space_for: Callable[[Limits], Space], limits: Limits, network: Callable[[Space], Architecture], lenient: bool
) -> Architecture:
    """A prediction that no measurement has checked yet is not enough to refuse a limit."""
    for slack in (1, 1.5, 3, 10, 1000) if lenient else ():
        with suppress(InputError):
            return network(space_for(limits.but(latency_ms=slack * (limits.latency_ms or 0))))
    return network(space_for(limits))
