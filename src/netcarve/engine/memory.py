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
from netcarve.engine.finite import copies_for_skipping
from netcarve.engine.forward import Forward
from netcarve.engine.placement import mode, own_device, own_loss
from netcarve.engine.recompute import can_recompute, recomputing
from netcarve.engine.recovery import smallest_batch
from netcarve.engine.snapshots import scratch_buffers, scratch_random
from netcarve.errors import InputError
from netcarve.units import counted, format_bytes, parse_bytes

WORKSPACE = 40_000_000  # the libraries' own scratch memory and cached kernels
MARGIN = 1.05  # a plan fits if this much more than its prediction does


@dataclass(frozen=True)
class MemoryPlan:
    """How to train within some memory, as `plan_memory` chose it.

    Attributes:
        micro_batch: The most samples in one pass.
        recompute: Whether activations are computed again in backward, rather than kept.
        peak: The predicted bytes: of the whole process on a CPU, and of its tensors on a card.
        budget: The bytes allowed, counted in the same way.
    """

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
    optimizer: torch.optim.Optimizer | None = None,
) -> MemoryPlan:
    """Choose the micro-batch and recomputation that train a model within `memory`, or raise `InputError`.

    Args:
        model: The network, on the device where it will train. It is left as it was.
        example: A batch `(inputs, targets)` of any size. Only a few samples are run.
        batch_size: The samples of one update.
        memory: Bytes, or an amount such as "8GB". By default it is what is free.
        loss_fn: Gives the loss of `(predictions, targets)`. By default the model's own `loss` is used.
        amp_mode: As for `create_supervised_trainer`.
        reserve: The bytes that the run needs besides. Two optimizer states per weight are already allowed for.
        optimizer: On a card, one that is not fused needs room to undo an update that is not finite. Without an
            optimizer, that room is kept.
    """
    device = own_device(model)
    forward = Forward(model, amp_mode=amp_mode)
    loss = (lambda x, y_pred, y: loss_fn(y_pred, y)) if loss_fn else own_loss(model)
    profiler = _Profiler(forward, loss, example, device)
    allowed = math.inf if memory is None else parse_bytes(memory, "memory")
    weights = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    whole_batch = sum(x.nbytes for x in nested.tensors_in(example)) * batch_size // nested.batch_size(example)
    overhead = reserve + 2 * weights + whole_batch + WORKSPACE
    if copies_for_skipping(device, optimizer):
        overhead += 6 * weights  # two copies of the weights and of both states
    peaks: dict[bool, Callable[[int], int]] = {}  # a step's bytes by its size, without and with recomputing

    with mode(model, training=True), scratch_buffers(model), scratch_random(device), torch.enable_grad():
        smallest = min(batch_size, smallest_batch(model))
        recomputable = can_recompute(model)
        # Without recomputing, even a few samples might break the limit that is being planned for.
        limit = min(free_memory(device), allowed - used_memory(device)) / 2 if recomputable else math.inf
        with suppress(_TooLarge):
            peaks[False] = profiler.peak_by_size(recompute=False, limit=limit)
            if plan := next(filter(_fits, _plans([batch_size], peaks, overhead, allowed, device)), None):
                return plan
        if recomputable:
            host.release_memory()
            peaks[True] = profiler.peak_by_size(recompute=True, limit=math.inf)
    sizes = {max(smallest, math.ceil(batch_size / pieces)) for pieces in range(1, batch_size + 1)}
    # Recomputing comes before splitting, because it leaves the numbers as they are.
    plans = _plans(sorted(sizes, reverse=True), peaks, overhead, allowed, device)
    if plan := next(filter(_fits, plans), None):
        return plan
    raise InputError(
        f"This run needs about {format_bytes(plans[-1].peak * MARGIN * 1.02)} on {device}, even with "
        f"{counted(smallest, 'sample')} at a time, but may use only {format_bytes(plans[-1].budget)}. "
        "Allow more memory, or use a smaller input size or network."
    )


def _fits(plan: MemoryPlan) -> bool:
    return plan.peak * MARGIN <= plan.budget


def _plans(
    sizes: list[int], peaks: dict[bool, Callable[[int], int]], overhead: int, allowed: float, device: torch.device
) -> list[MemoryPlan]:
    """Return the leanest plan for each micro-batch in `sizes`, on top of the memory that is in use."""
    host.release_memory()
    used = used_memory(device)
    budget = int(min(used + free_memory(device), allowed))
    plans = []
    for size in sizes:
        peak, recompute = min((peak_at(size), recompute) for recompute, peak_at in peaks.items())
        plans.append(MemoryPlan(size, recompute, used + overhead + peak, budget))
    return plans


@dataclass
class _Profiler:
    """Measures the memory of a training step on a few samples."""

    forward: Forward
    loss: Callable[..., Tensor]
    example: Any
    device: torch.device

    def peak_by_size(self, recompute: bool, limit: float) -> Callable[[int], int]:
        """Follow a step's live bytes at two small sizes, and extend each moment of it in a straight line."""
        two = self._timeline(2, recompute, limit)
        three = self._timeline(3, recompute, limit)
        if len(two) != len(three):  # the model's steps depend on the size
            return lambda size: max(three) * max(size, 3) // 3
        return lambda size: max(a + (b - a) * (size - 2) for a, b in zip(two, three))

    def _timeline(self, size: int, recompute: bool, limit: float) -> list[int]:
        model = self.forward.model
        rows = [index % nested.batch_size(self.example) for index in range(size)]
        x, y = self.forward.prepare(nested.rows(self.example, rows), self.device)
        parameters = [p for p in model.parameters() if p.requires_grad]
        with _LiveBytes(limit) as live, recomputing(model, self.device) if recompute else nullcontext():
            with self.forward.precision(self.device):
                loss = self.loss(x, self.forward(x), y)
            live.limit = math.inf  # an exception within backward can abort the process
            torch.autograd.grad(loss, parameters, allow_unused=True)
        return live.timeline


class _TooLarge(Exception):
    """A probe has used all the memory that it may."""


class _LiveBytes(TorchDispatchMode):
    """Records, after each operation, the bytes of the tensors that were made here and are still alive."""

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.limit = limit
        self.timeline: list[int] = []
        self.alive = 0

    def _free(self, size: int) -> None:
        self.alive -= size

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not any(output.alias_info for output in function._schema.returns):
            known = {id(x.untyped_storage()) for x in nested.tensors_in(args) if not x.is_sparse}
            for storage in (x.untyped_storage() for x in nested.tensors_in(result) if not x.is_sparse):
                if id(storage) not in known:
                    known.add(id(storage))
                    self.alive += storage.nbytes()
                    weakref.finalize(storage, self._free, storage.nbytes())
        self.timeline.append(self.alive)
        if self.timeline[-1] > self.limit:
            raise _TooLarge
        return result
