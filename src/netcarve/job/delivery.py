"""The end of a run: export the network, measure what was exported, and write the result."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from netcarve.data.dataset import Dataset, Split
from netcarve.data.sheets import save_sheet
from netcarve.engine import host
from netcarve.errors import NetcarveError
from netcarve.export.bundle import export, load_model
from netcarve.files import write_bytes, write_json
from netcarve.job import run
from netcarve.job.folder import RunFolder
from netcarve.job.journal import Journal
from netcarve.job.settings import Settings
from netcarve.job.usage import as_input, measure_accuracy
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
    export(folder.model, network, facts.mean, facts.std, facts.classes, examples, kind.scores)
    if isinstance(network, CapsNet):
        _draw_reconstructions(folder.reconstructions, network, data.validation)
    model = load_model(folder.model)
    counted = cost(model, facts.input_shape)
    if settings.limits.use(counted) > 1:
        raise NetcarveError(f"The network counts as {counted}, over the limit of {settings.limits}. This is a bug.")
    latency = torch_latency_ms(model, facts.input_shape)
    accuracy = {
        name: measure_accuracy(model, split, device, settings.memory.micro_batch) if len(split) else None
        for name, split in (("validation", data.validation), ("test", data.test))
    }
    if accuracy["validation"] is not None:
        _warn_if_near_chance(accuracy["validation"], data, journal)
    return {**counted._asdict(), "latency_ms": latency, "latency_runtime": "torch", "accuracy": accuracy}


@torch.no_grad()
def _draw_reconstructions(path: Path, network: CapsNet, split: Split) -> None:
    """Each picture has its reconstruction to its right."""
    across = min(5, len(split))
    inputs = as_input(split.some(across * min(6, len(split) // across)).pixels())
    made = torch.cat([network.reconstruct(network(row)[1]) for row in inputs.split(across)])
    pairs = torch.stack([inputs, made], 1).movedim(2, -1).mul(255).round().byte()
    save_sheet(path, pairs.reshape(-1, 2 * across, *pairs.shape[2:]).numpy())


def _warn_if_near_chance(accuracy: float, data: Dataset, journal: Journal) -> None:
    count = len(data.validation)
    guess = int(torch.from_numpy(data.validation.labels).bincount().max()) / count
    if accuracy <= guess + 2 * math.sqrt(guess * (1 - guess) / count) and accuracy < 1:
        journal.warn(
            f"Validation accuracy ({accuracy:.1%} of {count}) is not clearly above always naming the largest "
            f"class ({guess:.1%}). Check the labels, or give the run more pictures or time."
        )
