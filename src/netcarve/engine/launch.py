"""Starts further processes on this machine, for the length of a block.

They run this module, not the caller's script, so the script needs no `__main__` guard on any system.
"""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import cloudpickle
from torch import distributed

from netcarve.engine import processes
from netcarve.errors import InputError, NetcarveError, ProcessLost

_GRACE = 5  # seconds in which the others may end by themselves


@contextmanager
def launched(count: int | None, follow: Callable[[], Any]) -> Iterator[None]:
    """Make this process the first of `count`. The others call `follow`, which must do as the block does."""
    size = processes.team().size
    if size > 1 and count not in (None, size, processes.place()[1]):
        raise InputError(f"This is already one of {size} processes, so it cannot start {count}. Leave --devices out.")
    if size > 1 or not count or count == 1:
        yield
        return
    seconds = processes.patience().total_seconds()
    if not distributed.is_available() or distributed.is_initialized():
        raise InputError("--devices needs torch.distributed to be present and unused. Start with torchrun instead.")
    try:
        task = cloudpickle.dumps(follow)
    except Exception as error:  # a user's object can refuse in any way
        raise InputError(
            f"The space, method, searcher or data cannot be sent to other processes ({error}). Put it in a file, or "
            "start the script with torchrun."
        ) from error
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="netcarve-")))
        (folder / "task").write_bytes(task)
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
        interfaces = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback} if loopback else {}
        stack.enter_context(_environment(**interfaces, LOCAL_RANK="0", LOCAL_WORLD_SIZE=str(count)))
        others: list[subprocess.Popen] = []
        stack.callback(_end, others)
        others += (_start(folder, rank) for rank in range(1, count))
        _await(folder, others, seconds + 60)
        _join(folder)
        stack.callback(processes.leave)
        yield


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _start(folder: Path, rank: int) -> subprocess.Popen:
    return subprocess.Popen(
        [sys.executable, "-m", __name__, str(folder)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"LOCAL_RANK": str(rank), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,  # Ctrl-C reaches the first process alone, which tells the others
    )


def _await(folder: Path, others: list[subprocess.Popen], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while len(list(folder.glob("ready-*"))) < len(others):
        if time.monotonic() > deadline or any(other.poll() is not None for other in others):
            raise ProcessLost("Another process failed to start. Try fewer --devices, or start them with torchrun.")
        time.sleep(0.05)


def _join(folder: Path) -> None:
    rank, count = processes.place()
    processes.join(store=distributed.FileStore(str(folder / "store"), count), rank=rank, world_size=count)


def _end(others: list[subprocess.Popen]) -> None:
    deadline = time.monotonic() + _GRACE
    for other in others:
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            other.wait(max(0, deadline - time.monotonic()))
        other.kill()
        other.wait()


def _follow(folder: Path) -> None:
    follow = pickle.loads((folder / "task").read_bytes())  # the first process has just written it
    (folder / f"ready-{os.getpid()}").touch()
    try:
        _join(folder)
        follow()
    except (NetcarveError, KeyboardInterrupt) as error:
        if not (isinstance(error, ProcessLost | KeyboardInterrupt) or processes.is_reported_elsewhere(error)):
            print(f"netcarve: process {processes.place()[0]}: {str(error)!r}", file=sys.stderr)
    finally:
        processes.leave()


if __name__ == "__main__":
    _follow(Path(sys.argv[1]))
