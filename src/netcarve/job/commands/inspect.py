"""Facts about data, a run, an architecture or this machine, as plain values."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from netcarve import kernels
from netcarve.data import groups
from netcarve.data.augmentation import survives_mirroring
from netcarve.data.dataset import SPLITS, imbalance
from netcarve.data.pictures import SUFFIXES
from netcarve.data.read_options import Progress, ReadOptions
from netcarve.data.splits import make_splits, relabel
from netcarve.engine import devices
from netcarve.files import read_json, reading
from netcarve.job import resources
from netcarve.job.folder import RunFolder
from netcarve.job.run import Run
from netcarve.job.settings import Settings, versions
from netcarve.limits import Limits
from netcarve.models.catalogue import SPACES, is_code, named, read_architecture, space_called, space_of
from netcarve.models.space import Shapes


def inspect(target: str, group: str | None = None, progress: Progress = ReadOptions.progress) -> dict[str, Any]:
    folder = RunFolder(target)
    if target != "demo" and folder.started:
        if folder.finished:
            return {"kind": "run", "finished": True, **Run(target).result}
        return {"kind": "run", "finished": False, "request": vars(Settings.load(folder.settings).request)}
    is_text = Path(target).suffix.lower() in (".json", ".txt", ".py", ".log") or ".py:" in target
    if (is_text and not os.path.isdir(target) and not _lists_pictures(target)) or (
        not os.path.exists(target) and (named(target) or is_code(target) or "Genotype" in target)
    ):
        return _architecture(target)
    return _data(target, ReadOptions(group=group, progress=progress))


def _lists_pictures(target: str) -> bool:
    with suppress(OSError), open(target, "rb") as file:
        start = file.read(4096).lower().replace(b"\0", b"")
        return target.lower().endswith(".txt") and any(suffix.encode() in start for suffix in SUFFIXES)
    return False


def _architecture(source: str) -> dict[str, Any]:
    """Its cost is for the data that it was found on. For published cells, that is CIFAR-10."""
    found, is_json = read_architecture(source), source.lower().endswith(".json")
    about: Any = read_json(Path(source)) if is_json else {}
    kind = space_called(about["space"]) if isinstance(about.get("space"), str) else space_of(found)
    facts = {"kind": "architecture", "space": kind.info.name, "architecture": dict(found := kind.info.validate(found))}
    if kind.info.name not in SPACES or not (about := about if "input_shape" in about else kind.info.published_for):
        return facts
    with reading(Path(source)):
        space = kind(Shapes(about["input_shape"], about["classes"]), Limits())
        cost = space.cost(found := space.adopt(found))
    facts |= {"architecture": dict(found), **kind.info.spelling(found), **cost._asdict()}
    return facts | {key: about[key] for key in ("input_shape", "classes")}


def _data(target: str, wanted: ReadOptions) -> dict[str, Any]:
    source = resources.load(target, wanted, resources.choose_runtime("cpu", False), None)
    first = source.parts.get("train") or next(iter(source.parts.values()))
    _, height, width, channels = first.images.shape
    if "train" in source.parts:
        data = make_splits(source, 0, wanted.group)
        mirror: bool | None = survives_mirroring(data)
        classes, warnings, splits = (list(data.classes), list(data.warnings), {s: getattr(data, s) for s in SPLITS})
    else:
        classes, warnings, mirror = list(first.names), list(source.warnings), None
        splits = {name: relabel(part, classes, name, warnings) for name, part in source.parts.items()}
    copies = groups.duplicates(source)
    return {
        "kind": "data",
        "layout": source.layout,
        "input_shape": [channels, height, width],
        "classes": classes,
        "samples": {name: len(split) for name, split in splits.items()},
        "counts": {name: np.bincount(split.labels, minlength=len(classes)).tolist() for name, split in splits.items()},
        "set_aside": [name for name in splits if name not in source.parts],
        "sizes": source.sizes,
        "imbalance": round(imbalance(first.labels), 2),
        "mirror": mirror,
        "duplicates": {
            name: [[copy.name for copy in alike] for alike in found]
            for name, found in (
                ("all", copies),
                ("across_splits", groups.across(copies, "split")),
                ("across_classes", groups.across(copies, "label")),
            )
        },
        "unreadable": source.skipped,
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
