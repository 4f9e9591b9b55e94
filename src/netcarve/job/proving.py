"""Proves a run's device, precision and kernels on its own network, once for each machine."""

import platform
from dataclasses import replace

import torch
from torch import nn

from netcarve.data import cache
from netcarve.engine import devices, processes
from netcarve.engine.runtime import seed_torch
from netcarve.engine.snapshots import scratch_random
from netcarve.errors import short_cause
from netcarve.job.components import Components
from netcarve.job.selecting import cut_space
from netcarve.job.settings import Settings, versions
from netcarve.limits import Limits
from netcarve.methods import sizing
from netcarve.methods.catalogue import AUTO
from netcarve.space import LayerChoice, activate, choices
from netcarve.training.first_contact import Verdict, judge

_AMPLE_BATCH = 16  # where the plan has room for fewer pictures, even a small plain pass must spare memory
_FURTHER_PATHS = 2
_FORMAT = 1  # part of the name of a verdict in the cache


def verdict_for(settings: Settings, components: Components) -> Verdict:
    """Return what the run's runtime must give up. What one process needs, all do."""
    team = processes.team()
    verdicts = team.gather(team.own(lambda: _remembered_verdict(settings, components)))
    warnings = [warning for verdict in verdicts for warning in verdict.warnings]
    return Verdict(
        any(verdict.needs_plain_form for verdict in verdicts),
        any(verdict.needs_float32 for verdict in verdicts),
        list(dict.fromkeys(warnings)),
    )


def _remembered_verdict(settings: Settings, components: Components) -> Verdict:
    runtime = settings.runtime
    device = torch.device(runtime.device)
    machine = (platform.platform(), devices.model_name(device), versions(), torch.backends.cudnn.version())
    form = replace(runtime, device=device.type, threads=0, processes=0, deterministic=False)
    with scratch_random(device):
        seed_torch(0, device)
        network = _own_network(settings, components)
        key = (_FORMAT, machine, form, _kinds_of_layers(network))
        try:
            return cache.remembered("proofs", key, Verdict, lambda: _first_complaint(network, settings))
        except Exception as error:  # a user's network may refuse to be copied, and a device may be full
            return Verdict(warnings=[f"This network could not be checked on {device} ({short_cause(error)})."])


def _kinds_of_layers(network: nn.Module) -> list[str]:
    """Describe what a network computes, but for its sizes: its layers' classes and geometry, and a user's code."""
    kinds = set()
    for module in network.modules():
        geometry = [getattr(module, name, None) for name in ("kernel_size", "stride", "padding", "dilation")]
        code = getattr(type(module).forward, "__code__", None)
        kinds.add(
            (
                type(module).__qualname__,
                *(size for size in geometry if isinstance(size, int | tuple)),
                getattr(module, "groups", 1) == 1,
                _is_mixed(module),
                code and (code.co_code, code.co_names),
            )
        )
    return sorted(map(ascii, kinds))


def _is_mixed(module: nn.Module) -> bool:
    return isinstance(module, LayerChoice) and module.mixed


def _first_complaint(network: nn.Module, settings: Settings) -> Verdict:
    """Judge a network. One that runs a path at a time is also judged on paths that take its candidates in turn."""
    is_lean = settings.heaviest.micro_batch < _AMPLE_BATCH or settings.heaviest.recompute
    verdict = judge(network, settings.data.input_shape, settings.runtime, is_lean)
    options = {} if any(map(_is_mixed, network.modules())) else choices(network)
    for shift in range(_FURTHER_PATHS if options else 0):
        if not verdict.warnings:
            turns = enumerate(options.items(), shift)
            activate(network, {label: values[turn % len(values)] for turn, (label, values) in turns})
            verdict = judge(network, settings.data.input_shape, settings.runtime, is_lean)
    return verdict


def _own_network(settings: Settings, components: Components) -> nn.Module:
    """Return the first network that the run trains. The method auto has not chosen yet, so it gives its first."""
    if settings.method == AUTO and settings.options["backbones"]:
        space = cut_space(components, settings.options["backbones"][0], settings.data, settings.limits)
        return space.network(space.whole)
    if settings.method == AUTO and settings.limits.is_micro:  # no network need fit them until the input is chosen
        settings = replace(settings, limits=Limits(sizing.default_macs(settings.data.shapes)))
    own = components.space(settings)
    shortlist = settings.shortlist or [own.baseline()]
    return next(iter(components.method_class.workloads(own, settings.options, shortlist))).network
