"""netcarve export: writes a finished run's model in a deployment format."""

import dataclasses
import functools
import logging
import math
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from netcarve.data.dataset import Dataset
from netcarve.engine import single_process
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.export.targets.base import ModelFunction, Target, random_pictures
from netcarve.export.targets.c_source import CSource
from netcarve.export.targets.catalogue import device_target, find_target
from netcarve.export.targets.checking import write_checked
from netcarve.export.targets.int8 import Int8
from netcarve.export.targets.litert import LiteRt, LiteRtInt8
from netcarve.export.targets.onnx import Onnx
from netcarve.export.targets.web import Web, add_runtime
from netcarve.files import read_intact
from netcarve.job import device_files, resources, shipping
from netcarve.job.commands.report import write_report
from netcarve.job.folder import RunFolder
from netcarve.job.reopening import own_data
from netcarve.job.request import live_objects
from netcarve.job.run import Run
from netcarve.job.settings import Settings
from netcarve.latency import measure

log = logging.getLogger(__name__)
_TIMING_SECONDS = 0.3
_TURNS = 4  # in which a quantised file and the float one are timed, so that a busy spell falls on both
_TURN_SECONDS = 0.06
_CALIBRATION_PICTURES = 256
_TEST_PICTURES = 10_000


def targets_to_write(format: Any, int8: bool) -> list[type[Target]]:
    """Return the formats that were asked for. ONNX comes before a quantised one, which is compared with it."""
    target = find_target(format)
    target.require_installed()
    if issubclass(target, LiteRt):
        return [LiteRtInt8 if int8 and not target.quantised else target]
    targets: list[type[Target]] = [target, Int8] if int8 else [target]
    if any(target.quantised for target in targets):
        targets.insert(0, Onnx)
    return list(dict.fromkeys(targets))


def export_files(run: Run, targets: list[type[Target]], data: Any, task: Any) -> dict[str, Any]:
    """Write the model in each format, and return model.json. Only a quantised format needs `data` and `task`."""
    folder = RunFolder(run.path)
    run.require_model()
    settings = Settings.load(folder.settings)
    request = dataclasses.replace(settings.request, objects=live_objects(task=task))
    runtime = resources.choose_runtime("cpu", True)
    export = _Export(folder, dataclasses.replace(settings, request=request), run.model, data, runtime)
    with folder.locked("Wait for it."), single_process(), runtime.applied():
        export.write(targets)
        write_report(folder)
    return shipping.read_description(folder)


@dataclasses.dataclass
class _Export:
    folder: RunFolder
    settings: Settings
    model: nn.Module
    given_data: Any
    runtime: Runtime

    @functools.cached_property
    def data(self) -> Dataset:
        return own_data(self.folder, self.settings, self.given_data, self.runtime)

    @property
    def threads(self) -> int:
        return self.settings.request.deployment.threads

    def write(self, targets: list[type[Target]]) -> None:
        kept = {target: self._int8_file_for(target) for target in targets}
        if self.given_data is not None or any(target.quantised and not kept[target] for target in targets):
            _ = self.data  # it is refused before anything is written
        for target in targets:
            if target is Onnx and kept[target]:
                shipping.load_shipped(self.folder.model)  # floats would be slower, so the file stays, if it is intact
            elif issubclass(target, LiteRt):
                self._ship_litert(target, kept[target])
            elif target.quantised:
                self._ship_quantised(target)
            else:
                self._ship(shipping.create_target(self.folder, target), kept[target])
            if target is Web:
                add_runtime(self.folder.model / "web")

    def _int8_file_for(self, target: type[Target]) -> bytes | None:
        """Return the int8 file that a format is to use as it stands: the run's own, or for C any model.tflite."""
        about = shipping.read_description(self.folder)
        is_runs_own = bool(self.settings.request.target and self.settings.int8)
        source: type[Target]
        if target in (Onnx, Web):
            source = Onnx
        elif target is CSource or (target in (LiteRt, LiteRtInt8) and is_runs_own):
            source = LiteRt
        else:
            return None
        if not shipping.is_int8(about, source.name):
            return None
        return read_intact(self.folder.model / source.file, about[source.name].get("sha256"))

    def _ship(self, target: Target, kept: bytes | None) -> None:
        examples = random_pictures(2, self.settings.data.input_shape)
        shipping.ship(self.folder, target, self.model, examples, self.threads, _TIMING_SECONDS, quantised=kept)

    def _ship_litert(self, target_class: type[LiteRt], kept: bytes | None) -> None:
        """Write the file, and describe its accuracy too if the data is at hand."""
        calibration = None
        if kept and target_class is not CSource:
            target_class = device_target(str(self.settings.request.target), int8=True)
            target_class.require_installed()
        elif target_class.quantised and not kept:
            calibration = device_files.calibration(self.data, self.settings, self.model)
        target = shipping.create_target(self.folder, target_class, calibration)
        self._ship(target, kept)
        if calibration and target_class is LiteRtInt8 and self.settings.request.target:
            log.warning("The run's own figures are for model.tflite in floats. Export without --int8 to get that back.")
        with suppress(InputError):
            entry = shipping.read_description(self.folder)[target.name]
            shipping.describe_file(self.folder, target, entry | self._accuracies(target, self.model))

    def _ship_quantised(self, target_class: type[Target]) -> None:
        """Write the file, and describe its accuracy and latency beside those of the ONNX model in floats."""
        shape = self.data.shape
        calibration = shipping.calibration(self.data, self.settings.exported_task, _CALIBRATION_PICTURES)
        target = shipping.create_target(self.folder, target_class, calibration)
        entry = write_checked(self.folder.model, target, self.model, calibration.batches[0])
        float_content = Onnx().write(self.model, shape)
        calls = {
            "float_latency_ms": Onnx().timed_file(float_content, shape, self.threads),
            "latency_ms": target.timed_file((self.folder.model / target.file).read_bytes(), shape, self.threads),
        }
        for _ in range(_TURNS):
            for key, call in calls.items():
                entry[key] = min(entry.get(key, math.inf), measure.latency(call, self.threads, _TURN_SECONDS).best)
        accuracies = self._accuracies(target, Onnx().load(float_content, torch.get_num_threads()))
        shipping.describe_file(self.folder, target, entry | {"threads": self.threads} | accuracies)

    def _accuracies(self, target: Target, in_floats: ModelFunction) -> dict[str, Any]:
        held_out = ["test"] if self.settings.joins_validation else ["test", "validation"]
        split_name = next(name for name in (*held_out, "train") if len(getattr(self.data, name)))
        split = getattr(self.data, split_name).some(_TEST_PICTURES)
        task = self.settings.exported_task
        loaded = target.load((self.folder.model / target.file).read_bytes(), torch.get_num_threads())
        return {
            "accuracy": shipping.accuracy(task, split, loaded),
            "float_accuracy": shipping.accuracy(task, split, in_floats),
            "split": split_name,
            "samples": len(split),
        }
