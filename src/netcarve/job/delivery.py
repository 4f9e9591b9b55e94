"""The end of a run: export the network, measure what was exported, and write the result."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netcarve import storage
from netcarve.data.dataset import Dataset
from netcarve.data.pictures import resize_rule
from netcarve.engine import host
from netcarve.errors import NetcarveError, StorageError
from netcarve.export.bundle import export, load_model
from netcarve.files import write_bytes
from netcarve.job import gauge
from netcarve.job.accuracy import FIGURES, answers, as_input, figures, tally
from netcarve.job.diagnosis import write_diagnosis
from netcarve.job.folder import RunFolder
from netcarve.job.journal import Journal
from netcarve.job.settings import Settings
from netcarve.job.sheets import draw_reconstructions
from netcarve.job.shipping import ship_onnx
from netcarve.latency.measure import Deployment
from netcarve.methods.context import Work
from netcarve.models import CapsNet
from netcarve.models.catalogue import space_called
from netcarve.space import cost
from netcarve.storage.schemas import RESULT
from netcarve.tasks import Classification

_EXAMPLES = 2


def deliver(
    folder: RunFolder, settings: Settings, data: Dataset, work: Work, network: nn.Module | None, journal: Journal
) -> None:
    facts, kind, findings = settings.data, space_called(settings.space), work.findings()
    space = work.space
    measured: dict[str, Any]
    journal.emit("phase", phase="export")
    host.release_memory()
    work.architecture.save(
        folder.architecture, space=settings.space, input_shape=facts.input_shape, classes=len(facts.classes)
    )
    if "genotype" in (spelling := kind.info.spelling(work.architecture)):
        write_bytes(folder.genotype, f"{spelling['genotype']}\n".encode())
    if network is None:
        counted = space.cost(work.architecture)
        measured = {**counted._asdict(), "latency_ms": None, "accuracy": {"validation": None, "test": None}}
    else:
        measured = _ship(folder, settings, data, network, journal)
    if settings.request.latency_table:
        measured["predicted_latency_ms"] = float(f"{space.meter.latency(work.architecture):.4g}")
    result: dict[str, Any] = {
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
        **findings,
        "front": [
            _estimated(point, measured["accuracy"]["validation"], len(facts.classes))
            for point in findings.get("front", ())
        ],
        "warnings": journal.warnings,
    }
    journal.emit("finished", accuracy=result["accuracy"], **spelling)
    storage.write(folder.result, RESULT, result)  # last of all: this file is what makes a run finished


def _estimated(point: dict[str, Any], accuracy: float | None, classes: int) -> dict[str, Any]:
    """The winner's validation error, times the ratio of errors that the search's scores suggest."""
    ratio = point.pop("error_ratio")
    if ratio is None or accuracy is None:
        return point | {"estimated_accuracy": None}
    return point | {"estimated_accuracy": round(max(1 - (1 - accuracy) * ratio, min(accuracy, 1 / classes)), 4)}


def _latency(
    folder: RunFolder, settings: Settings, model: nn.Module, examples: Tensor, journal: Journal
) -> dict[str, Any]:
    """It also writes the ONNX file. A network that has no such form is still shipped, as PyTorch."""
    request, deployment = settings.request, settings.request.deployment
    limit = None if request.latency_table else request.max_latency
    seconds = 2 * gauge.SECONDS if limit else 0.05
    try:
        latency = ship_onnx(
            folder, model, examples, deployment.threads, seconds, limit if deployment.runtime != "torch" else None
        )
    except StorageError:
        raise
    except NetcarveError as error:
        journal.warn(f"There is no model.onnx. {error}")
        deployment = Deployment("torch", deployment.threads)
    if deployment.runtime == "torch":
        latency = deployment.measure(model, examples.shape[1:], seconds, limit)
    if limit and latency > limit:
        journal.warn(
            f"The model measured {latency:.3g} ms just now, over the limit of {limit:g} ms. "
            "If this machine is idle and `python model/predict.py --time` agrees, export a cheaper point."
        )
    return {"latency_ms": latency, "latency_runtime": deployment.runtime, "latency_threads": deployment.threads}


def _ship(folder: RunFolder, settings: Settings, data: Dataset, network: nn.Module, journal: Journal) -> dict[str, Any]:
    facts, device = settings.data, torch.device(settings.runtime.device)
    examples, kind = as_input(data.train.some(_EXAMPLES).pixels()), space_called(settings.space)
    about = {
        "resize": resize_rule(settings.request.resize),
        "scores": kind.info.scores,
        "pretrained": settings.pretrained,
    }
    export(folder.model, network, facts.mean, facts.std, facts.classes, examples, about)
    if isinstance(network, CapsNet):
        draw_reconstructions(folder.reconstructions, network, data.validation)
    model = load_model(folder.model)
    counted = cost(model, facts.input_shape)
    if settings.limits.fraction_used(counted._asdict()) > 1:
        raise NetcarveError(f"The network counts as {counted}, over the limit of {settings.limits}. This is a bug.")
    host.release_memory()
    latency = _latency(folder, settings, model, examples, journal)
    found: dict[str, dict[str, Any]] = {"validation": {}, "test": {}}
    for name in found:
        if len(split := getattr(data, name)):
            scores = answers(model, split, device, settings.memory.micro_batch)
            if not found["validation"]:  # mistakes invite changes, which the test split must not choose
                write_diagnosis(
                    folder.diagnosis, Classification(facts.classes, kind.info.scores).decode(scores), split, name
                )
            found[name] = figures(tally(scores, split.labels))
    if found["validation"]:
        _warn_if_near_chance(found["validation"], facts.metric, data, journal)
    by_figure = {key: {name: found[name].get(key) for name in found} for key in FIGURES}
    return {**counted._asdict(), **latency, **by_figure}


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
