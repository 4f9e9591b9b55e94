"""netcarve inspect: facts about data, a run or an architecture, as plain values."""

import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from netcarve.data import groups
from netcarve.data.augmentation import survives_mirroring
from netcarve.data.copies import find_copies
from netcarve.data.dataset import CLASSES, MULTILABEL, SPLITS, Split, imbalance
from netcarve.data.description import describe, describe_pixels
from netcarve.data.names import split_in
from netcarve.data.read_options import ReadOptions
from netcarve.data.splits import make_splits, relabel
from netcarve.data.table_search import speaks_of_pictures
from netcarve.errors import InputError
from netcarve.files import read_json, reading
from netcarve.job import resources
from netcarve.job.folder import RunFolder
from netcarve.job.run import Run
from netcarve.job.settings import Settings
from netcarve.limits import Limits
from netcarve.models.catalogue import SPACES, from_code, named, read_architecture, space_called, space_of
from netcarve.models.darts.genotype import Genotype
from netcarve.models.space import Shapes
from netcarve.space import Architecture
from netcarve.storage.schemas import FoundOn


def inspect(target: Any, options: ReadOptions, seed: int, near_duplicates: bool | None) -> dict[str, Any]:
    """Return the facts about `target`. Their "kind" says what it is: "data", "run" or "architecture"."""
    if isinstance(target, Run):
        return {"kind": "run", "finished": True, **target.result}
    if isinstance(target, Architecture | Genotype):
        return _inspect_architecture(target)
    if isinstance(target, str | os.PathLike):
        folder = RunFolder(target)
        if target != "demo" and folder.started:
            if folder.finished:
                return inspect(Run(target), options, seed, near_duplicates)
            return {"kind": "run", "finished": False, "request": vars(Settings.load(folder.settings).request)}
        if _names_architecture(os.fspath(target)):
            try:
                return _inspect_architecture(os.fspath(target))
            except InputError:
                if not (os.path.isfile(target) and split_in(Path(target).stem)):  # train.txt is rather a list of data
                    raise
    return _inspect_data(target, options, seed, near_duplicates)


def _names_architecture(target: str) -> bool:
    if os.path.isdir(target):
        return False
    if Path(target).suffix.lower() in (".json", ".txt", ".py", ".log") or ".py:" in target:
        return not (target.lower().endswith((".txt", ".json")) and speaks_of_pictures(Path(target)))
    return not os.path.exists(target) and bool(named(target) or from_code(target) or "Genotype" in target)


def _inspect_architecture(source: Any) -> dict[str, Any]:
    """Describe an architecture, with its cost on the data that it was found on: CIFAR-10, for published cells."""
    choices = read_architecture(source)
    is_json = isinstance(source, str) and source.lower().endswith(".json")
    about: Any = read_json(Path(os.path.expanduser(source))) if is_json else {}
    space_class = space_called(about["space"]) if isinstance(about.get("space"), str) else space_of(choices)
    choices = space_class.info.validate(choices)
    facts = {"kind": "architecture", "space": space_class.info.name, "architecture": dict(choices)}
    if "input_shape" not in about:
        about = space_class.info.published_for
    if space_class.info.name not in SPACES or not about:
        return facts
    # Some spaces count by running a network. On the meta device that takes no memory, however large the sizes are.
    with reading(Path(str(source))), torch.device("meta"):
        found_on = msgspec.convert(about, FoundOn)
        space = space_class(Shapes(found_on.input_shape, found_on.classes), Limits())
        choices = space.adopt(choices)
        cost = space.cost(choices)
    facts |= {"architecture": dict(choices), **space_class.info.spelling(choices), **cost._asdict()}
    return facts | {key: about[key] for key in ("input_shape", "classes")}


def _inspect_data(target: Any, options: ReadOptions, seed: int, near_duplicates: bool | None) -> dict[str, Any]:
    runtime = resources.choose_runtime("cpu", False)
    source = resources.load(target, options, runtime, None)
    first = source.parts.get("train") or next(iter(source.parts.values()))
    _, height, width, channels = first.images.shape
    mirror = found = None
    if "train" in source.parts:
        if near_duplicates is not False:
            found = find_copies(source, bool(near_duplicates), options.progress)
        data = make_splits(source, seed, options.group, copies=found)
        mirror = survives_mirroring(data)
        classes = list(data.classes)
        warnings = list(data.warnings)
        splits = {name: getattr(data, name) for name in SPLITS}
        description = describe(source, data, seed)
    else:
        classes = list(source.outputs or first.names)
        warnings = list(source.warnings)
        splits = {name: relabel(source, name, classes, warnings) for name in source.parts}
        description = [("labels", source.labels_from or source.layout), *describe_pixels(source)]
    near = groups.members(source, found.overall) if found else []
    copies = groups.duplicates(source)
    duplicates = {
        "all": copies,
        "across_splits": groups.across(copies, "split"),
        "across_classes": groups.across(copies, "label"),
    }
    return {
        "kind": "data",
        "layout": source.layout,
        "task": source.label_kind,
        "input_shape": [channels, height, width],
        "classes": classes,
        "samples": {name: len(split) for name, split in splits.items()},
        "counts": {name: _counts(split, classes, source.label_kind) for name, split in splits.items()},
        "set_aside": [name for name in splits if name not in source.parts],
        "sizes": source.sizes,
        "imbalance": None if source.outputs else round(imbalance(first.labels), 2),
        "mirror": mirror,
        "duplicates": _names(duplicates),
        "near_duplicates": _names({"all": near, "across_splits": groups.across(near, "split")}),
        "colour_modes": source.colour_modes,
        "pixel_range": source.tones.range and list(source.tones.range),
        "description": dict(description),
        "unreadable": source.skipped,
        "warnings": warnings,
    }


def _counts(split: Split, classes: list[str], kind: str) -> list[int]:
    """Count the pictures that have each class, tag or number."""
    if kind == CLASSES:
        return np.bincount(split.labels, minlength=len(classes)).tolist()
    return split.targets.sum(0).astype(int).tolist() if kind == MULTILABEL else [len(split)] * len(classes)


def _names(kinds: dict[str, list[list[groups.Copy]]]) -> dict[str, list[list[str]]]:
    return {kind: [[copy.name for copy in alike] for alike in sets] for kind, sets in kinds.items()}
