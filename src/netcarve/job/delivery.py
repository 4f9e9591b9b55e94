"""The end of a run: export the network, measure what was exported, and write the result."""

import math
from typing import Any

import torch
from torch import nn

from netcarve.data.dataset import Dataset
from netcarve.engine import host
from netcarve.errors import NetcarveError
from netcarve.export.bundle import export, load_model
from netcarve.files import write_json
from netcarve.job import run
from netcarve.job.folder import RunFolder
from netcarve.job.journal import Journal
from netcarve.job.settings import Settings
from netcarve.job.usage import as_input, measure_accuracy
from netcarve.latency.measure import torch_latency_ms
from netcarve.methods.fixed import TrainOne
from netcarve.space import cost

_EXAMPLES = 2


def deliver(
    folder: RunFolder, settings: Settings, data: Dataset, method: TrainOne, network: nn.Module, journal: Journal
) -> None:
    facts, device = settings.data, torch.device(settings.runtime.device)
    journal.emit("phase", phase="export")
    host.release_memory()
    counted = cost(network, facts.input_shape)
    if settings.limits.use(counted) > 1:
        raise NetcarveError(f"The network counts as {counted}, over the limit of {settings.limits}. This is a bug.")
    examples = as_input(data.train.some(_EXAMPLES).pixels())
    export(folder.model, network, facts.mean, facts.std, facts.classes, examples)
    method.architecture.save(
        folder.architecture, space="elastic", input_shape=facts.input_shape, classes=len(facts.classes)
    )

    model = load_model(folder.model)
    latency = torch_latency_ms(model, facts.input_shape)
    accuracy = {
        name: measure_accuracy(model, split, device, settings.memory.micro_batch) if len(split) else None
        for name, split in (("validation", data.validation), ("test", data.test))
    }
    _warn_if_near_chance(accuracy["validation"] or 0.0, data, journal)
    result: dict[str, Any] = {
        "format": run.FORMAT,
        "method": settings.method,
        "architecture": dict(method.architecture),
        "params": counted.params,
        "macs": counted.macs,
        "latency_ms": latency,
        "latency_runtime": "torch",
        "seconds": round(journal.stopwatch.spent, 1),
        "epochs": round(method.training.step * settings.recipe.batch_size / len(data.train), 2),
        "classes": facts.classes,
        "accuracy": accuracy,
        "samples": facts.samples,
        "front": method.front(),
        "warnings": journal.warnings,
    }
    journal.emit("finished", accuracy=accuracy)
    write_json(folder.result, result)  # last of all: this file is what makes a run finished


def _warn_if_near_chance(accuracy: float, data: Dataset, journal: Journal) -> None:
    count = len(data.validation)
    guess = int(torch.from_numpy(data.validation.labels).bincount().max()) / count
    if accuracy <= guess + 2 * math.sqrt(guess * (1 - guess) / count) and accuracy < 1:
        journal.warn(
            f"Validation accuracy ({accuracy:.1%} of {count}) is not clearly above always naming the largest "
            f"class ({guess:.1%}). Check the labels, or give the run more pictures or time."
        )
