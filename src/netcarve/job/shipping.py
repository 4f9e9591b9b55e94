"""The further forms of a run's model: ONNX, int8, and other points of its front."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netcarve import storage
from netcarve.data.dataset import Dataset, Split
from netcarve.data.sources import locate
from netcarve.errors import InputError
from netcarve.export import int8, onnx_file
from netcarve.files import write_bytes
from netcarve.job.accuracy import as_input, batch_size
from netcarve.job.folder import RunFolder
from netcarve.job.reopening import place_of
from netcarve.job.request import Request, live_objects, make_budget
from netcarve.job.settings import Settings
from netcarve.latency import timing
from netcarve.latency.measure import Deployment
from netcarve.models.catalogue import space_called
from netcarve.storage.schemas import MODEL

_METADATA = ("classes", "input_shape", "resize", "scores", "pretrained")
_CALIBRATION, _TESTED = 256, 10_000
_BEARABLE_LOSS = 0.02  # of accuracy, by quantising


def _description(folder: RunFolder) -> dict[str, Any]:
    return storage.read(folder.model / "model.json", MODEL)


def _note(folder: RunFolder, **parts: Any) -> None:
    storage.write(folder.model / "model.json", MODEL, _description(folder) | parts)


def _latency(model: bytes, threads: int, seconds: float, limit: float | None = None) -> float:
    return Deployment(threads=threads).latency_ms(timing.one_picture(model, threads), seconds, limit)


def ship_onnx(
    folder: RunFolder, model: nn.Module, examples: Tensor, threads: int, seconds: float, limit: float | None = None
) -> float:
    """Gives the file's latency."""
    about = {key: _description(folder)[key] for key in _METADATA}
    facts = onnx_file.export_onnx(folder.model, model, examples, about)
    latency = _latency((folder.model / facts["file"]).read_bytes(), threads, seconds, limit)
    _note(folder, onnx=facts | {"latency_ms": latency, "threads": threads})
    return latency


def _answers(model: bytes, split: Split, threads: int) -> np.ndarray:
    run, size = onnx_file.scores_of(model, threads), batch_size(split.store.shape[1:])
    parts = (split.take(slice(start, start + size)) for start in range(0, len(split), size))
    return np.concatenate([run(as_input(part.pixels()).numpy()).argmax(1) for part in parts])


def ship_int8(folder: RunFolder, model: nn.Module, data: Dataset, threads: int) -> None:
    """Calibrated on training pictures. If that costs too much on the validation split, only convolutions are tried."""
    whole, some, cores = (
        (folder.model / "model.onnx").read_bytes(),
        data.train.some(_CALIBRATION),
        torch.get_num_threads(),
    )
    batches = [as_input(pixels).numpy() for pixels in np.array_split(some.pixels(), math.ceil(len(some) / 8))]
    judged = (data.validation if len(data.validation) else data.train).some(1000)

    def accuracy(file: bytes, split: Split) -> float:
        return float((_answers(file, split, cores) == split.labels).mean())

    made = int8.quantised(whole, batches)
    if (first := accuracy(made, judged)) < accuracy(whole, judged) - _BEARABLE_LOSS:
        milder = int8.quantised(whole, batches, convolutions_only=True)
        made = milder if accuracy(milder, judged) > first else made
    made = onnx_file.with_metadata(made, {key: _description(folder)[key] for key in _METADATA})
    difference = onnx_file.difference(made, model, torch.from_numpy(batches[0]))

    name = "test" if len(data.test) else "validation" if len(data.validation) else "train"
    split = getattr(data, name).some(_TESTED)
    rounds = [[_latency(file, threads, 0.06) for file in (whole, made)] for _ in range(4)]  # in turns, to compare them
    facts: dict[str, Any] = {"file": "model.int8.onnx", "bytes": len(made), "difference": float(f"{difference:.2g}")}
    facts |= dict(zip(("float_latency_ms", "latency_ms"), map(min, zip(*rounds))), threads=threads)
    facts |= {
        "accuracy": accuracy(made, split),
        "float_accuracy": accuracy(whole, split),
        "split": name,
        "samples": len(split),
    }
    write_bytes(folder.model / facts["file"], made)
    _note(folder, int8=facts)


def point_of(result: dict[str, Any], pick: Any, folder: RunFolder) -> dict[str, Any]:
    points = {str(point["id"]): point for point in result["front"]}
    if not points:
        raise InputError(
            f"{folder} has no front: its method ({result['method']}) scores no candidates. Leave --pick out, or search "
            "with the default method."
        )
    if str(pick) not in points:
        raise InputError(f"The front of {folder} has no point {pick}. Give one of {', '.join(points)}.")
    return points[str(pick)]


def request_for(
    point: dict[str, Any], folder: RunFolder, data: Any, space: Any, device: Any, time: Any, epochs: Any
) -> Request:
    """By default it gets the budget that the winner had after the search."""
    settings = Settings.load(folder.settings)
    asked, kind, left = settings.request, space_called(settings.space), 1 - settings.options.get("share", 0.1)
    if time is None and epochs is None:
        left = left or 1
        time, epochs = (
            (max(10, round(left * settings.seconds)), None)
            if settings.seconds
            else (None, math.ceil(left * (asked.epochs or 1)))
        )
    options = (
        {} if kind.info.scales else {k: v for k, v in settings.space_options.items() if k not in kind.info.for_search}
    )
    return dataclasses.replace(
        asked,
        **make_budget(time, epochs),
        data=locate(place_of(folder, asked, data)),
        objects=live_objects(data=data, space=space),
        device=str(device or asked.device),
        devices=None if device else asked.devices,
        arch=point["architecture"],
        method="train",
        space=settings.space,
        searcher=None,
        options=options,
        image_size=settings.data.input_shape[1:],
        pretrained=settings.pretrained and settings.pretrained["source"],  # type: ignore[arg-type]
        parent=str(folder.path.absolute()),
        pick=point["id"],
    )
