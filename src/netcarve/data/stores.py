"""Holds pictures during a run: in an array or, if they are too many, in a file that is mapped into memory."""

import hashlib
import math
import mmap
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from netcarve.data import cache
from netcarve.files import storing

_CHUNK_BYTES, _ROWS_AT_ONCE = 4_000_000, 32


class Mapped:
    """A file that is indexed like an array. Each page is released after use, so the process stays small."""

    def __init__(self, file: BinaryIO, shape: Sequence[int], dtype: Any = np.uint8, offset: int = 0) -> None:
        self.shape = tuple(shape)
        self.ndim = len(shape)
        self.dtype = np.dtype(dtype)
        self._offset = offset
        self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._array = np.frombuffer(self._map, dtype, math.prod(shape), offset).reshape(shape)

    def __len__(self) -> int:
        return self.shape[0]

    def _advise(self, advice: str, *span: int) -> None:
        if hasattr(mmap, advice):
            self._map.madvise(getattr(mmap, advice), *span)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for count, row in enumerate(rows.tolist(), 1):
            result[count - 1] = self._array[row]
            if count % _ROWS_AT_ONCE == 0 or count == len(rows):
                self._advise("MADV_DONTNEED")
        return result

    def prefetch(self, rows: np.ndarray) -> None:
        """Ask the system to read these rows from the disk in the background."""
        size = self._array.strides[0]
        for start in (self._offset + rows * size).tolist():
            self._advise("MADV_WILLNEED", start - start % mmap.PAGESIZE, size + start % mmap.PAGESIZE)


class Chained:
    """Several stores of pictures of one shape, indexed as one. Nothing is copied until it is read."""

    def __init__(self, stores: Sequence["Store"]) -> None:
        self.stores = stores
        self.starts = np.cumsum([0, *map(len, stores)])
        self.shape: tuple[int, ...] = (int(self.starts[-1]), *stores[0].shape[1:])
        self.ndim = len(self.shape)
        self.dtype: np.dtype = stores[0].dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for store, start in zip(self.stores, self.starts):
            is_inside = (start <= rows) & (rows < start + len(store))
            result[is_inside] = store[rows[is_inside] - start]
        return result


Store = np.ndarray | Mapped | Chained


def chunks(store: Store) -> Iterator[np.ndarray]:
    step = max(1, _CHUNK_BYTES // max(1, math.prod(store.shape[1:]) * store.dtype.itemsize))
    return (store[start : start + step] for start in range(0, len(store), step))


def digest(content: Any) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def digests(store: Store) -> np.ndarray:
    """Return a 64-bit hash of each picture."""
    return np.fromiter((digest(row.tobytes()) for chunk in chunks(store) for row in chunk), np.int64)


def collect(parts: Iterable[np.ndarray], shape: Sequence[int], in_memory: bool) -> Store:
    """Join arrays of bytes into one store of `shape`."""
    if in_memory:
        whole = np.empty(shape, np.uint8)
        start = 0
        for part in parts:
            whole[start : start + len(part)] = part
            start += len(part)
        return whole
    folder = cache.writable("entries")
    cache.require_space(folder, math.prod(shape))
    with storing(folder), tempfile.TemporaryFile(dir=folder) as file:
        file.writelines(part.tobytes() for part in parts)
        file.flush()
        return Mapped(file, shape)
