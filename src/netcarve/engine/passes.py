"""The gradients of one batch in one process, in as many pieces and attempts as its memory demands."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from netcarve.engine import nested
from netcarve.engine.forward import Forward
from netcarve.engine.placement import own_loss
from netcarve.engine.recompute import recomputing
from netcarve.engine.recovery import Recovery
from netcarve.engine.snapshots import Slot, Snapshot, buffer_slots, random_state, set_random_state

Result = TypeVar("Result")
Held = list[tuple[Tensor, Tensor]]


def set_aside(parameters: list[Tensor]) -> Held:
    """Takes the gradients of earlier batches away, so that a failed attempt cannot spoil them."""
    held = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
    for parameter, _ in held:
        parameter.grad = None
    return held


def give_back(held: Held) -> None:
    for parameter, gradient in held:
        parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)


class Passes:
    def __init__(
        self, forward: Forward, loss_fn: Any, recovery: Recovery, transform: Callable[..., Any] | None, accumulate: int
    ) -> None:
        self.forward, self.loss_fn, self.recovery = forward, loss_fn, recovery
        self.transform, self.accumulate = transform, accumulate
        self.own_loss: Any = own_loss(forward.model) if loss_fn is None else None
        self.sums = getattr(loss_fn, "reduction", None) == "sum"
        self.device, self._slots = torch.device("cpu"), list[Slot]()

    def start(self, device: torch.device) -> None:
        self.device, self._slots = device, buffer_slots(self.forward.model)

    def buffers(self) -> Snapshot | None:
        return Snapshot(table[name] for table, name in self._slots) if self._slots else None

    @contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        """A buffer that the model assigns anew goes back into its old tensor, which a snapshot follows."""
        before = [table[name] for table, name in self._slots]
        yield
        for (table, name), old in zip(self._slots, before):
            if (new := table[name]) is not old and new is not None and (new.shape, new.dtype) == (old.shape, old.dtype):
                table[name] = old.copy_(new.detach())

    def recovering(
        self, work: Callable[[], Result], size: Callable[[], int], parameters: list[Tensor], buffers: Snapshot | None
    ) -> Result:
        drawn = random_state(self.device)

        def undo() -> None:
            set_aside(parameters)
            if buffers:
                buffers.restore()
            set_random_state(drawn, self.device)

        return self.recovery.run(work, undo, size, self.device)

    def whole(self, batch: Any) -> tuple[Tensor, Any]:
        """Adds a batch's gradients. Gives its loss, and the step's output."""
        x, y = self.forward.prepare(batch, self.device)
        loss, y_pred = self.part(x, y)
        return loss, self.transform(x, y, y_pred, loss) if self.transform else loss

    def part(self, x: Any, y: Any, of: Any = None) -> tuple[Tensor, Any]:
        """Adds the gradients of some samples of a batch whose `mass` is `of`. Gives their loss and predictions."""
        pieces = self.recovery.pieces(nested.batch_size((x, y))) if self.recovery.micro_batch else 1
        with recomputing(self.forward.model, self.device) if self.recovery.recompute else nullcontext():
            if pieces == 1 and of is None:
                return self._backward(x, y, None)
            of = self.mass(x, y) if of is None else of
            done = [
                self._backward(a, b, None if self.sums else self.mass(a, b) / of)
                for a, b in nested.split((x, y), pieces)
            ]
        return torch.stack([loss for loss, _ in done]).sum(), nested.join([y_pred for _, y_pred in done])

    def mass(self, x: Any, y: Any) -> Any:
        """What the loss's mean divides by."""
        loss = self.loss_fn
        if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and not y.is_floating_point():
            counted = y != loss.ignore_index
            return (counted if loss.weight is None else loss.weight[y * counted] * counted).sum()
        return nested.batch_size((x, y))

    def _backward(self, x: Any, y: Any, share: Any) -> tuple[Tensor, Any]:
        with self.forward.precision(self.device):
            y_pred = self.forward(x)
            loss = self.own_loss(x, y_pred, y) if self.loss_fn is None else self.loss_fn(y_pred, y)
        if isinstance(share, Tensor):  # a piece whose targets are all ignored has the mean 0 / 0
            loss = torch.where(share > 0, loss * share, 0)
        elif share is not None:
            loss = loss * share
        (loss if self.accumulate == 1 else loss / self.accumulate).backward()
        return loss.detach(), nested.map_tensors(Tensor.detach, y_pred) if self.transform else None
