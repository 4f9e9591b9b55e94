"""The cores and the memory that this process really has, container limits included."""

import ctypes
import functools
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# By `_keeps`. glibc's own values cannot be read, so those for None are where its own tuning ends up.
_THRESHOLDS = {True: (2**30, 2**31 - 1), False: (2**17, 2**20), None: (2**25, 2**26)}
_keeps: bool | None = None  # as the innermost `keeping_memory` asked


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and of those above it, in version 2 or 1."""
    for line in _words(MEMBERSHIP):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            root = CGROUPS / controller if controllers else CGROUPS
            group = Path(path.lstrip("/"))
            yield from (root / folder for folder in (group, *group.parents))


def cores() -> int:
    """Return the number of physical cores, less those that affinity or a container's quota withholds."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    for group in _groups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            counts.append(max(1, int(quota[0]) // int(quota[1])))
    return min(counts)


def free_memory() -> int:
    amounts = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stats = dict(zip(words[::2], words[1::2]))  # cached files give way when memory is needed
            cache = sum(int(stats.get(f"total_{k}", stats.get(k, 0))) for k in ("inactive_file", "active_file"))
            amounts.append(max(0, int(limit[0]) - int(used[0]) + cache))
    return min(amounts)


def resident_memory() -> int:
    return psutil.Process().memory_info().rss


def peak_memory() -> int:
    """Return the most bytes that have been resident or, where the system does not say, the current number."""
    words = _words(Path("/proc/self/status"))
    if "VmHWM:" in words:
        return 1024 * int(words[words.index("VmHWM:") + 1])
    return getattr(psutil.Process().memory_info(), "peak_wset", resident_memory())


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    if platform.system() == "Linux":
        with suppress(OSError):
            library = ctypes.CDLL(None)
            return library if hasattr(library, "gnu_get_libc_version") else None
    return None


def release_memory() -> None:
    """Collect garbage, and hand the allocator's unused pages back to the system."""
    gc.collect()
    if library := _glibc():
        library.malloc_trim(0)


@contextmanager
def keeping_memory(keep: bool) -> Iterator[None]:
    """With `keep`, freed tensors' pages are reused, not returned and faulted in again at every step.

    That is faster, but the heap fragments. Without it, the resident size follows the live tensors.
    """
    global _keeps
    before, _keeps = _keeps, keep
    _tune_allocator()
    try:
        yield
    finally:
        _keeps = before
        _tune_allocator()
        if _glibc():
            release_memory()


def _tune_allocator() -> None:
    if library := _glibc():
        mapped_from, trimmed_from = _THRESHOLDS[_keeps]
        library.mallopt(_M_MMAP_THRESHOLD, mapped_from)
        library.mallopt(_M_TRIM_THRESHOLD, trimmed_from)
