"""Finds the near-duplicates of a whole data set, once: the result stays in the cache, and a run keeps its own."""

import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from netcarve.data import cache, linking, stores
from netcarve.data.dataset import Copies, Part, Source, Split, fingerprint, joined
from netcarve.data.groups import exact_copies, stated_groups
from netcarve.data.near_duplicates import search
from netcarve.data.read_options import Progress
from netcarve.errors import InputError, StorageError, short_cause
from netcarve.files import NPZ_DAMAGE, atomic

FORMAT = 1  # of groups.npz
# Roboflow calls every augmented copy of cat.jpg cat_jpg.rf.HASH.jpg. Some are changed beyond recognition.
_EXPORTED_COPY = re.compile(r"(.+)\.rf\.[0-9A-Za-z]{16,}\.\w+")


def find_copies(source: Source, is_thorough: bool, progress: Progress) -> Copies:
    """Search the training pictures, and then the others. What is found among the first owes nothing to the second."""
    parts = list(source.ordered_parts.values())
    known = _known_groups(parts)
    side = detail_side(source)
    key = (search.VERSION, fingerprint(source), stores.digest(known), side, is_thorough)
    with cache.entry("near-duplicates", *key) as folder:
        with suppress(InputError):
            return read_copies(folder / "groups.npz", len(known))
        pictures = _all_pictures(parts)
        count = len(parts[0].labels)
        training = search_pictures(pictures.take(slice(count)), known[:count], 0, side, is_thorough, progress)
        known = linking.combined(known, training.groups)
        others = search_pictures(pictures, known, count, side, is_thorough, progress)
        copies = Copies(training.groups, others.groups, round(training.missed + others.missed))
        with suppress(StorageError):
            write_copies(folder / "groups.npz", copies, {})
        return copies


def detail_side(source: Source) -> float:
    """Return the side of a square with as many pixels as a picture has, at the input size or at its own if less."""
    _, height, width, _ = next(iter(source.parts.values())).images.shape
    if min(height, width) < search.LEAST_SIDE:
        return min(height, width)
    return math.sqrt(min(height * width, math.prod(source.sizes.get("median", (height, width)))))


def search_pictures(
    pictures: Split, groups: np.ndarray, first_query: int, side: float, is_thorough: bool, progress: Progress
) -> search.Outcome:
    """Run `search.find_groups`, unless the pictures are too small or there is nothing to look for."""
    if side < search.LEAST_SIDE or first_query == len(pictures):
        return search.Outcome(groups, 0)
    if pictures.values is not None:  # the search keeps within a class, but copies may lie in different strata
        pictures = replace(pictures, labels=np.zeros_like(pictures.labels))
    return search.find_groups(pictures, groups, first_query, side, is_thorough, progress)


def _known_groups(parts: list[Part]) -> np.ndarray:
    """Return the groups of equal pictures, and of those in one split that an exporter has named as copies."""
    keys = []
    for number, part in enumerate(parts):
        for name, label in zip(part.files or [""] * len(part.labels), part.labels.tolist()):
            exported = _EXPORTED_COPY.fullmatch(os.path.basename(name))
            keys.append((number, label, exported[1]) if exported else None)
    return linking.combined(exact_copies(parts), linking.by_key(keys))


def _all_pictures(parts: list[Part]) -> Split:
    """Join the parts under one numbering of their classes."""
    numbers: dict[str, int] = {}
    splits = []
    for part in parts:
        labels = np.array([numbers.setdefault(name, len(numbers)) for name in part.names])[part.labels]
        splits.append(Split(part.images, np.arange(len(labels)), labels, values=part.values))
    return joined(*splits)


def pinned(found: Copies | None, source: Source, group: str | None) -> Copies:
    """Return groups by which the data is split as now, at whatever shape it is decoded."""
    if found and found.stated is not None:
        return found
    stated = stated_groups([source.parts["train"]], group)
    return replace(found or Copies(stated, exact_copies(source.ordered_parts.values()), 0), stated=stated)


def write_copies(path: Path, copies: Copies, digests: Mapping[str, np.ndarray]) -> None:
    """Store the groups, and by the name of a split the hashes of its pictures."""
    with atomic(path) as file:
        arrays = {"format": FORMAT, **vars(copies), **{f"{name}_digests": some for name, some in digests.items()}}
        np.savez(file, **{name: array for name, array in arrays.items() if array is not None})


def read_copies(path: Path, pictures: int) -> Copies:
    """Return the stored groups of a data set with so many pictures."""
    in_training, overall, missed = read_arrays(path, "in_training", "overall", "missed")
    with np.load(path, allow_pickle=False) as stored:
        has_stated = "stated" in stored
    stated = read_arrays(path, "stated") if has_stated else []
    if overall.shape != (pictures,) or not all(map(_are_groups, (in_training, overall, *stated))):
        raise InputError(f"{path} is damaged, or from other data. Restore it from a copy.")
    return Copies(in_training, overall, int(missed), *stated)


def _are_groups(array: np.ndarray) -> bool:
    return array.ndim == 1 and array.dtype == np.int64 and np.array_equal(array, linking.by_value(array))


def read_arrays(path: Path, *names: str) -> list[np.ndarray]:
    """Return some arrays of a file of groups. The zip format's checksums guard them."""
    try:
        with np.load(path, allow_pickle=False) as stored:
            stored_format, *arrays = (stored[name] for name in ("format", *names))
    except NPZ_DAMAGE as error:
        raise InputError(f"{path} cannot be read ({short_cause(error)}). Restore it from a copy.") from error
    if not np.array_equal(stored_format, FORMAT):
        raise InputError(f"{path} has format {stored_format}, and this netcarve reads up to {FORMAT}. Upgrade it.")
    return arrays
