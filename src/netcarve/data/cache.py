"""The cache: decoded pictures and unpacked archives, each in a folder of its own, and findings about the machine."""

import functools
import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import filelock

from netcarve.errors import StorageError
from netcarve.files import checksum, write_json
from netcarve.units import format_bytes

log = logging.getLogger(__name__)
FORMAT = 1  # part of every entry's name, so that one of another format is made again
_KEPT_SECONDS = 30 * 24 * 3600
Record = TypeVar("Record")


def root() -> Path:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "netcarve")
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("NETCARVE_CACHE") or usual)))


def writable(name: str) -> Path:
    """Return a folder of the cache or, if that cannot be written, one that lasts as long as this process."""
    with suppress(OSError):
        folder = root() / name
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    folder = Path(_temporary_cache().name, name)
    folder.mkdir(exist_ok=True)
    return folder


@functools.cache
def _temporary_cache() -> tempfile.TemporaryDirectory:
    log.warning("The cache %s cannot be written, so nothing is kept for next time. Set NETCARVE_CACHE.", root())
    return tempfile.TemporaryDirectory(prefix="netcarve-")


def remembered(folder: str, key: object, kind: Callable[..., Record], find: Callable[[], Any]) -> Record:
    """Return the named tuple that is stored for a key. If there is none, or it is damaged, `find` it and store it."""
    path = writable(folder) / f"{checksum(ascii(key).encode())[:24]}.json"
    with suppress(OSError, ValueError, TypeError):
        return kind(**json.loads(path.read_bytes()))
    record = find()
    with suppress(StorageError):
        write_json(path, record._asdict())
    return record


@contextmanager
def entry(*key: object) -> Iterator[Path]:
    """Lock and yield the folder of a key. One process at a time has it, so the others wait and then find it filled."""
    folder = writable("entries") / hashlib.sha256(ascii((FORMAT, key)).encode()).hexdigest()[:24]
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            folder.mkdir()
            _drop_unused(folder.parent)
        os.utime(folder)
        yield folder


def _drop_unused(entries: Path) -> None:
    for folder in entries.iterdir():
        with suppress(OSError):
            if folder.is_dir() and time.time() - folder.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(folder)
                folder.with_suffix(".lock").unlink()


def require_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise StorageError(
            f"The cache needs {format_bytes(needed)} in {root()}, which has {format_bytes(free)} free. Free some "
            "space, or set NETCARVE_CACHE to another place."
        )


def stamp(path: Path) -> tuple[int, ...]:
    """Return a value that changes when a file does, also if its time of modification is put back."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
