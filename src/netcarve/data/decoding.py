"""From lists of labelled picture files to pixels. Each file is decoded once, and again only if it changes."""

import collections
import json
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from netcarve.data import cache, pictures, stores
from netcarve.data.dataset import Part, Source, sample_positions
from netcarve.data.names import natural_order
from netcarve.data.read_options import DataPreview, ReadOptions
from netcarve.data.stores import Mapped
from netcarve.errors import InputError
from netcarve.files import atomic

_TASK_BYTES, _TASK_ITEMS = 1_000_000, 32


@dataclass(frozen=True, slots=True)
class Item:
    """A labelled picture file."""

    name: str  # as messages give it
    label: str
    group: str | None = None

    def open(self) -> BinaryIO:
        return open(self.name, "rb")

    def stamp(self) -> object:
        return cache.stamp(Path(self.name))


class _Rows(NamedTuple):
    """One row for each item that could be read."""

    store: stores.Store
    digests: np.ndarray
    failed: dict[int, str]  # why not, by the item's position


def in_parallel(work: Callable[[int], Any], count: int, each: int, threads: int) -> Iterator[Any]:
    """`work` of 0, 1, 2..., in order, with few results of `each` bytes waiting. An InputError is given as its text."""

    def attempt(index: int) -> Any:
        try:
            return work(index)
        except InputError as error:
            return str(error)

    size = max(1, min(_TASK_ITEMS, _TASK_BYTES // each, count // threads))
    pool, waiting = ThreadPoolExecutor(threads), collections.deque[Any]()
    try:
        for start in range(0, count, size):
            waiting.append(pool.submit(lambda some: [*map(attempt, some)], range(count)[start : start + size]))
            if len(waiting) > 2 * threads:
                yield from waiting.popleft().result()
        for task in waiting:
            yield from task.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _stored(folder: Path, shape: tuple[int, ...], dtype: type) -> tuple[np.ndarray, _Rows]:
    """The keys and the rows that an entry has. One that is torn has none."""
    with (
        suppress(OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile),
        np.load(folder / "index.npz") as index,
    ):
        failed = dict(json.loads(index["failed"].tobytes()))
        with (folder / f"{stores.digest(index['keys'])}.rows").open("rb") as file:
            return index["keys"], _Rows(Mapped(file, (len(index["digests"]), *shape), dtype), index["digests"], failed)
    return np.zeros(0, np.int64), _Rows(np.zeros((0, *shape), dtype), np.zeros(0, np.int64), {})


def _remembered(
    key: tuple,
    items: Sequence[Item],
    keys: np.ndarray,
    make: Callable[[Item], Any],
    row: np.ndarray,
    threads: int,
    progress: Callable[[float], None],
) -> _Rows:
    """`make` of each item, in the form of `row`. `keys` stand for the items as they are now."""
    with cache.entry(*key) as folder:
        old_keys, old = _stored(folder, row.shape, row.dtype.type)
        if np.array_equal(old_keys, keys):
            return old
        cache.require_space(folder, len(items) * row.nbytes)
        known = {key: place for place, key in enumerate(np.delete(old_keys, list(old.failed)).tolist())}
        failed, digests = {}, []

        def one(index: int) -> np.ndarray:
            place = known.get(int(keys[index]))
            return np.ascontiguousarray(
                make(items[index]) if place is None else old.store[place : place + 1], row.dtype
            )

        with atomic(path := folder / f"{stores.digest(keys)}.rows") as file:
            for index, made in enumerate(in_parallel(one, len(items), row.nbytes, threads)):
                if isinstance(made, str):
                    failed[index] = made
                else:
                    file.write(made.data)
                    digests.append(stores.digest(made))
                progress((index + 1) / len(items))
        with atomic(folder / "index.npz") as file:
            reasons = np.frombuffer(json.dumps(list(failed.items())).encode(), np.uint8)
            np.savez(file, keys=keys, digests=np.array(digests, np.int64), failed=reasons)
        for earlier in set(folder.glob("*.rows")) - {path}:
            with suppress(OSError):  # Windows keeps a file that is mapped
                earlier.unlink()
        return _stored(folder, row.shape, row.dtype.type)[1]._replace(failed=failed)


def decode(
    layout: str,
    origin: Path,
    found: Mapping[str, Sequence[Item]],
    wanted: ReadOptions,
    warnings: list[str],
    classes: Sequence[str] = (),
) -> Source:
    """`classes` is their order, if the data states one."""
    found = {split: items for split, items in found.items() if items}
    keys = {
        split: np.fromiter((stores.digest(ascii((item.name, item.stamp())).encode()) for item in items), np.int64)
        for split, items in found.items()
    }

    def rows(split: str, doing: str, make: Callable[[Item], Any], row: np.ndarray, *how: object) -> _Rows:
        def progress(fraction: float) -> None:
            wanted.progress(f"{doing} {len(found[split]):,} {split} pictures", fraction)

        key = (str(origin), split, *how)
        return _remembered(key, found[split], keys[split], make, row, wanted.threads, progress)

    first = "train" if "train" in found else max(found, key=lambda split: len(found[split]))
    wanted.require_few(count := len({item.label for item in found[first]}))
    with pictures.decoding():
        survey = rows(first, "measuring", pictures.peek, np.zeros(3, np.int32))
        if not len(shapes := survey.store[:]):
            raise InputError(f"No picture can be read: {survey.failed[0]}. Convert them to JPEG or PNG.")

        def sample(side: int) -> np.ndarray:
            some = [found[first][index] for index in sample_positions(len(found[first]), DataPreview.SAMPLE)]
            made = in_parallel(lambda i: pictures.read(some[i], (3, side, side)), len(some), 1, wanted.threads)
            return np.array([pixels for pixels in made if not isinstance(pixels, str)])

        shape = wanted.shape_for(glance := DataPreview.of(shapes, count, sample))
        in_memory = wanted.has_room(sum(map(len, found.values())) * math.prod(shape))
        parts, problems = {}, list[str]()
        for split, items in found.items():
            row, how = np.zeros((*shape[1:], shape[0]), np.uint8), (shape, wanted.resize, pictures.DECODER)
            done = rows(split, "decoding", lambda item: pictures.read(item, shape, wanted.resize), row, *how)
            problems += done.failed.values()
            if kept := [item for index, item in enumerate(items) if index not in done.failed]:
                parts[split] = _part(kept, done.store[:] if in_memory else done.store, done.digests, classes)
    warnings += skipping(problems)
    if not parts:
        raise InputError(f"{warnings[-1]} None is left: convert them to JPEG or PNG.")
    return Source(layout, parts, warnings, glance.sizes, problems)


def skipping(problems: Sequence[str]) -> list[str]:
    """The warning, if any."""
    more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
    return [f"Unreadable pictures skipped: {len(problems)}. {'; '.join(problems[:5])}{more}."] * bool(problems)


def _part(items: Sequence[Item], images: stores.Store, digests: np.ndarray, classes: Sequence[str]) -> Part:
    names = list(dict.fromkeys([*classes, *natural_order({item.label for item in items})]))
    number = {name: index for index, name in enumerate(names)}
    labels, groups = np.array([number[item.label] for item in items]), [item.group for item in items]
    grouped = any(group is not None for group in groups)
    return Part(images, labels, names, [item.name for item in items], groups if grouped else None, digests)
