"""The processes that work on one run, and all that they say to each other.

Each runs the same program. Small messages go between the hosts by gloo, so that none makes a card wait. Tensors on
CUDA cards go by NCCL.
"""

import atexit
import contextvars
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from netcarve.batch_parts import Place
from netcarve.errors import InputError, NetcarveError, ProcessLost, first_line
from netcarve.units import format_seconds, parse_seconds

Result = TypeVar("Result")
_HEARTBEAT = 1.0  # seconds between signs of life, while a process works on its own
_single_process = contextvars.ContextVar("alone", default=False)


def patience() -> timedelta:
    """Return how long a process waits for another."""
    return timedelta(seconds=parse_seconds(os.environ.get("NETCARVE_TIMEOUT") or "5m", "NETCARVE_TIMEOUT"))


class Team:
    """The processes of a run. Each must call these methods alike, in the same order. A team of one sends nothing."""

    def __init__(self, rank: int = 0, size: int = 1, host_group: Any = None) -> None:
        self.rank, self.size = rank, size
        self.ranks_on_this_machine = [rank]
        self._host_group = host_group
        self._card_group: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def part(self) -> Place:
        """Which part of a shared batch this process takes."""
        return Place(self.rank, self.size)

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        try:
            with torch.inference_mode(False):
                yield
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            if "nccl" in str(error).lower():
                what = f"cannot be reached by NCCL ({' '.join(str(error).split())[:300]})"
            elif "timed out" in str(error).lower():
                what = f"has not answered for {format_seconds(patience().total_seconds())} (NETCARVE_TIMEOUT)"
            else:
                what = "has ended"
            raise ProcessLost(f"Process {self.rank} of {self.size} cannot go on: another {what}.") from error

    def most(self, values: Sequence[float]) -> list[float]:
        """Return the maximum of each value over the processes."""
        if self.size == 1:
            return list(values)
        message = torch.tensor(values, dtype=torch.float64, device="cpu")
        with self._communicating():
            distributed.all_reduce(message, distributed.ReduceOp.MAX, self._host_group)
        with torch._C.DisableTorchFunction():  # it never was on a card, so an audit need not list it
            return message.tolist()

    def gather(self, value: Result) -> list[Result]:
        """Return each process's value. Tensors in it must be on the host."""
        values = [value] * self.size
        if self.size > 1:
            with self._communicating():
                distributed.all_gather_object(values, value, self._host_group)
        return values

    def add_up(self, flat: Tensor) -> None:
        """Replace a tensor with its sum over the processes."""
        self._run_collective(flat, distributed.all_reduce)

    def copy_first(self, flat: Tensor) -> None:
        """Replace a tensor with that of the first process."""
        self._run_collective(flat, lambda tensor, group: distributed.broadcast(tensor, 0, group))

    def _run_collective(self, flat: Tensor, collective: Callable[..., Any]) -> None:
        with self._communicating():
            if flat.is_cuda and distributed.is_nccl_available():
                self._card_group = self._card_group or distributed.new_group(backend="nccl", timeout=patience())
                with torch.cuda.device(flat.device):
                    collective(flat, group=self._card_group)
            else:
                on_host = flat if flat.is_cpu else flat.cpu()
                collective(on_host, group=self._host_group)
                if on_host is not flat:
                    flat.copy_(on_host)

    def raise_together(self, error: BaseException | None) -> None:
        """If any process has an error, raise in all: each raises its own, or else one that describes the first."""
        report: Any = None
        if isinstance(error, NetcarveError | KeyboardInterrupt):
            report = self.rank, type(error), str(error)
        elif error is not None:
            report = self.rank, None, f"{type(error).__name__}: {error}"
        reports = [report for report in self.gather(report) if report]
        if not reports:
            return
        if error is None:
            rank, error_type, text = reports[0]
            verbatim = error_type is KeyboardInterrupt or (error_type is not None and rank == 0)
            error = (error_type or ProcessLost)(text if verbatim else f"Process {rank} of {self.size}: {text}")
        vars(error)["raised_in_all"] = True
        raise error

    def own(self, work: Callable[[], Result]) -> Result:
        """Call `work` in each process by itself, for however long it takes. If one fails, all raise."""
        if self.size == 1:
            return work()
        done = threading.Event()
        lost: list[ProcessLost] = []
        heartbeat = threading.Thread(target=self._send_heartbeats, args=(done, lost), daemon=True)
        heartbeat.start()
        result: Any = None
        failure = None
        try:
            with single_process():
                result = work()
        except BaseException as error:
            failure = error
        done.set()
        heartbeat.join()
        if lost:
            raise failure or lost[0]
        self.raise_together(failure)
        return result

    def _send_heartbeats(self, done: threading.Event, lost: list[ProcessLost]) -> None:
        """Exchange signs of life until every process is done."""
        try:
            while True:
                busy = not done.wait(_HEARTBEAT)
                if not self.most([busy])[0]:
                    return
        except ProcessLost as error:
            lost.append(error)

    def first(self, work: Callable[[], Result]) -> Result:
        """Call `work` in the first process only, and return its result in all."""
        return self.gather(self.own(work if self.leads else lambda: None))[0]  # type: ignore[return-value]


