"""Using a finished run's model: on labelled data, and on single pictures."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.data import folders, pictures
from netcarve.data.dataset import SPLITS, Shape, Source, Split, Wanted, fingerprint, listing
from netcarve.data.splits import relabel
from netcarve.engine import Accuracy, create_supervised_evaluator
from netcarve.errors import InputError
from netcarve.export import bundle
from netcarve.files import read_json, reading
from netcarve.job import resources
from netcarve.job.folder import RunFolder
from netcarve.job.plans import planner_class
from netcarve.job.run import Run
from netcarve.job.settings import Settings

_VALUES_PER_BATCH = 400_000


def as_input(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).float().div_(255)


def _batch_size(shape: Sequence[int], most: int = 256) -> int:
    return max(1, min(most, _VALUES_PER_BATCH // int(np.prod(shape))))


def measure_accuracy(model: nn.Module, split: Split, device: torch.device, most: int = 256) -> float:
    size = _batch_size(split.store.shape[1:], most)
    parts = (split.take(slice(start, start + size)) for start in range(0, len(split), size))
    evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()}, device)
    return evaluator.run((as_input(part.pixels()), torch.from_numpy(part.labels)) for part in parts).metrics["accuracy"]


def _input_shape(run: Run) -> Shape:
    run.require_model()
    with reading(path := RunFolder(run.path).model / "model.json"):
        channels, height, width = read_json(path, bundle.FORMAT)["input_shape"]
    return channels, height, width


def evaluate(run: Run, data: str, split: str | None, device: str) -> dict[str, Any]:
    """Accuracy on one split. By default: the test split if there is one, else all the pictures."""
    if split not in (None, "all", *SPLITS):
        raise InputError(f"--split is {split!r}, but must be all, {', '.join(SPLITS)}.")
    runtime, shape = resources.choose_runtime(device, False), _input_shape(run)
    source = resources.load(data, Wanted(shape[1:], shape[0]), runtime, None)
    warnings = list(source.warnings)
    splits = _splits(run, source, warnings)
    split = split or ("test" if "test" in splits else "all")
    if split != "all" and split not in splits:
        raise InputError(f"{data} has no {split} split. Use --split all.")
    if not (chosen := [part for name, part in splits.items() if split in ("all", name) and len(part)]):
        theirs = [name for part in source.parts.values() for name in part.names]
        raise InputError(
            f"The data's classes ({listing(theirs)}) are not the model's ({listing(run.classes)}). "
            "Rename them to match."
        )
    with runtime.applied():
        right = sum(
            round(measure_accuracy(run.model, part, torch.device(runtime.device)) * len(part)) for part in chosen
        )
    samples = sum(map(len, chosen))
    return {"accuracy": right / samples, "samples": samples, "split": split, "warnings": warnings}


def _splits(run: Run, source: Source, warnings: list[str]) -> dict[str, Split]:
    """The run's own data is split as it was then, so that pictures it trained on do not pass for new ones."""
    folder = RunFolder(run.path)
    if folder.started:
        settings = Settings.load(folder.settings)
        if settings.data.fingerprint == fingerprint(source):
            data = planner_class(settings.request).split_for(source, settings.request)
            warnings[:] = data.warnings
            return {name: getattr(data, name) for name in SPLITS}
    return {
        name: relabel(_renamed(part, run.classes), run.classes, name, warnings) for name, part in source.parts.items()
    }


def _renamed(part: Any, classes: Sequence[str]) -> Any:
    """Labels that are bare numbers, where the model's classes have names, are positions among those."""
    numbers = [str(index) for index in range(len(classes))]
    if set(part.names) <= set(numbers) and not set(classes) & set(numbers):
        return type(part)(part.images, part.labels, [classes[int(name)] for name in part.names])
    return part


def predict(run: Run, paths: Sequence[str | os.PathLike[str]], device: str) -> Iterator[dict[str, Any]]:
    """For each picture (a folder stands for those in it), its class and probability, or its error."""
    runtime, shape = resources.choose_runtime(device, False), _input_shape(run)
    files: list[Path] = []
    with pictures.quiet_decoders():
        for path in map(Path, paths):
            if not (found := folders.picture_files(path) if os.path.isdir(path) else [path]):
                raise InputError(f"There are no pictures in {path}. Give picture files, or a folder of them.")
            files += found
    are_lengths = read_json(RunFolder(run.path).model / "model.json", bundle.FORMAT).get("scores") == "lengths"
    evaluator = create_supervised_evaluator(
        run.model, device=runtime.device, model_transform=lambda scores: scores if are_lengths else scores.softmax(1)
    )
    for start in range(0, len(files), size := _batch_size(shape)):
        with runtime.applied(), pictures.quiet_decoders():
            images, failed = folders.read_files(files[start : start + size], shape, runtime.threads)
            rows = iter(evaluator.run([(as_input(images), None)]).output[0].cpu() if len(images) else ())
        for index, file in enumerate(files[start : start + size]):
            if index in failed:
                yield {"file": str(file), "error": failed[index]}
            else:
                probability, label = next(rows).max(0)
                yield {"file": str(file), "class": run.classes[label], "probability": round(float(probability), 4)}
