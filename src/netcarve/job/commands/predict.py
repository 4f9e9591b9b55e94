"""netcarve predict: gives each picture its class, tags or numbers, by a finished run's model."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from netcarve.data import arrays, folders, pictures
from netcarve.data.decoding import in_parallel
from netcarve.data.pictures import Item
from netcarve.data.read_options import Progress
from netcarve.data.tones import Tones
from netcarve.errors import InputError, UnreadablePictures
from netcarve.export.predict import draw_heat_map, heat_map, heat_map_path
from netcarve.files import write_bytes
from netcarve.job import resources
from netcarve.job.run import Run
from netcarve.job.stored_model import StoredModel, open_model
from netcarve.tasks import Regression
from netcarve.training import prediction

Picture = Item | Image.Image | np.ndarray  # an array is H x W x C bytes
_ERRORS_SHOWN = 10
_ORIGIN = "the array"


def predict(
    run: Run, inputs: Any, device: str, top: int | None, explain: Path | None, progress: Progress
) -> list[dict[str, Any]]:
    """Return a row for each picture. Unreadable files are raised once the rest are answered."""
    runtime = resources.choose_runtime(device, False)
    model = open_model(run)
    if top and isinstance(model.task, Regression):
        raise InputError(f"--top ranks classes or tags, and the model of {run.path} gives numbers. Leave it out.")
    decider = model.decider()
    size = prediction.batch_size(model.input_shape)
    rows: list[dict[str, Any]] = []
    errors = []
    taken: set[str] = set()
    with runtime.applied(), pictures.decoding():
        all_pictures = list(_pictures_in(inputs, model))
        outputs_of = model.as_function_of_arrays(model.load_to_decide(), runtime.device)
        for start in range(0, len(all_pictures), size):
            files, pixels, failures = _read_batch(all_pictures[start : start + size], model, runtime.threads)
            errors += failures
            if not files:
                continue
            batch = prediction.as_input(np.stack(pixels)).numpy()
            for file, x, answer in zip(files, batch, decider.rows(outputs_of(batch), top)):
                if explain:
                    progress("drawing heat maps", len(rows) / len(all_pictures))
                    answer["heat_map"] = str(heat_map_path(explain, file, taken))
                    _save(draw_heat_map(x, heat_map(x, outputs_of, decider)), Path(answer["heat_map"]))
                rows.append({"file": file, **answer})
    if errors:
        if len(errors) > _ERRORS_SHOWN:
            errors[_ERRORS_SHOWN:] = [f"and {len(errors) - _ERRORS_SHOWN} more"]
        error = UnreadablePictures(f"{'; '.join(errors)}. Check the path, or convert to JPEG or PNG.")
        error.rows = rows
        raise error
    return rows


def _save(picture: Image.Image, path: Path) -> None:
    content = io.BytesIO()
    picture.save(content, "png")
    write_bytes(path, content.getvalue())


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
