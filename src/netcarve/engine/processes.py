"""The processes that work on one run, and all that they say to each other.

Each runs the same program. Small messages go between the hosts by gloo, so that none makes a card wait. Tensors on
CUDA cards go by NCCL.
"""

import atexit
import contextvars
import os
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

from netcarve.errors import InputError, NetcarveError, ProcessLost
from netcarve.units import format_seconds, parse_seconds

Result = TypeVar("Result")
_BEAT = 1.0  # seconds between signs of life, while a process works on its own
_alone = contextvars.ContextVar("alone", default=False)


def patience() -> timedelta:
    return timedelta(seconds=parse_seconds(os.environ.get("NETCARVE_TIMEOUT") or "5m", "NETCARVE_TIMEOUT"))


class Team:
    """Every process must call these methods alike, in the same order. A team of one sends nothing."""

    def __init__(self, rank: int = 0, size: int = 1, hosts: Any = None) -> None:
        self.rank, self.size, self._hosts = rank, size, hosts
        self._cards: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            with torch.inference_mode(False):
                yield
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            silent = "timed out" in str(error).lower()
            waited = format_seconds(patience().total_seconds())
            what = f"has not answered for {waited} (NETCARVE_TIMEOUT)" if silent else "has ended"
            if "nccl" in str(error).lower():
                what = f"cannot be reached by NCCL ({' '.join(str(error).split())[:300]})"
            raise ProcessLost(f"Process {self.rank} of {self.size} cannot go on: another {what}.") from error

    def most(self, values: Sequence[float]) -> list[float]:
        """The largest of each value over the processes."""
        if self.size == 1:
            return list(values)
        message = torch.tensor(values, dtype=torch.float64, device="cpu")
        with self._talking():
            distributed.all_reduce(message, distributed.ReduceOp.MAX, self._hosts)
        with torch._C.DisableTorchFunction():  # it never was on a card, so an audit need not list it
            return message.tolist()

    def gather(self, value: Result) -> list[Result]:
        """Each process's value. Tensors in it must be on the host."""
        values = [value] * self.size
        if self.size > 1:
            with self._talking():
                distributed.all_gather_object(values, value, self._hosts)
        return values

    def add_up(self, flat: Tensor) -> None:
        """Replace a tensor with its sum over the processes."""
        self._on_its_device(flat, distributed.all_reduce)

    def copy_first(self, flat: Tensor) -> None:
        """Replace a tensor with that of the first process."""
        self._on_its_device(flat, lambda tensor, group: distributed.broadcast(tensor, 0, group))

    def _on_its_device(self, flat: Tensor, collective: Callable[..., Any]) -> None:
        with self._talking():
            if flat.is_cuda and distributed.is_nccl_available():
                self._cards = self._cards or distributed.new_group(backend="nccl", timeout=patience())
                with torch.cuda.device(flat.device):
                    collective(flat, group=self._cards)
            else:
                collective(here := flat if flat.is_cpu else flat.cpu(), group=self._hosts)
                if here is not flat:
                    flat.copy_(here)

    def raise_together(self, error: BaseException | None) -> None:
        """If any process has an error, all raise: its own, or else one that tells of it."""
        kind = type(error) if isinstance(error, NetcarveError | KeyboardInterrupt) else None
        told = self.gather(error and (kind, str(error) if kind else f"{type(error).__name__}: {error}"))
        if failed := next(((rank, *entry) for rank, entry in enumerate(told) if entry), None):
            rank, kind, text = failed
            if error is None:
                plain = rank == 0 or kind is KeyboardInterrupt
                error = (kind or ProcessLost)(text if kind and plain else f"Process {rank} of {self.size}: {text}")
            vars(error)["told_to_all"] = True
            raise error

    def own(self, work: Callable[[], Result]) -> Result:
        """Every process works alone, for however long. If one fails, all raise."""
        if self.size == 1:
            return work()
        done, lost = threading.Event(), []

        def beat() -> None:
            try:
                while self.most([not done.wait(_BEAT)])[0]:
                    pass
            except ProcessLost as error:
                lost.append(error)

        (heart := threading.Thread(target=beat, daemon=True)).start()
        result: Any = None
        failure = None
        try:
            with single_process():
                result = work()
        except BaseException as error:
            failure = error
        done.set()
        heart.join()
        if lost:
            raise failure or lost[0]
        self.raise_together(failure)
        return result

    def first(self, work: Callable[[], Result]) -> Result:
        """The first process works, and all get its result."""
        return self.gather(self.own(work if self.leads else lambda: None))[0]  # type: ignore[return-value]


_SOLO = Team()
_teams: dict[Any, Team] = {}


def place() -> tuple[int, int]:
    """This process's number among those of its machine, and their count."""
    rank, size = (os.environ.get(name, "") for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    if rank.isdigit() and size.isdigit():
        return int(rank), int(size)
    return 0, 1


def team() -> Team:
    """The processes of torchrun, of --devices or of the caller's own process group. The first call joins them."""
    if _alone.get() or not distributed.is_available():
        return _SOLO
    if not distributed.is_initialized():  # not yet, or the caller has ended it
        if _teams or os.environ.get("WORLD_SIZE", "1") == "1" or not {"RANK", "MASTER_ADDR"} <= set(os.environ):
            return _SOLO
        join()
        atexit.register(leave)
    if (world := distributed.group.WORLD) not in _teams:
        _teams.clear()
        size = distributed.get_world_size()
        hosts = distributed.new_group(backend="gloo", timeout=patience()) if size > 1 else None
        _calm_gloo()
        atexit.unregister(_linger)
        atexit.register(_linger)
        _teams[world] = Team(distributed.get_rank(), size, hosts)
    return _teams[world]


def _linger() -> None:
    """Gloo's threads free a message just after it is done, which aborts a process whose Python is shutting down."""
    time.sleep(0.2)


def _calm_gloo() -> None:
    """On Linux, keep gloo's socket threads from taking a core as they wake.

    With every core busy, one displaces the thread whose lock it then spins on, and a message takes three times as long.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            if name.read_bytes().startswith(b"gloo_tcp"):
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))


def join(**where: Any) -> None:
    hook, timeout = sys.excepthook, patience()
    try:
        distributed.init_process_group("gloo", timeout=timeout, **where)
    except (RuntimeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The processes cannot reach each other ({reason}). Start them all with torchrun, or unset WORLD_SIZE."
        ) from error
    finally:
        sys.excepthook = hook


def leave() -> None:
    for ended in _teams.values():  # a traceback may keep the team, but must not keep its threads and sockets
        ended._hosts = ended._cards = None
    _teams.clear()
    with suppress(RuntimeError, AssertionError, ValueError):  # the caller may have done so
        distributed.destroy_process_group()


@contextmanager
def single_process() -> Iterator[None]:
    """Engines that run within this block pay no heed to the other processes."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def told_elsewhere(error: BaseException) -> bool:
    """Whether the first process has this error too, and this is another."""
    while error is not None and not getattr(error, "told_to_all", False):
        error = error.__cause__  # type: ignore[assignment]
    return error is not None and not team().leads
