"""Reads data that is given from Python: arrays, tensors, and anything like a torch Dataset."""

import math
import os
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image

from netcarve.data import arrays, pictures, stores, targets, tones
from netcarve.data.dataset import MULTILABEL, Part, Shape, Source
from netcarve.data.decoding import skipped_warning
from netcarve.data.names import SPLIT_NAMES, listing, plain_name
from netcarve.data.pictures import Item
from netcarve.data.read_options import DataPreview, Progress, ReadOptions
from netcarve.data.tables import LABEL_COLUMNS
from netcarve.data.tones import Range, Tones
from netcarve.errors import InputError
from netcarve.own_code import blamed

_ORIGIN = "the given data"
_PICTURE_KEYS = ("image", "img", "pixelvalues", "x", "input")
_HELP = "Give (pictures, labels), a Dataset of such pairs, or a dict from 'train', 'validation' and 'test' to either."


def _array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()
    return np.asarray(value)


def _label_array(labels: Any, options: ReadOptions) -> np.ndarray:
    if isinstance(labels, list | tuple):
        labels = list(map(_array, labels))
        if any(label.ndim == 1 and label.dtype.kind == "U" for label in labels) and {x.size for x in labels} != {1}:
            if options.label_kind != MULTILABEL:
                raise InputError(f'The labels of {_ORIGIN} are lists. Give each picture one, or add task="multilabel".')
            labels = [targets.as_label(sorted(map(str, label.ravel()))) for label in labels]  # lists of tags
    array = _array(labels)
    return array.astype(str) if array.dtype == object else array


def _is_pair(data: Any) -> bool:
    """Return whether the data is (all the pictures, all the labels)."""
    return isinstance(data, tuple | list) and len(data) == 2 and all(hasattr(part, "__len__") for part in data)


def read_object(data: Any, options: ReadOptions) -> Source:
    splits = data if isinstance(data, Mapping) else {"train": data}
    if unknown := [str(key) for key in splits if str(key).lower() not in SPLIT_NAMES]:
        raise InputError(f"The data has the keys {listing(unknown)}, which are not splits. {_HELP}")
    splits = {SPLIT_NAMES[key.lower()]: value for key, value in splits.items()}
    with blamed("Reading the data"):
        if all(_is_pair(pair) and hasattr(pair[0], "shape") for pair in splits.values()):
            pairs = {split: (_array(x), _label_array(y, options)) for split, (x, y) in splits.items()}
            return arrays.to_source("arrays", pairs, None, options, _ORIGIN, any_range=True)
        datasets = {split: _as_dataset(split, value) for split, value in splits.items()}
        with pictures.decoding():
            return _read_datasets(datasets, options)


def _as_dataset(split: str, data: Any) -> Any:
    """Return samples that can be gone through more than once."""
    if _is_pair(data):
        if len(data[0]) != len(data[1]):
            raise InputError(f"The {split} split has {len(data[0])} pictures and {len(data[1])} labels. {_HELP}")
        return list(zip(*data))
    return list(data) if isinstance(data, Iterator) else data


