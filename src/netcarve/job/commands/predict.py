"""netcarve predict: names the class of each picture with a finished run's model."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from netcarve import storage
from netcarve.data import arrays, folders, pictures
from netcarve.data.dataset import Shape
from netcarve.data.decoding import in_parallel
from netcarve.data.pictures import Item
from netcarve.data.tones import Tones
from netcarve.errors import InputError, UnreadablePictures
from netcarve.export.targets.base import ModelFunction
from netcarve.job import resources, shipping
from netcarve.job.folder import RunFolder
from netcarve.job.run import Run
from netcarve.job.settings import Settings
from netcarve.storage.schemas import MODEL
from netcarve.tasks import Classification
from netcarve.tasks.catalogue import TASKS
from netcarve.training import prediction

Picture = Item | Image.Image | np.ndarray  # an array is H x W x C bytes
_ERRORS_SHOWN = 10
_ORIGIN = "the array"


class StoredModel(NamedTuple):
    """What it takes to feed a run's model and to read its outputs."""

    folder: Path
    input_shape: Shape
    resize: str
    tones: Tones
    scores: str
    settings: Settings | None  # None if the run folder was copied without them

    def load(self) -> ModelFunction:
        """Return a new copy of the model, so that `Run.model` stays on its device and in its mode."""
        return shipping.load_shipped(self.folder)

    def outputs(self, network: ModelFunction, batches: Iterable[Tensor], device: str) -> Iterator[Tensor]:
        """Yield the loaded model's outputs for each batch. They are refused unless all are finite."""
        for outputs in prediction.outputs_by_batch(network, batches, device):
            if not outputs.isfinite().all():
                raise InputError(
                    f"The model in {self.folder} gives scores that are not finite, so its weights are damaged. "
                    "Restore that folder from a copy, or train again."
                )
            yield outputs


def open_model(run: Run) -> StoredModel:
    run.require_model()
    folder = RunFolder(run.absolute_path)
    settings = Settings.load(folder.settings) if folder.started else None
    about = storage.read(folder.model / "model.json", MODEL)
    channels, height, width = about["input_shape"]
    rule = about["resize"]
    pixel_range = rule.get("pixel_range")
    tones = Tones(tuple(pixel_range) if pixel_range else None, rule.get("colour_profiles", False))
    return StoredModel(folder.model, (channels, height, width), rule["mode"], tones, about["scores"], settings)


def predict(run: Run, inputs: Any, device: str) -> list[dict[str, Any]]:
    """Return each picture's file, class and probability. Unreadable files are raised once the rest are answered."""
    runtime = resources.choose_runtime(device, False)
    model = open_model(run)
    # Predicting runs none of a user's code, so a task of their own is decoded as plain classes.
    task_class = TASKS.get(model.settings.request.task, Classification) if model.settings else Classification
    task = task_class(run.classes, model.scores)
    size = prediction.batch_size(model.input_shape)
    rows = []
    errors = []
    with runtime.applied(), pictures.decoding():
        all_pictures = list(_pictures_in(inputs, model))
        network = model.load()
        for start in range(0, len(all_pictures), size):
            files, pixels, failures = _read_batch(all_pictures[start : start + size], model, runtime.threads)
            errors += failures
            if not files:
                continue
            (outputs,) = model.outputs(network, [prediction.as_input(np.stack(pixels))], runtime.device)
            for file, answer in zip(files, task.decode(outputs)):
                probability = round(answer.probability, 4)
                rows.append({"file": file, "class": run.classes[answer.label], "probability": probability})
    if errors:
        if len(errors) > _ERRORS_SHOWN:
            errors[_ERRORS_SHOWN:] = [f"and {len(errors) - _ERRORS_SHOWN} more"]
        error = UnreadablePictures(f"{'; '.join(errors)}. Check the path, or convert to JPEG or PNG.")
        error.rows = rows
        raise error
    return rows


def _pictures_in(value: Any, model: StoredModel) -> Iterator[Picture]:
    """Yield the pictures of a path, a Pillow image, an array or a collection of those."""
    if isinstance(value, str | os.PathLike):
        path = Path(os.path.expanduser(value))
        files = folders.picture_files(path) if os.path.isdir(path) else [str(path)]
        if not files:
            raise InputError(f"There are no pictures in {path}. Give picture files, or a folder of them.")
        yield from (Item(name, "") for name in files)
    elif isinstance(value, Image.Image):
        yield value
    elif isinstance(value, Tensor) and value.ndim >= 2:
        tensor = value.float() if value.is_floating_point() else value  # NumPy has no bfloat16
        yield from _as_stack(tensor.numpy(force=True), model.input_shape[0], model.tones)
    elif isinstance(value, np.ndarray) and value.ndim >= 2:
        yield from _as_stack(value, model.input_shape[0], model.tones)
    elif isinstance(value, Iterable) and not isinstance(value, bytes | Mapping | Tensor):
        for item in value:
            yield from _pictures_in(item, model)
    else:
        raise InputError(f"A picture is a path, a Pillow image, an array or a tensor, not a {type(value).__name__}.")


def _as_stack(array: np.ndarray, channels: int, tones: Tones) -> np.ndarray:
    """Return one picture or a stack of them as N x H x W x C bytes. `channels` and `tones` are the model's."""
    is_one = array.ndim == 2
    if array.ndim == 3:
        ends_with_channels = array.shape[2] in (*pictures.MODES, channels)
        is_one = ends_with_channels or (channels > 1 and array.shape[0] in (1, channels))
    if is_one:
        array = array[None]
    arrays.require_pictures(array, "given", _ORIGIN)
    if not len(array):
        return array
    ranges, _ = arrays.find_ranges({"all": array}, "all", _ORIGIN, tones)
    return arrays.as_bytes(arrays.channels_last(array, channels), ranges["all"])


def _read_batch(batch: list[Picture], model: StoredModel, threads: int) -> tuple[list[Any], list[Any], list[str]]:
    """Return the names and the pixels of the pictures that can be read, and an error for each of the others."""

    def read(index: int) -> np.ndarray:
        picture = batch[index]
        if isinstance(picture, np.ndarray):
            return pictures.conform(picture[None], model.input_shape, model.resize)[0]
        return pictures.read(picture, model.input_shape, model.resize, model.tones)

    files = []
    pixels = []
    errors = []
    for picture, outcome in zip(batch, in_parallel(read, len(batch), 1, threads)):
        if not isinstance(outcome, str):
            files.append(picture.name if isinstance(picture, Item) else None)
            pixels.append(outcome)
        elif isinstance(picture, np.ndarray):
            raise InputError(outcome)  # it has the wrong number of channels
        else:
            errors.append(outcome)
    return files, pixels, errors
