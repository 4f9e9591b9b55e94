"""The end of a run: export the network, measure what was exported, and write the result."""

from typing import Any

import numpy as np
import torch
from torch import nn

from netcarve.data.dataset import Dataset
from netcarve.data.pictures import resize_rule
from netcarve.engine import host
from netcarve.errors import NetcarveError
from netcarve.export.bundle import export, load_model
from netcarve.files import write_bytes, write_json
from netcarve.job import run
from netcarve.job.accuracy import FIGURES, as_input, figures, tally
from netcarve.job.folder import RunFolder
from netcarve.job.journal import Journal
from netcarve.job.settings import Settings
from netcarve.job.sheets import draw_reconstructions
from netcarve.latency.measure import torch_latency_ms
from netcarve.methods.context import Work
from netcarve.models import CapsNet
from netcarve.models.catalogue import space_called
from netcarve.space import cost

_EXAMPLES = 2


def deliver(
    folder: RunFolder, settings: Settings, data: Dataset, work: Work, network: nn.Module | None, journal: Journal
) -> None:
    facts, kind, findings = settings.data, space_called(settings.space), work.findings()
    journal.emit("phase", phase="export")
    host.release_memory()
    work.architecture.save(
        folder.architecture, space=settings.space, input_shape=facts.input_shape, classes=len(facts.classes)
    )
    if "genotype" in (spelling := kind.spelling(work.architecture)):
        write_bytes(folder.genotype, f"{spelling['genotype']}\n".encode())
    if network is None:
        counted = kind(facts.task, settings.limits).cost(work.architecture)
        measured = {**counted._asdict(), "latency_ms": None, "accuracy": {"validation": None, "test": None}}
    else:
        measured = _ship(folder, settings, data, network, journal)
    result: dict[str, Any] = {
        "format": run.FORMAT,
        "method": settings.method,
        "space": settings.space,
        "pretrained": settings.pretrained,
        "metric": facts.metric,
        "trained": network is not None,
        "architecture": dict(work.architecture),
        **spelling,
        **measured,
        "seconds": round(journal.stopwatch.spent, 1),
        "epochs": round(work.step * settings.recipe.batch_size / len(data.train), 2),
        "classes": facts.classes,
        "samples": facts.samples,
        "front": [],
        **findings,
        "warnings": journal.warnings,
    }
    journal.emit("finished", accuracy=result["accuracy"], **spelling)
    write_json(folder.result, result)  # last of all: this file is what makes a run finished


def _ship(folder: RunFolder, settings: Settings, data: Dataset, network: nn.Module, journal: Journal) -> dict[str, Any]:
    facts, device = settings.data, torch.device(settings.runtime.device)
    examples, kind = as_input(data.train.some(_EXAMPLES).pixels()), space_called(settings.space)
    about = {"resize": resize_rule(settings.request.resize), "scores": kind.scores, "pretrained": settings.pretrained}
    export(folder.model, network, facts.mean, facts.std, facts.classes, examples, about)
    if isinstance(network, CapsNet):
        draw_reconstructions(folder.reconstructions, network, data.validation)
    model = load_model(folder.model)
    counted = cost(model, facts.input_shape)
    if settings.limits.use(counted) > 1:
        raise NetcarveError(f"The network counts as {counted}, over the limit of {settings.limits}. This is a bug.")
    latency = torch_latency_ms(model, facts.input_shape)
    found = {
        name: figures(tally(model, split, len(facts.classes), device, settings.memory.micro_batch))
        if len(split)
        else {}
        for name, split in (("validation", data.validation), ("test", data.test))
    }
    if found["validation"]:
        _warn_if_near_chance(found["validation"], facts.metric, data, journal)
    by_figure = {key: {name: found[name].get(key) for name in found} for key in FIGURES}
    return {**counted._asdict(), "latency_ms": latency, "latency_runtime": "torch", **by_figure}


def _warn_if_near_chance(found: dict[str, Any], metric: str, data: Dataset, journal: Journal) -> None:
    counts = np.unique(data.validation.labels, return_counts=True)[1]
    name, guess = (
        ("accuracy", counts.max() / counts.sum()) if metric == "accuracy" else ("balanced_accuracy", 1 / len(counts))
    )
    if found[f"{name}_interval"][0] <= guess and found[name] < 1:
        journal.warn(
            f"Validation {name.replace('_', ' ')} ({found[name]:.1%} of {counts.sum()}) is not clearly above "
            f"always naming the largest class ({guess:.1%}). Check the labels, or give the run more pictures or time."
        )