_SOLO = Team()
_teams: dict[Any, Team] = {}


def place() -> tuple[int, int]:
    """Return this process's number among those of its machine, and their count.

    torchrun states both. With other launchers they follow from the processes' host names, once `team` has joined them.
    """
    rank, size = (os.environ.get(name, "") for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    if rank.isdigit() and size.isdigit():
        return int(rank), int(size)
    for joined in _teams.values() if _teams and distributed.is_initialized() else ():
        neighbours = joined.ranks_on_this_machine
        return int(rank) if rank.isdigit() else neighbours.index(joined.rank), len(neighbours)
    return (int(rank), int(rank) + 1) if rank.isdigit() else (0, 1)


def team() -> Team:
    """Return the processes of torchrun, of --devices or of the caller's process group. The first call joins them."""
    if _single_process.get() or not distributed.is_available():
        return _SOLO
    if not distributed.is_initialized():  # not yet, or the caller has ended it
        if _teams or os.environ.get("WORLD_SIZE", "1") == "1" or not {"RANK", "MASTER_ADDR"} <= set(os.environ):
            return _SOLO
        join()
        atexit.register(leave)
    world = distributed.group.WORLD
    if world not in _teams:
        _teams.clear()
        size = distributed.get_world_size()
        host_group = distributed.new_group(backend="gloo", timeout=patience()) if size > 1 else None
        _deprioritise_gloo()
        atexit.unregister(_linger)
        atexit.register(_linger)
        _teams[world] = joined = Team(distributed.get_rank(), size, host_group)
        hosts = joined.gather(socket.gethostname())
        joined.ranks_on_this_machine = [rank for rank, host in enumerate(hosts) if host == hosts[joined.rank]]
    return _teams[world]


def _linger() -> None:
    """Wait for gloo's threads. They free a message just after it is done, which aborts a Python that is exiting."""
    time.sleep(0.2)


def _deprioritise_gloo() -> None:
    """On Linux, keep gloo's socket threads from taking a core as they wake.

    With every core busy, one displaces the thread whose lock it then spins on, and a message takes three times as long.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            if name.read_bytes().startswith(b"gloo_tcp"):
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))


def join(**options: Any) -> None:
    hook = sys.excepthook  # joining replaces it
    timeout = patience()
    try:
        distributed.init_process_group("gloo", timeout=timeout, **options)
    except (RuntimeError, ValueError) as error:
        reason = first_line(error)
        raise InputError(
            f"The processes cannot reach each other ({reason}). Start them all with torchrun, or unset WORLD_SIZE."
        ) from error
    finally:
        sys.excepthook = hook


def leave() -> None:
    for ended in _teams.values():  # a traceback may keep the team, but must not keep its threads and sockets
        ended._host_group = ended._card_group = None
    _teams.clear()
    with suppress(RuntimeError, AssertionError, ValueError):  # the caller may have done so
        distributed.destroy_process_group()


@contextmanager
def single_process() -> Iterator[None]:
    """Within this block, engines run as if this were the only process. `alone` is another name for it."""
    token = _single_process.set(True)
    try:
        yield
    finally:
        _single_process.reset(token)


def is_reported_elsewhere(error: BaseException) -> bool:
    """Return whether this process can keep quiet about an error, because the first process reports it."""
    while error is not None and not getattr(error, "raised_in_all", False):
        error = error.__cause__  # type: ignore[assignment]
    return error is not None and not team().leads
