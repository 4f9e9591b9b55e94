"""Using a finished run's model: on labelled data, and on single pictures."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from netcarve import storage
from netcarve.data import folders, pictures
from netcarve.data.dataset import SPLITS, Shape, Source, Split, fingerprint
from netcarve.data.decoding import Item, in_parallel
from netcarve.data.names import listing
from netcarve.data.read_options import Progress, ReadOptions
from netcarve.data.splits import relabel
from netcarve.engine import create_supervised_evaluator, single_process
from netcarve.errors import InputError
from netcarve.job import resources
from netcarve.job.accuracy import answers, as_input, batch_size, figures, tally
from netcarve.job.folder import RunFolder
from netcarve.job.plans import planner_class
from netcarve.job.run import Run
from netcarve.job.settings import Settings
from netcarve.storage.schemas import MODEL


def _description(run: Run) -> tuple[Shape, str, str]:
    """The model's input shape, how a picture is resized to that, and what its scores are."""
    run.require_model()
    about = storage.read(RunFolder(run.path).model / "model.json", MODEL)
    channels, height, width = about["input_shape"]
    return (channels, height, width), about["resize"]["mode"], about["scores"]


def evaluate(
    run: Run, data: str, split: str | None, device: str, progress: Progress = ReadOptions.progress
) -> dict[str, Any]:
    """Accuracy on one split. By default: the test split if there is one, else all the pictures."""
    if split not in (None, "all", *SPLITS):
        raise InputError(f"--split is {split!r}, but must be all, {', '.join(SPLITS)}.")
    runtime, (shape, resize, _), folder = (
        resources.choose_runtime(device, False),
        _description(run),
        RunFolder(run.path),
    )
    settings = Settings.load(folder.settings) if folder.started else None
    wanted = ReadOptions(shape[1:], shape[0], resize, settings.request.group if settings else None, progress=progress)
    source = resources.load(data, wanted, runtime, None)
    warnings = list(source.warnings)
    splits = _splits(run, settings, source, warnings)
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
        counts = np.sum(
            [tally(answers(run.model, part, torch.device(runtime.device)), part.labels) for part in chosen], 0
        )
    return {
        **figures(counts),
        "classes": run.classes,
        "samples": sum(map(len, chosen)),
        "split": split,
        "warnings": warnings,
    }


def _splits(run: Run, settings: Settings | None, source: Source, warnings: list[str]) -> dict[str, Split]:
    """The run's own data is split as it was then, so that pictures it trained on do not pass for new ones."""
    if settings and settings.data.fingerprint == fingerprint(source):
        data = planner_class(settings.request).split_for(source, settings.request)
        warnings[:] = data.warnings
        return {name: getattr(data, name) for name in SPLITS}
    return {
        name: relabel(_renamed(part, run.classes, warnings), run.classes, name, warnings)
        for name, part in source.parts.items()
    }


def _renamed(part: Any, classes: Sequence[str], warnings: list[str]) -> Any:
    """Labels that are bare numbers, where the model's classes have names, are positions among those."""
    numbers = [str(index) for index in range(len(classes))]
    if set(part.names) <= set(numbers) and not set(classes) & set(numbers):
        warnings.append(f"The labels are numbers, and are taken as places among the classes: 0 is {classes[0]!r}.")
        return type(part)(part.images, part.labels, [classes[int(name)] for name in part.names])
    return part


def predict(run: Run, paths: Sequence[str | os.PathLike[str]], device: str) -> Iterator[dict[str, Any]]:
    """For each picture (a folder stands for those in it), its class and probability, or its error."""
    runtime, (shape, resize, scores) = resources.choose_runtime(device, False), _description(run)
    files: list[Item] = []
    with pictures.decoding():
        for path in map(Path, paths):
            if not (found := folders.picture_files(path) if os.path.isdir(path) else [str(path)]):
                raise InputError(f"There are no pictures in {path}. Give picture files, or a folder of them.")
            files += (Item(name, "") for name in found)
    evaluator = create_supervised_evaluator(
        run.model, device=runtime.device, model_transform=lambda y: y if scores == "lengths" else y.softmax(1)
    )

    def read(some: list[Item]) -> list[np.ndarray | str]:
        return list(in_parallel(lambda i: pictures.read(some[i], shape, resize), len(some), 1, runtime.threads))

    for start in range(0, len(files), size := batch_size(shape)):
        with runtime.applied(), pictures.decoding(), single_process():
            batch = read(files[start : start + size])
            images = [made for made in batch if not isinstance(made, str)]
            rows = iter(evaluator.run([(as_input(np.stack(images)), None)]).output[0].cpu() if images else ())
        for file, made in zip(files[start : start + size], batch):
            if isinstance(made, str):
                yield {"file": file.name, "error": made}
            else:
                probability, label = next(rows).max(0)
                yield {"file": file.name, "class": run.classes[label], "probability": round(float(probability), 4)}
