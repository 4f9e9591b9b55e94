"""Decodes lists of labelled picture files. Each file is decoded once, and again only if it changes."""

import collections
import json
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netcarve.data import cache, pictures, stores
from netcarve.data.dataset import Part, Shape, Source
from netcarve.data.names import natural_order
from netcarve.data.pictures import Item
from netcarve.data.read_options import DataPreview, ReadOptions
from netcarve.data.stores import Mapped
from netcarve.errors import InputError
from netcarve.files import atomic

_TASK_BYTES, _TASK_ITEMS = 1_000_000, 32


class _Rows(NamedTuple):
    """One row for each item that could be read."""

    store: stores.Store
    digests: np.ndarray
    failed: dict[int, str]  # why each other item could not, by its position


def in_parallel(work: Callable[[int], Any], count: int, result_bytes: int, threads: int) -> Iterator[Any]:
    """Yield work(0), work(1)... in order, with few results waiting. An InputError is yielded as its text."""

    def attempt(index: int) -> Any:
        try:
            return work(index)
        except InputError as error:
            return str(error)

    size = max(1, min(_TASK_ITEMS, _TASK_BYTES // result_bytes, count // threads))
    pool = ThreadPoolExecutor(threads)
    waiting: collections.deque[Future] = collections.deque()
    try:
        for start in range(0, count, size):
            waiting.append(pool.submit(lambda indices: list(map(attempt, indices)), range(count)[start : start + size]))
            if len(waiting) > 2 * threads:
                yield from waiting.popleft().result()
        for task in waiting:
            yield from task.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _load_entry(folder: Path, like: np.ndarray) -> tuple[np.ndarray, _Rows]:
    """Return the keys and the rows of a cache entry. One that is missing or torn has none."""
    damage = (OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile)
    with suppress(*damage), np.load(folder / "index.npz") as index:
        failed = dict(json.loads(index["failed"].tobytes()))
        with (folder / f"{stores.digest(index['keys'])}.rows").open("rb") as file:
            store = Mapped(file, (len(index["digests"]), *like.shape), like.dtype)
            return index["keys"], _Rows(store, index["digests"], failed)
    return np.zeros(0, np.int64), _Rows(np.zeros((0, *like.shape), like.dtype), np.zeros(0, np.int64), {})


class _CachedSplit:
    """The files of one split. What is computed from a file stays in the cache until the file changes."""

    def __init__(self, origin: Path, name: str, items: Sequence[Item], options: ReadOptions) -> None:
        self.origin, self.name = origin, name
        self.items, self.options = items, options
        self.keys = np.fromiter((stores.digest(ascii((item.name, item.stamp())).encode()) for item in items), np.int64)

    def measure(self) -> _Rows:
        return self._map("measuring", pictures.peek, np.zeros(3, np.int32))

    def decode(self, shape: Shape) -> _Rows:
        resize = self.options.resize
        like = np.zeros((*shape[1:], shape[0]), np.uint8)
        settings = (shape, resize, pictures.DECODER)
        return self._map("decoding", lambda item: pictures.read(item, shape, resize), like, settings)

    def _map(self, activity: str, compute: Callable[[Item], Any], like: np.ndarray, settings: tuple = ()) -> _Rows:
        """Return `compute` of each item, with the shape and type of `like`. `settings` name the cache entry."""
        count = len(self.items)
        with cache.entry(str(self.origin), self.name, *settings) as folder:
            old_keys, old = _load_entry(folder, like)
            if np.array_equal(old_keys, self.keys):
                return old
            cache.require_space(folder, count * like.nbytes)
            old_rows = {key: row for row, key in enumerate(np.delete(old_keys, list(old.failed)).tolist())}

            def reuse_or_compute(index: int) -> np.ndarray:
                row = old_rows.get(int(self.keys[index]))
                result = compute(self.items[index]) if row is None else old.store[row : row + 1]
                return np.ascontiguousarray(result, like.dtype)

            failed, digests = {}, []
            path = folder / f"{stores.digest(self.keys)}.rows"
            with atomic(path) as file:
                for index, result in enumerate(in_parallel(reuse_or_compute, count, like.nbytes, self.options.threads)):
                    if isinstance(result, str):
                        failed[index] = result
                    else:
                        file.write(result.data)
                        digests.append(stores.digest(result))
                    self.options.progress(f"{activity} {count:,} {self.name} pictures", (index + 1) / count)
            with atomic(folder / "index.npz") as file:
                reasons = np.frombuffer(json.dumps(list(failed.items())).encode(), np.uint8)
                np.savez(file, keys=self.keys, digests=np.array(digests, np.int64), failed=reasons)
            for earlier in set(folder.glob("*.rows")) - {path}:
                with suppress(OSError):  # Windows keeps a file that is mapped
                    earlier.unlink()
            _, rows = _load_entry(folder, like)
            return rows._replace(failed=failed)


def decode(
    layout: str,
    origin: Path,
    items_by_split: Mapping[str, Sequence[Item]],
    options: ReadOptions,
    warnings: list[str],
    classes: Sequence[str] = (),
) -> Source:
    """Decode all splits to the shape that training decides. `classes` gives their order, if the data states one."""
    splits = {name: _CachedSplit(origin, name, items, options) for name, items in items_by_split.items() if items}
    first = splits.get("train") or max(splits.values(), key=lambda split: len(split.items))
    class_count = len({item.label for item in first.items})
    options.require_few_classes(class_count)
    parts = {}
    problems: list[str] = []
    with pictures.decoding():
        shapes = first.measure()
        if not len(shapes.store):
            raise InputError(f"No picture can be read: {shapes.failed[0]}. Convert them to JPEG or PNG.")
        preview = DataPreview.of(shapes.store[:], class_count)
        shape = options.shape_for(preview)
        in_memory = options.has_room(sum(map(len, items_by_split.values())) * math.prod(shape))
        for name, split in splits.items():
            rows = split.decode(shape)
            problems += rows.failed.values()
            if kept := [item for index, item in enumerate(split.items) if index not in rows.failed]:
                parts[name] = _part(kept, rows.store[:] if in_memory else rows.store, rows.digests, classes)
    if problems:
        warnings.append(skipped_warning(problems))
    if not parts:
        raise InputError(f"{warnings[-1]} None is left: convert them to JPEG or PNG.")
    return Source(layout, parts, warnings, preview.sizes, problems)


def skipped_warning(problems: Sequence[str]) -> str:
    more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
    return f"Unreadable pictures skipped: {len(problems)}. {'; '.join(problems[:5])}{more}."


def _part(items: Sequence[Item], images: stores.Store, digests: np.ndarray, classes: Sequence[str]) -> Part:
    names = list(dict.fromkeys([*classes, *natural_order({item.label for item in items})]))
    number = {name: index for index, name in enumerate(names)}
    labels = np.array([number[item.label] for item in items])
    groups = [item.group for item in items]
    has_groups = any(group is not None for group in groups)
    return Part(images, labels, names, [item.name for item in items], groups if has_groups else None, digests)
