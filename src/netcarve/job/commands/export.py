"""netcarve export: writes a finished run's model in a deployment format."""

import dataclasses
import math
from typing import Any

import torch
from torch import nn

from netcarve.data.dataset import Dataset
from netcarve.engine import single_process
from netcarve.export.targets.base import Target, random_pictures
from netcarve.export.targets.catalogue import find_target
from netcarve.export.targets.checking import write_checked
from netcarve.export.targets.int8 import Int8
from netcarve.export.targets.onnx import Onnx
from netcarve.job import resources, shipping
from netcarve.job.commands.report import write_report
from netcarve.job.folder import RunFolder
from netcarve.job.reopening import own_data
from netcarve.job.request import live_objects
from netcarve.job.run import Run
from netcarve.job.settings import Settings
from netcarve.latency import measure

_TIMING_SECONDS = 0.3
_TURNS = 4  # in which a quantised file and the float one are timed, so that a busy spell falls on both
_TURN_SECONDS = 0.06
_CALIBRATION_PICTURES = 256
_TEST_PICTURES = 10_000


def targets_to_write(format: Any, int8: bool) -> list[type[Target]]:
    """Return the formats that were asked for. ONNX comes before a quantised one, which is compared with it."""
    targets = [find_target(format)]
    if int8:
        targets.append(Int8)
    if any(target.quantised for target in targets):
        targets.insert(0, Onnx)
    return list(dict.fromkeys(targets))


def export_files(run: Run, targets: list[type[Target]], data: Any, task: Any) -> dict[str, Any]:
    """Write the model in each format, and return model.json. Only a quantised format needs `data` and `task`."""
    model = run.model
    folder = RunFolder(run.path)
    settings = Settings.load(folder.settings)
    request = dataclasses.replace(settings.request, objects=live_objects(task=task))
    settings = dataclasses.replace(settings, request=request)
    runtime = resources.choose_runtime("cpu", True)
    threads = settings.request.deployment.threads
    examples = random_pictures(2, settings.data.input_shape)
    with folder.locked("Wait for it."), single_process(), runtime.applied():
        needs_data = any(target.quantised for target in targets)
        dataset = own_data(folder, settings, data, runtime) if needs_data else None
        for target in targets:
            if target.quantised:
                assert dataset
                _ship_quantised(folder, target, model, dataset, settings, threads)
            elif target is Onnx and shipping.is_int8(shipping.read_description(folder)):
                shipping.load_shipped(folder.model)  # floats would be slower, so the file stays, if it is intact
            else:
                shipping.ship(folder, shipping.create_target(folder, target), model, examples, threads, _TIMING_SECONDS)
        write_report(folder)
    return shipping.read_description(folder)


def _ship_quantised(
    folder: RunFolder, target_class: type[Target], model: nn.Module, data: Dataset, settings: Settings, threads: int
) -> None:
    """Write the file, and describe its accuracy and latency beside those of the ONNX model in floats."""
    task = settings.exported_task
    calibration = shipping.calibration(data, task, _CALIBRATION_PICTURES)
    target = shipping.create_target(folder, target_class, calibration)
    entry = write_checked(folder.model, target, model, calibration.batches[0])
    content = (folder.model / target.file).read_bytes()
    float_content = Onnx().write(model, data.shape)

    calls = {
        "float_latency_ms": Onnx().timed_file(float_content, data.shape, threads),
        "latency_ms": target.timed_file(content, data.shape, threads),
    }
    for _ in range(_TURNS):
        for key, call in calls.items():
            entry[key] = min(entry.get(key, math.inf), measure.latency(call, threads, _TURN_SECONDS).best)

    held_out = ["test"] if settings.joins_validation else ["test", "validation"]
    split_name = next(name for name in (*held_out, "train") if len(getattr(data, name)))
    split = getattr(data, split_name).some(_TEST_PICTURES)
    cores = torch.get_num_threads()
    entry |= {
        "threads": threads,
        "accuracy": shipping.accuracy(task, split, target.load(content, cores)),
        "float_accuracy": shipping.accuracy(task, split, Onnx().load(float_content, cores)),
        "split": split_name,
        "samples": len(split),
    }
    shipping.describe_file(folder, target, entry)
