"""Adds a file in a deployment format to a run's model folder, and describes it in model.json."""

from typing import Any

from torch import Tensor, nn

from netcarve import storage
from netcarve.export.targets.base import Calibration, Target
from netcarve.export.targets.checking import write_checked
from netcarve.export.targets.onnx import Onnx
from netcarve.job.folder import RunFolder
from netcarve.latency import measure
from netcarve.storage.schemas import MODEL

_METADATA = ("classes", "input_shape", "resize", "scores", "pretrained")


def read_description(folder: RunFolder) -> dict[str, Any]:
    return storage.read(folder.model / "model.json", MODEL)


def describe_file(folder: RunFolder, target: Target, entry: dict[str, Any]) -> None:
    storage.write(folder.model / "model.json", MODEL, read_description(folder) | {target.name: entry})


def create_target(folder: RunFolder, target_class: type[Target], calibration: Calibration | None = None) -> Target:
    description = read_description(folder)
    return target_class({key: description[key] for key in _METADATA}, calibration)


def ship(
    folder: RunFolder,
    target: Target,
    model: nn.Module,
    examples: Tensor,
    threads: int,
    seconds: float,
    limit: float | None = None,
) -> float:
    """Write the model, check it on `examples`, and return the file's latency, as `measure.latency_ms` finds it."""
    entry = write_checked(folder.model, target, model, examples)
    call = target.timed_file((folder.model / target.file).read_bytes(), examples.shape[1:], threads)
    latency = measure.latency_ms(call, threads, seconds, limit)
    describe_file(folder, target, entry | {"latency_ms": latency, "threads": threads})
    return latency


def ship_onnx(
    folder: RunFolder, model: nn.Module, examples: Tensor, threads: int, seconds: float, limit: float | None = None
) -> float:
    """Ship model.onnx, as every run does, and return its latency in milliseconds."""
    return ship(folder, create_target(folder, Onnx), model, examples, threads, seconds, limit)
