"""Proves a run's device, precision and kernels on its own network, once for each machine."""

import json
import platform
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from netcarve.data import cache
from netcarve.engine import devices, processes
from netcarve.engine.snapshots import scratch_random
from netcarve.errors import StorageError
from netcarve.files import checksum, write_json
from netcarve.job.components import Components
from netcarve.job.selecting import cut_space
from netcarve.job.settings import Settings, versions
from netcarve.methods.catalogue import AUTO
from netcarve.training.first_contact import Verdict, judge

_AMPLE_BATCH = 16  # where the plan has room for fewer pictures, even a small plain pass must spare memory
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
    key = ascii((_FORMAT, machine, form, _kind_of_network(settings)))
    path = cache.writable("proofs") / f"{checksum(key.encode())[:24]}.json"
    with suppress(OSError, ValueError, TypeError):
        return Verdict(**json.loads(path.read_bytes()))
    with scratch_random(device):
        is_lean = settings.heaviest.micro_batch < _AMPLE_BATCH or settings.heaviest.recompute
        verdict = judge(_own_network(settings, components), settings.data.input_shape, runtime, is_lean)
    with suppress(StorageError):
        write_json(path, verdict._asdict())
    return verdict


def _kind_of_network(settings: Settings) -> tuple:
    """Return what decides the layers of the run's first network, without building it."""
    if settings.method == AUTO:
        return ("weights", *settings.options["backbones"][:1])
    if settings.pretrained:
        return ("weights", settings.pretrained["source"])
    return (settings.space, settings.method, settings.space_options)


def _own_network(settings: Settings, components: Components) -> nn.Module:
    """Return the first network that the run trains. The method auto has not chosen yet, so it gives its first."""
    if settings.method == AUTO and settings.options["backbones"]:
        space = cut_space(components, settings.options["backbones"][0], settings.data, settings.limits)
        return space.network(space.whole)
    own = components.space(settings)
    shortlist = settings.shortlist or [own.baseline()]
    return next(iter(components.method_class.workloads(own, settings.options, shortlist))).network