@contextmanager
def _repeatable() -> Iterator[None]:
    """Seed every generator, so that random transforms give the same pictures in every process and on resuming."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _samples(dataset: Any, progress: Progress, activity: str) -> Iterator[tuple[Any, Any]]:
    """Yield each picture as an `Item`, a Pillow image or an H x W x C array, with its label."""
    if isinstance(dataset, torch.utils.data.DataLoader):
        raise InputError("The data is a DataLoader. Give its dataset instead: netcarve makes the batches.")
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    samples = dataset
    if is_indexed and not isinstance(dataset, torch.utils.data.IterableDataset):
        samples = (dataset[index] for index in range(len(dataset)))
    elif not isinstance(dataset, Iterable):
        raise InputError(f"The data is a {type(dataset).__name__}. {_HELP}")
    with _repeatable():
        for count, sample in enumerate(samples):
            if hasattr(dataset, "__len__"):
                progress(activity, min(1, count / max(1, len(dataset))))
            if isinstance(sample, Mapping):
                fields = {plain_name(str(key)): value for key, value in sample.items()}
                picture_keys = [key for key in _PICTURE_KEYS if key in fields]
                label_keys = [key for key in (*LABEL_COLUMNS, "y") if key in fields]
                sample = [fields[keys[0]] for keys in (picture_keys, label_keys) if keys]
            if not isinstance(sample, tuple | list) or len(sample) < 2:
                raise InputError(f"A sample of the data is not a picture with a label. {_HELP}")
            picture = sample[0]
            if isinstance(picture, str | os.PathLike):
                picture = Item(os.fspath(picture), "")
            elif not isinstance(picture, Image.Image):
                batch = _array(picture)[None]
                arrays.require_pictures(batch, "given", _ORIGIN)
                picture = arrays.channels_last(batch)[0]
            yield picture, sample[1]


def _class_names(dataset: Any) -> list[str] | None:
    """Return the names of the classes, from where torchvision or Hugging Face keeps them."""
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    features = getattr(dataset, "features", None)
    stated = getattr(features.get("label"), "names", None) if isinstance(features, Mapping) else None
    names = stated or getattr(dataset, "classes", None)
    is_relabelled = getattr(dataset, "target_transform", None) is not None
    return list(map(str, names)) if isinstance(names, list | tuple) and not is_relabelled else None


class _Survey:
    """A first pass over a Dataset, which finds the sizes, the labels and the range of the values."""

    def __init__(self, dataset: Any, progress: Progress) -> None:
        self.dataset = dataset
        self.progress = progress
        self.shapes: list[Shape] = []
        self.labels: list[np.ndarray] = []
        self.unreadable: dict[str, str] = {}  # the cause, by the file's name
        deep_extremes = []  # of files and Pillow images
        extremes = None
        for picture, label in _samples(dataset, progress, "the first of two passes over the data"):
            if isinstance(picture, np.ndarray):
                earlier = picture if extremes is None else extremes
                extremes = np.array([min(picture.min(), earlier.min()), max(picture.max(), earlier.max())])
                shape = (picture.shape[2], picture.shape[0], picture.shape[1])
            else:
                try:
                    facts = pictures.survey(picture)
                    if isinstance(picture, Item):  # a whole header may come before damaged pixels
                        pictures.read(picture, (1, 1, 1))
                except InputError as error:
                    self.unreadable[getattr(picture, "name", "")] = str(error)
                    continue
                shape = tuple(facts["shape"].tolist())
                deep_extremes.append(facts["extremes"])
            self.shapes.append(shape)
            self.labels.append(_array(label))
        self.extremes = np.zeros(1, np.uint8) if extremes is None else extremes
        self.own_range = tones.find_range(np.reshape(deep_extremes, (-1, 4))) or arrays.own_range(self.extremes)

    def pixels(self, array_range: Range, rule: Tones, shape: Shape, resize: str) -> Iterator[np.ndarray]:
        """Go through the Dataset again, and yield each readable picture as 1 x H x W x C bytes."""
        for picture, _ in _samples(self.dataset, self.progress, "the second pass over the data"):
            if isinstance(picture, np.ndarray):
                yield pictures.conform(arrays.as_bytes(picture[None], array_range), shape, resize)
            elif not (isinstance(picture, Item) and picture.name in self.unreadable):
                yield pictures.read(picture, shape, resize, rule)[None]


def _read_datasets(datasets: Mapping[str, Any], options: ReadOptions) -> Source:
    first = "train" if "train" in datasets else next(iter(datasets), "")
    surveys = {split: _Survey(dataset, options.progress) for split, dataset in datasets.items()}
    unreadable = {name: cause for survey in surveys.values() for name, cause in survey.unreadable.items()}
    warnings = [skipped_warning(list(unreadable.values()))] if unreadable else []
    surveys = {split: survey for split, survey in surveys.items() if survey.shapes}
    if first not in surveys:
        raise InputError(" ".join(["The data holds no pictures.", *warnings, _HELP]))
    extremes = {split: survey.extremes for split, survey in surveys.items()}
    rule = options.tones or Tones(surveys[first].own_range, converts_profiles=True)
    ranges, range_warnings = arrays.find_ranges(extremes, first, _ORIGIN, rule, any_range=True)
    encoded = {}
    for split, survey in surveys.items():
        names = _class_names(datasets[split]) or _class_names(datasets[first])
        encoded[split] = arrays.encode_labels(_label_array(survey.labels, options), names, _ORIGIN, options)
    classes = arrays.count_outputs(*encoded[first], options)
    preview = DataPreview.of(np.array(surveys[first].shapes), classes)
    shape = options.shape_for(preview)
    in_memory = options.has_room(sum(len(survey.shapes) for survey in surveys.values()) * math.prod(shape))
    parts = {}
    for split, survey in surveys.items():
        chunks = survey.pixels(ranges[split], rule, shape, options.resize)
        store = stores.collect(chunks, (len(survey.shapes), *shape[1:], shape[0]), in_memory)
        parts[split] = Part(store, *encoded[split])
    return Source("a Dataset", parts, warnings + range_warnings, preview.sizes, tones=rule)
