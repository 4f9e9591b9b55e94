"""Data that is given from Python: arrays, tensors, and anything like a torch Dataset."""

import itertools
import os
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image

from netcarve.data import arrays, pictures, stores
from netcarve.data.dataset import Part, Shape, Source
from netcarve.data.decoding import Item, skipping
from netcarve.data.names import SPLIT_NAMES, listing
from netcarve.data.read_options import DataPreview, ReadOptions
from netcarve.data.tables import LABEL_COLUMNS, plain_name
from netcarve.errors import InputError
from netcarve.own_code import blamed

_ORIGIN = "the given data"
_HELP = "Give (pictures, labels), a Dataset of such pairs, or a dict from 'train', 'validation' and 'test' to either."


def _array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()
    return np.asarray(value)


def _label_array(labels: Any) -> np.ndarray:
    found = _array([*map(_array, labels)] if isinstance(labels, list | tuple) else labels)
    return found.astype(str) if found.dtype == object else found


def _is_pair(data: Any) -> bool:
    """Of all the pictures and all the labels."""
    return isinstance(data, tuple | list) and len(data) == 2 and all(hasattr(part, "__len__") for part in data)


def read_object(data: Any, wanted: ReadOptions) -> Source:
    given = data if isinstance(data, Mapping) else {"train": data}
    if odd := [str(key) for key in given if str(key).lower() not in SPLIT_NAMES]:
        raise InputError(f"The data has the keys {listing(odd)}, which are not splits. {_HELP}")
    splits, warnings = {SPLIT_NAMES[key.lower()]: value for key, value in given.items()}, list[str]()
    with blamed("Reading the data"):
        if all(_is_pair(pair) and hasattr(pair[0], "shape") for pair in splits.values()):
            pairs = {split: (_array(x), _label_array(y)) for split, (x, y) in splits.items()}
            return arrays.to_source("arrays", pairs, None, wanted, _ORIGIN, any_range=True)
        for split, value in splits.items():
            if _is_pair(value) and len(value[0]) != len(value[1]):
                raise InputError(f"The {split} split has {len(value[0])} pictures and {len(value[1])} labels. {_HELP}")
        sets = {
            s: list(zip(*v)) if _is_pair(v) else list(v) if isinstance(v, Iterator) else v for s, v in splits.items()
        }
        with pictures.decoding():
            return _read_sets(sets, wanted, warnings)


@contextmanager
def _repeatable() -> Iterator[None]:
    """Random transforms must give the same pictures in every process, and when a run resumes."""
    before = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        try:
            yield
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])


def _samples(dataset: Any) -> Iterator[tuple[Any, Any]]:
    """Each picture as an `Item`, a Pillow image or an H x W x C array, with its label."""
    indexed = (
        hasattr(dataset, "__len__")
        and hasattr(dataset, "__getitem__")
        and not isinstance(dataset, torch.utils.data.IterableDataset)
    )
    if isinstance(dataset, torch.utils.data.DataLoader):
        raise InputError("The data is a DataLoader. Give its dataset instead: netcarve makes the batches.")
    if not (indexed or isinstance(dataset, Iterable)):
        raise InputError(f"The data is a {type(dataset).__name__}. {_HELP}")
    with _repeatable():
        for sample in (dataset[index] for index in range(len(dataset))) if indexed else dataset:
            if isinstance(sample, Mapping):
                plain = {plain_name(str(key)): value for key, value in sample.items()}
                keys = (("image", "img", "pixelvalues", "x", "input"), (*LABEL_COLUMNS, "y"))
                sample = [plain[key] for names in keys for key in [name for name in names if name in plain][:1]]
            if not isinstance(sample, tuple | list) or len(sample) < 2:
                raise InputError(f"A sample of the data is not a picture with a label. {_HELP}")
            picture = sample[0]
            if isinstance(picture, str | os.PathLike):
                picture = Item(os.fspath(picture), "")
            elif not isinstance(picture, Image.Image):
                arrays.require_pictures(picture := _array(picture)[None], "given", _ORIGIN)
                picture = arrays.channels_last(picture)[0]
            yield picture, sample[1]


def _class_names(dataset: Any) -> list[str] | None:
    """As torchvision and Hugging Face keep them."""
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    features = getattr(dataset, "features", None)
    stated = getattr(features.get("label"), "names", None) if isinstance(features, Mapping) else None
    names = stated or getattr(dataset, "classes", None)
    is_changed = getattr(dataset, "target_transform", None) is not None
    return [*map(str, names)] if isinstance(names, list | tuple) and not is_changed else None


def _read_sets(sets: Mapping[str, Any], wanted: ReadOptions, warnings: list[str]) -> Source:
    """One pass finds the sizes, the labels and the range of the values, and a second keeps the pictures."""
    shapes: dict[str, list[Shape]] = {}
    labels: dict[str, list[Any]] = {}
    ends: dict[str, np.ndarray] = {}
    unreadable: dict[str, str] = {}
    first = "train" if "train" in sets else next(iter(sets), "")

    def readable(split: str) -> Iterator[tuple[Any, Any]]:
        return (
            pair for pair in _samples(sets[split]) if not (isinstance(pair[0], Item) and pair[0].name in unreadable)
        )

    for split, dataset in sets.items():
        for picture, label in _samples(dataset):
            if isinstance(picture, np.ndarray):
                both = (picture, ends.get(split, picture))
                ends[split] = np.array([min(x.min() for x in both), max(x.max() for x in both)])
                shape = (picture.shape[2], *picture.shape[:2])
            else:
                try:
                    shape, _ = pictures.peek(picture), isinstance(picture, Item) and pictures.read(picture, (1, 1, 1))
                except InputError as error:
                    unreadable[getattr(picture, "name", "")] = str(error)
                    continue
            shapes.setdefault(split, []).append(shape)
            labels.setdefault(split, []).append(_array(label))
    warnings += skipping(list(unreadable.values()))
    if first not in shapes:
        raise InputError(" ".join(["The data holds no pictures.", *warnings, _HELP]))
    scales = arrays.scales_of(
        {split: ends.get(split, np.zeros(1, np.uint8)) for split in shapes}, first, _ORIGIN, warnings
    )

    def pixels(split: str, shape: Shape, resize: str) -> Iterator[np.ndarray]:
        for picture, _ in readable(split):
            if isinstance(picture, np.ndarray):
                yield pictures.conform(scales[split].bytes(picture[None]), shape, resize)
            else:
                yield pictures.read(picture, shape, resize)[None]

    def sample(side: int) -> np.ndarray:
        return np.concatenate([*itertools.islice(pixels(first, (3, side, side), "stretch"), DataPreview.SAMPLE)])

    codes = {
        split: arrays.numbered(_label_array(found), _class_names(sets[split]) or _class_names(sets[first]), _ORIGIN)
        for split, found in labels.items()
    }
    wanted.require_few(classes := len(np.unique(codes[first][0])))
    shape = wanted.shape_for(glance := DataPreview.of(np.array(shapes[first]), classes, sample))
    in_memory, parts = wanted.has_room(sum(map(len, shapes.values())) * int(np.prod(shape))), {}
    for split, found in shapes.items():
        made = pixels(split, shape, wanted.resize)
        parts[split] = Part(stores.collect(made, (len(found), *shape[1:], shape[0]), in_memory), *codes[split])
    return Source("a Dataset", parts, warnings, glance.sizes)
