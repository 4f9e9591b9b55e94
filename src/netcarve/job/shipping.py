"""Adds a file in a deployment format to a run's model folder, and describes it in model.json."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netcarve import storage
from netcarve.data.dataset import Dataset, Split
from netcarve.errors import InputError, short_cause
from netcarve.export.bundle import load_model
from netcarve.export.targets.base import Calibration, ModelFunction, Target
from netcarve.export.targets.checking import write_checked
from netcarve.export.targets.int8 import Int8Model
from netcarve.export.targets.onnx import Onnx, as_feed, open_session, with_features
from netcarve.files import read_intact
from netcarve.job.figures import Answers
from netcarve.job.folder import RunFolder
from netcarve.latency import measure
from netcarve.latency.measure import Latency
from netcarve.storage.schemas import MODEL
from netcarve.tasks import Task
from netcarve.training.prediction import as_input, input_batches, outputs_by_batch

_CALIBRATION_BATCH = 8
_VALIDATION_PICTURES = 1000
_METADATA = ("classes", "input_shape", "resize", "scores", "pretrained", "decision")


def read_description(folder: RunFolder) -> dict[str, Any]:
    return storage.read(folder.model / "model.json", MODEL)


def describe_file(folder: RunFolder, target: Target, entry: dict[str, Any]) -> None:
    storage.write(folder.model / "model.json", MODEL, read_description(folder) | {target.name: entry})


def create_target(folder: RunFolder, target_class: type[Target], calibration: Calibration | None = None) -> Target:
    return target_class(metadata_in(read_description(folder)), calibration)


def metadata_in(description: dict[str, Any]) -> dict[str, Any]:
    """Return the part of model.json that an exported file should hold too."""
    return {key: description[key] for key in _METADATA if key in description}


def ship(
    folder: RunFolder,
    target: Target,
    model: nn.Module,
    examples: Tensor,
    threads: int,
    seconds: float,
    limit: float | None = None,
    quantised: bytes | None = None,
) -> Latency:
    """Write the model as `write_checked` does, and return the file's latency, as `measure.latency` finds it."""
    entry = write_checked(folder.model, target, model, examples, quantised)
    call = target.timed_file((folder.model / target.file).read_bytes(), examples.shape[1:], threads)
    latency = measure.latency(call, threads, seconds, limit)
    entry |= {"latency_ms": latency.best, "typical_latency_ms": latency.typical, "threads": threads}
    describe_file(folder, target, entry)
    return latency


def ship_onnx(
    folder: RunFolder,
    model: nn.Module,
    examples: Tensor,
    threads: int,
    seconds: float,
    limit: float | None = None,
    calibration: Calibration | None = None,
) -> Latency:
    """Ship model.onnx, as every run does. With a `calibration` it is in int8."""
    target = create_target(folder, Int8Model if calibration else Onnx, calibration)
    return ship(folder, target, model, examples, threads, seconds, limit)


def is_int8(description: dict[str, Any], name: str = Onnx.name) -> bool:
    """Return whether model.onnx, or the file of another name, is quantised, given the content of model.json."""
    return (description.get(name) or {}).get("precision") == "int8"


def load_shipped(model_folder: Path) -> ModelFunction:
    """Return the model whose answers count: model.onnx if that is in int8, and else the network that it equals."""
    description = storage.read(model_folder / "model.json", MODEL)
    if is_int8(description):
        path = model_folder / Onnx.file
        content = read_intact(path, description[Onnx.name].get("sha256"))
        try:
            return Onnx().load(content, torch.get_num_threads())
        except Exception as error:  # the runtime's errors share no class
            raise InputError(f"{path} cannot be loaded ({short_cause(error)}). Restore it from a copy.") from error
    return load_model(model_folder)


def load_with_features(model_folder: Path) -> ModelFunction:
    """Return model.onnx as a function whose outputs are the scores and then what its head has read."""
    entry = storage.read(model_folder / "model.json", MODEL).get(Onnx.name)
    if not entry:
        raise InputError(f"--unknown needs a model.onnx, and {model_folder} has none. Write it with netcarve export.")
    content = with_features(read_intact(model_folder / Onnx.file, entry.get("sha256")))
    session = open_session(content, torch.get_num_threads(), keep_memory=False)
    return lambda x: torch.from_numpy(np.concatenate(session.run(None, as_feed(x)), 1))


def calibration(data: Dataset, task: Task, count: int) -> Calibration:
    """Return what a quantised format needs, with `count` training pictures to calibrate on."""
    pixels = data.train.some(count).pixels()
    batches = np.array_split(pixels, math.ceil(len(pixels) / _CALIBRATION_BATCH))
    score = functools.partial(accuracy, task, data.validation_or_train.some(_VALIDATION_PICTURES))
    return Calibration([as_input(batch) for batch in batches], score)


def accuracy(task: Task, split: Split, model: ModelFunction) -> float:
    return Answers(task, outputs_by_batch(model, input_batches(split))).metrics(split)["accuracy"]
