"""The .tflite file of a run: its quantisation-aware training, and its measurement beside the network in floats."""

from dataclasses import replace
from typing import Any

from torch import nn

from netcarve.data.dataset import Dataset
from netcarve.errors import NetcarveError
from netcarve.export.targets.base import Calibration
from netcarve.export.targets.catalogue import device_target
from netcarve.export.targets.int8 import Int8Twin
from netcarve.export.targets.litert import LiteRtInt8
from netcarve.job import shipping
from netcarve.job.folder import RunFolder
from netcarve.job.settings import Settings
from netcarve.latency.measure import Latency
from netcarve.limits import Footprint
from netcarve.space import cost
from netcarve.training import quantising
from netcarve.training.clock import Budget, Stopwatch

_CALIBRATION_PICTURES = 128
_TRAINING_SHARE = 0.05  # of a run's time
_MOST_SECONDS = 60
_TRAINING_MACS = 1.5e11  # of all the pictures that are trained on, where no clock says when to stop
_FEWEST_STEPS, _MOST_STEPS = 30, 300
_BATCH = 16
_CHECKED_BATCHES = 4
_FIXED_SECONDS = 2
_TWIN_SLOWNESS = 3


def testing_slowness(settings: Settings) -> float:
    """Return how many times as long a run's model takes to test, for its target."""
    return _TWIN_SLOWNESS if settings.request.target and settings.int8 else 1


def _training_seconds(settings: Settings) -> float | None:
    return min(_TRAINING_SHARE * settings.seconds, _MOST_SECONDS) if settings.seconds and settings.int8 else None


def extra_seconds(settings: Settings) -> float:
    """Return how much longer the export of a timed run takes for its target."""
    return _FIXED_SECONDS + (_training_seconds(settings) or 0) if settings.request.target else 0


def calibration(data: Dataset, settings: Settings, model: nn.Module, seconds: float | None = None) -> Calibration:
    """Return a calibration that also trains the quantised network: for `seconds`, or for steps that suit its size."""
    plain = shipping.calibration(data, settings.exported_task, _CALIBRATION_PICTURES)
    recipe = replace(settings.recipe, batch_size=min(_BATCH, settings.memory.micro_batch, len(data.train)))

    def train(student: nn.Module, teacher: nn.Module) -> None:
        affordable = _TRAINING_MACS / (recipe.batch_size * cost(model, data.shape).macs)
        clock = Budget(Stopwatch(), min(max(round(affordable), _FEWEST_STEPS), _MOST_STEPS), seconds)
        checks = plain.batches[:_CHECKED_BATCHES]
        quantising.train_quantised(student, teacher, data.train, recipe, clock, checks)

    return plain._replace(train=train)


def ship_for_target(
    folder: RunFolder, settings: Settings, data: Dataset, model: nn.Module, seconds: float
) -> tuple[Latency, dict[str, Any]]:
    """Write model.tflite, and a model.onnx that rounds as it does. Return its latency, and more for result.json."""
    request = settings.request
    threads = request.deployment.threads
    assert request.target
    target_class = device_target(request.target, bool(settings.int8))
    pictures = calibration(data, settings, model, _training_seconds(settings))
    examples = pictures.batches[0]
    target = shipping.create_target(folder, target_class, pictures)
    latency = shipping.ship(folder, target, model, examples, threads, seconds, request.max_latency)
    if isinstance(target, LiteRtInt8):
        shipping.ship(folder, shipping.create_target(folder, Int8Twin), target.twin, examples, threads, 0)
    else:
        shipping.ship_onnx(folder, model, examples, threads, 0)

    entry = shipping.read_description(folder)[target.name]
    facts = {"target": request.target, "flash_bytes": entry["bytes"]}
    if settings.limits.is_micro:
        measured = Footprint(entry["arena_bytes"], entry["bytes"])
        if settings.limits.fraction_used(measured._asdict()) > 1:
            raise NetcarveError(f"The model takes {measured}, over the limit of {settings.limits}. This is a bug.")
        facts["ram_bytes"] = measured.ram
    return latency, facts
