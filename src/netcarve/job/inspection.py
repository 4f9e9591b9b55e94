"""Facts about data, a run, an architecture or this machine, as plain values."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from netcarve import kernels
from netcarve.data.dataset import SPLITS, Wanted
from netcarve.data.sources import KNOWN
from netcarve.data.splits import make_splits, relabel
from netcarve.engine import devices
from netcarve.files import read_json, reading
from netcarve.job import resources
from netcarve.job.folder import RunFolder
from netcarve.job.request import read_architecture
from netcarve.job.run import Run
from netcarve.job.settings import Settings, versions
from netcarve.models.scaling import Task
from netcarve.space import architecture


def inspect(target: str) -> dict[str, Any]:
    folder = RunFolder(target)
    if target not in KNOWN and folder.started:
        if folder.finished:
            return {"kind": "run", "finished": True, **Run(target).result}
        return {"kind": "run", "finished": False, "request": vars(Settings.load(folder.settings).request)}
    if os.path.isfile(target) and target.lower().endswith(".json"):
        return _architecture(Path(target))
    return _data(target)


def _architecture(path: Path) -> dict[str, Any]:
    network, stored = read_architecture(path), read_json(path, architecture.FORMAT)
    facts = {"kind": "architecture", "architecture": dict(network)}
    if "input_shape" not in stored:
        return facts
    with reading(path):
        cost = Task(stored["input_shape"], stored["classes"]).cost(network)
    return facts | {"input_shape": stored["input_shape"], **cost._asdict()}


def _data(target: str) -> dict[str, Any]:
    source = resources.load(target, Wanted(), resources.choose_runtime("cpu", False), None)
    first = source.parts.get("train") or next(iter(source.parts.values()))
    _, height, width, channels = first.images.shape
    if "train" in source.parts:
        data = make_splits(source, seed=0)
        classes, warnings, splits = (list(data.classes), list(data.warnings), {s: getattr(data, s) for s in SPLITS})
    else:
        classes, warnings = list(first.names), list(source.warnings)
        splits = {name: relabel(part, classes, name, warnings) for name, part in source.parts.items()}
    return {
        "kind": "data",
        "layout": source.layout,
        "input_shape": [channels, height, width],
        "classes": classes,
        "samples": {name: len(split) for name, split in splits.items()},
        "counts": {name: np.bincount(split.labels, minlength=len(classes)).tolist() for name, split in splits.items()},
        "set_aside": [name for name in splits if name not in source.parts],
        "warnings": warnings,
    }


def examine_machine() -> dict[str, Any]:
    probes = [devices.probe(device) for device in devices.present()]
    problems = [f"{probe.device} {probe.problem}." for probe in probes if probe.problem]
    return {
        "versions": versions(),
        "devices": [
            {"device": str(p.device), "name": p.name, "free_bytes": p.free, "bfloat16": devices.has_bfloat16(p.device)}
            for p in probes
        ],
        "auto_device": str(devices.usable("auto")[0].device),
        "cuda_build": torch.version.cuda,
        "kernels": kernels.describe(),
        "problems": problems + [problem for problem in [devices.driver_problem()] if problem],
    }
