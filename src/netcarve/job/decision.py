"""How a finished model's scores become answers: its temperature, and any rules that `netcarve calibrate` has added.

They are the "decision" of model.json, and of each ONNX file's metadata. `export/predict.py` applies them.
"""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from netcarve import storage
from netcarve.export.targets.c_source import CSource
from netcarve.export.targets.checking import write_files
from netcarve.export.targets.int8 import Int8
from netcarve.export.targets.onnx import Onnx, with_metadata
from netcarve.export.targets.web import Web
from netcarve.files import checksum, read_intact
from netcarve.job import shipping
from netcarve.job.folder import RunFolder
from netcarve.storage.schemas import MODEL
from netcarve.tasks import Classification, Regression
from netcarve.tasks.base import BuiltInTask

MOST_FITTED_OUTPUTS = 1_000_000
_TEMPERATURES = np.geomspace(0.1, 5, 80)
_AFTER_SMOOTHING = 0.7  # the usual temperature of a model that was trained with label smoothing
_SPREAD = 0.25  # of the logarithm of the temperature, from one model to another


def fit_temperature(task: BuiltInTask, outputs: Tensor, labels: np.ndarray, is_smoothed: bool) -> float | None:
    """Return the likeliest temperature for held-out outputs (Guo et al., 2017), or None for a regression.

    It has a log-normal prior, since a few pictures that are all answered rightly would ask for a temperature of 0.
    """
    if isinstance(task, Regression):
        return None
    stride = math.ceil(outputs.numel() / MOST_FITTED_OUTPUTS) or 1
    outputs, targets = outputs[::stride].float().nan_to_num(), torch.from_numpy(labels[::stride])
    logits = outputs.clamp(min=1e-9).log() if task.scores == "lengths" else outputs
    has_classes = isinstance(task, Classification)
    loss: Any = F.cross_entropy if has_classes else F.binary_cross_entropy_with_logits
    usual = _AFTER_SMOOTHING if is_smoothed and has_classes else 1.0

    def surprise(temperature: float) -> float:
        of_labels = float(loss(logits / temperature, targets, reduction="sum"))
        return of_labels + (math.log(temperature / usual) / _SPREAD) ** 2 / 2

    return round(float(min(_TEMPERATURES, key=surprise)), 3)


def with_temperature(task: Any, temperature: float | None) -> Any:
    task = copy.copy(task)
    task.temperature = temperature
    return task


def write_decision(folder: RunFolder, decision: dict[str, Any]) -> None:
    """Store it in model.json and in the ONNX files, and renew the scripts and the sources that obey it."""
    path = folder.model / "model.json"
    description = shipping.read_description(folder) | {"decision": decision}
    metadata = shipping.metadata_in(description)
    contents = {}
    for target in (target_class(metadata) for target_class in (Onnx, Int8, Web, CSource)):
        if description.get(target.name) and (folder.model / target.file).exists():
            content = read_intact(folder.model / target.file, description[target.name].get("sha256"))
            contents[target] = with_metadata(content, metadata) if isinstance(target, Onnx) else content
    # The checksums are taken out first, so that no moment has a file that seems damaged.
    storage.write(path, MODEL, description | {t.name: description[t.name] | {"sha256": None} for t in contents})
    for target, content in contents.items():
        write_files(folder.model, target, content, description[target.name])
        description[target.name] |= {"bytes": len(content), "sha256": checksum(content)}
    storage.write(path, MODEL, description)
