"""Decodes lists of labelled picture files. Each file is decoded once, and again only if it changes."""

import collections
import functools
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netcarve.data import cache, pictures, stores, tones
from netcarve.data.dataset import Part, Shape, Source, sample_positions
from netcarve.data.names import natural_order
from netcarve.data.pictures import Item
from netcarve.data.read_options import DataPreview, ReadOptions
from netcarve.data.stores import Mapped
from netcarve.data.tones import Tones
from netcarve.errors import InputError
from netcarve.files import NPZ_DAMAGE, atomic

_TASK_BYTES, _TASK_ITEMS = 1_000_000, 32
_TIMED_PICTURES, _TIMED_SECONDS = 32, 0.5  # at most, to foresee how long decoding takes
_TIMED_SHAPE = (3, 64, 64)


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
    with suppress(*NPZ_DAMAGE), np.load(folder / "index.npz") as index:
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

    def survey(self, expect: Callable[[float], None]) -> _Rows:
        def report(done: int) -> None:
            self.options.progress(f"measuring {len(self.items):,} {self.name} pictures", done / len(self.items))

        return self._map(pictures.survey, np.zeros((), pictures.SURVEY), ("surveyed",), report, expect)

    def decode(
        self, shape: Shape, rule: Tones, report: Callable[[int], None], expect: Callable[[float], None]
    ) -> _Rows:
        resize = self.options.resize
        like = np.zeros((*shape[1:], shape[0]), np.uint8)
        settings = (shape, resize, rule, pictures.DECODER)
        return self._map(lambda item: pictures.read(item, shape, resize, rule), like, settings, report, expect)

    def _map(
        self,
        compute: Callable[[Item], Any],
        like: np.ndarray,
        settings: tuple,
        report: Callable[[int], None],
        expect: Callable[[float], None],
    ) -> _Rows:
        """Return `compute` of each item, with the shape and type of `like`. `settings` name the cache entry.

        `expect` is first told the share of the items that are new, and `report` then how many are done.
        """
        count = len(self.items)
        with cache.entry(str(self.origin), self.name, *settings) as folder:
            old_keys, old = _load_entry(folder, like)
            is_intact = stores.digests(old.store) == old.digests
            if np.array_equal(old_keys, self.keys) and is_intact.all():
                return old
            cache.require_space(folder, count * like.nbytes)
            stored_keys = np.delete(old_keys, list(old.failed)).tolist()
            old_rows = {key: row for row, key in enumerate(stored_keys) if is_intact[row]}
            expect(float(np.mean(~np.isin(self.keys, old_keys))))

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
                        file.write(result.tobytes())
                        digests.append(stores.digest(result.tobytes()))
                    report(index + 1)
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
    class_count = options.count_outputs({item.label for item in first.items})
    total = sum(len(split.items) for split in splits.values())
    done = 0
    seconds_per_picture = functools.cache(lambda: _seconds_per_picture(first.items, options.threads))

    def expect(new_share: float) -> None:
        if options.expect and new_share and not done:
            options.expect(new_share * total * seconds_per_picture(), total)

    def report(done_in_split: int) -> None:
        options.progress(f"decoding {total:,} pictures", (done + done_in_split) / total)

    parts = {}
    problems: list[str] = []
    with pictures.decoding():
        surveyed = first.survey(expect)
        if not len(surveyed.store):
            raise InputError(f"No picture can be read: {surveyed.failed[0]}. Convert them to JPEG or PNG.")
        facts = surveyed.store[:]
        rule = options.tones or Tones(tones.find_range(facts["extremes"]), converts_profiles=True)
        preview = DataPreview.of(facts["shape"], class_count)
        shape = options.shape_for(preview)
        in_memory = options.has_room(total * math.prod(shape))
        for name, split in splits.items():
            rows = split.decode(shape, rule, report, expect)
            done += len(split.items)
            problems += rows.failed.values()
            if kept := [item for index, item in enumerate(split.items) if index not in rows.failed]:
                parts[name] = _part(kept, rows.store[:] if in_memory else rows.store, rows.digests, classes)
    if problems:
        warnings.append(skipped_warning(problems))
    if not parts:
        raise InputError(f"{warnings[-1]} None is left: convert them to JPEG or PNG.")
    modes = collections.Counter(pictures.COLOUR_MODES[mode] for mode in facts["mode"].tolist())
    return Source(layout, parts, warnings, preview.sizes, problems, colour_modes=dict(modes.most_common()), tones=rule)


def _seconds_per_picture(items: Sequence[Item], threads: int) -> float:
    """Time the work of loading on a few pictures, at a size that is seldom undercut."""
    times = []
    start = int(sample_positions(len(items), 1)[0])  # neighbours, since a Parquet file is read in blocks
    for item in [*items[start : start + _TIMED_PICTURES], *items[:2]]:
        began = time.perf_counter()
        with suppress(InputError):
            pictures.survey(item)
            pictures.read(item, _TIMED_SHAPE)
        times.append(time.perf_counter() - began)
        if len(times) > 2 and sum(times) > _TIMED_SECONDS:
            break
    return float(np.median(times)) / threads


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
