"""Plans a run's memory before it starts. On a CPU this is the only defence: the system kills without warning."""

import math
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from netcarve.engine import host, nested
from netcarve.engine.devices import free_memory
from netcarve.engine.forward import Forward
from netcarve.engine.placement import mode, own_device, own_loss
from netcarve.engine.recompute import can_recompute, recomputing
from netcarve.engine.recovery import has_batch_norm
from netcarve.engine.snapshots import scratch_buffers, scratch_random
from netcarve.errors import InputError
from netcarve.units import format_bytes, parse_bytes

WORKSPACE = 40_000_000  # the libraries' own scratch memory and cached kernels
MARGIN = 1.05  # a plan fits if this much more than its prediction does


@dataclass(frozen=True)
class MemoryPlan:
    """`peak` and `budget` are bytes: of the whole process on a CPU, and of its tensors on a card."""

    micro_batch: int
    recompute: bool
    peak: int
    budget: int

    def __str__(self) -> str:
        return (
            f"about {format_bytes(self.peak)} of {format_bytes(self.budget)}, micro-batch {self.micro_batch}, "
            f"recomputation {'on' if self.recompute else 'off'}"
        )


def used_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return torch.mps.current_allocated_memory() if device.type == "mps" else host.resident_memory()


def plan_memory(
    model: nn.Module,
    example: tuple[Any, Any],
    batch_size: int,
    memory: str | int | None = None,
    loss_fn: Callable[[Any, Any], Tensor] | None = None,
    *,
    amp_mode: str | None = None,
    reserve: int = 0,
) -> MemoryPlan:
    """Choose the micro-batch and recomputation that train `model`, where it is, within `memory`.

    `example` is a batch `(inputs, targets)` of any size; only a few samples are run. `memory` is by default
    what is free. `reserve` is bytes that the run will need besides. Two optimizer states per weight are
    allowed for. The model is left as it was.
    """
    device = own_device(model)
    forward = Forward(model, amp_mode=amp_mode)
    loss = (lambda x, y_pred, y: loss_fn(y_pred, y)) if loss_fn else own_loss(model)
    allowed = math.inf if memory is None else parse_bytes(memory, "memory")
    weights = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    whole_batch = sum(x.nbytes for x in nested.tensors_in(example)) * batch_size // nested.batch_size(example)
    peaks: dict[bool, Callable[[int], int]] = {}

    def measured() -> Callable[[int, bool], MemoryPlan]:
        host.release_memory()
        used = used_memory(device)
        fixed, budget = used + reserve + 2 * weights + whole_batch + WORKSPACE, min(used + free_memory(device), allowed)
        return lambda size, recompute: MemoryPlan(size, recompute, fixed + peaks[recompute](size), int(budget))

    with mode(model, training=True), scratch_buffers(model), scratch_random(device), torch.enable_grad():
        smallest, recomputes = min(batch_size, 2 if has_batch_norm(model) else 1), can_recompute(model)
        # Without recomputing, even a few samples might break the limit that is being planned for.
        most = min(free_memory(device), allowed - used_memory(device)) / 2 if recomputes else math.inf
        with suppress(_TooLarge):
            peaks[False] = _peak_by_size(forward, loss, example, False, device, most)
        if peaks and _fits(whole := measured()(batch_size, False)):
            return whole
        if recomputes:
            host.release_memory()
            peaks[True] = _peak_by_size(forward, loss, example, True, device, math.inf)
    plan = measured()
    sizes = sorted({max(smallest, -(-batch_size // n)) for n in range(1, batch_size + 1)}, reverse=True)
    # Recomputing comes before splitting, because it leaves the numbers as they are.
    plans = [min((plan(size, way) for way in sorted(peaks)), key=_peak) for size in sizes]
    if fitting := next(filter(_fits, plans), None):
        return fitting
    raise InputError(
        f"This run needs about {format_bytes(plans[-1].peak * MARGIN * 1.02)} on {device}, even with "
        f"{smallest} sample{'s' * (smallest > 1)} at a time, but may use only {format_bytes(plans[-1].budget)}. "
        "Allow more memory, or use a smaller input size or network."
    )


def _fits(plan: MemoryPlan) -> bool:
    return plan.peak * MARGIN <= plan.budget


def _peak(plan: MemoryPlan) -> int:
    return plan.peak


def _peak_by_size(
    forward: Forward, loss: Callable[..., Tensor], example: Any, recompute: bool, device: torch.device, most: float
) -> Callable[[int], int]:
    """Follow a step's live bytes at two small sizes, and extend each moment of it in a straight line."""
    two, three = (_timeline(forward, loss, example, size, recompute, device, most) for size in (2, 3))
    if len(two) != len(three):  # the model's steps depend on the size
        return lambda size: max(three) * max(size, 3) // 3
    return lambda size: max(a + (b - a) * (size - 2) for a, b in zip(two, three))


def _timeline(
    forward: Forward,
    loss: Callable[..., Tensor],
    example: Any,
    size: int,
    recompute: bool,
    device: torch.device,
    most: float,
) -> list[int]:
    given = nested.batch_size(example)
    x, y = forward.prepare(nested.rows(example, [index % given for index in range(size)]), device)
    parameters = [p for p in forward.model.parameters() if p.requires_grad]
    with _LiveBytes(most) as live, recomputing(forward.model, device) if recompute else nullcontext():
        with forward.precision(device):
            value = loss(x, forward(x), y)
        live.most = math.inf  # an exception within backward can abort the process
        torch.autograd.grad(value, parameters, allow_unused=True)
    return live.timeline


class _TooLarge(Exception):
    """A probe has used all the memory that it may."""


class _LiveBytes(TorchDispatchMode):
    """Records, after each operation, the bytes of the tensors that were made here and are still alive."""

    def __init__(self, most: float) -> None:
        super().__init__()
        self.most = most
        self.timeline: list[int] = []
        self.alive = 0

    def _free(self, size: int) -> None:
        self.alive -= size

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not any(output.alias_info for output in function._schema.returns):
            given = {id(x.untyped_storage()) for x in nested.tensors_in(args) if not x.is_sparse}
            for tensor in nested.tensors_in(result):
                if not tensor.is_sparse and id(storage := tensor.untyped_storage()) not in given:
                    given.add(id(storage))
                    self.alive += storage.nbytes()
                    weakref.finalize(storage, self._free, storage.nbytes())
        self.timeline.append(self.alive)
        if self.timeline[-1] > self.most:
            raise _TooLarge
        return result
