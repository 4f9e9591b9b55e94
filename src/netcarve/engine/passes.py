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
HeldGradients = list[tuple[Tensor, Tensor]]


def take_gradients(parameters: list[Tensor]) -> HeldGradients:
    """Take the gradients of earlier batches off the parameters, so that a failed attempt cannot spoil them."""
    held = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
    for parameter, _ in held:
        parameter.grad = None
    return held


def return_gradients(held: HeldGradients) -> None:
    for parameter, gradient in held:
        parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)


class Passes:
    """Runs the forward and backward passes of a training step."""

    def __init__(
        self, forward: Forward, loss_fn: Any, recovery: Recovery, transform: Callable[..., Any] | None, accumulate: int
    ) -> None:
        self.forward = forward
        self.loss_fn = loss_fn
        self.recovery = recovery
        self.transform = transform
        self.accumulate = accumulate
        self.model_loss: Any = own_loss(forward.model) if loss_fn is None else None
        self.loss_is_sum = getattr(loss_fn, "reduction", None) == "sum"
        self.device = torch.device("cpu")
        self._slots: list[Slot] = []

    def start(self, device: torch.device) -> None:
        self.device = device
        self.forward.start(self.loss_fn, self.model_loss, self.transform)
        self._slots = buffer_slots(self.forward.model)

    def snapshot_buffers(self, earlier: Snapshot | None) -> Snapshot | None:
        """Return a snapshot of the model's buffers: the `earlier` one, taken anew, if they are the same tensors."""
        buffers = [table[name] for table, name in self._slots]
        if earlier and earlier.is_of(buffers):
            earlier.take()
            return earlier
        return Snapshot(buffers) if buffers else None

    @contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        """Copy each buffer that the block assigns anew back into its old tensor, which a snapshot follows."""
        before = [table[name] for table, name in self._slots]
        yield
        for (table, name), old in zip(self._slots, before):
            new = table[name]
            if new is not old and new is not None and (new.shape, new.dtype) == (old.shape, old.dtype):
                table[name] = old.copy_(new.detach())

    def retry(
        self, work: Callable[[], Result], size: Callable[[], int], parameters: list[Tensor], buffers: Snapshot | None
    ) -> Result:
        """Call `work` until it fits in memory, and undo its effects after each failure."""
        rng_state = random_state(self.device)

        def undo() -> None:
            take_gradients(parameters)
            if buffers:
                buffers.restore()
            set_random_state(rng_state, self.device)

        return self.recovery.run(work, undo, size, self.device)

    def backward_batch(self, batch: Any) -> tuple[Tensor, Any]:
        """Add a batch's gradients. Return its loss, and the step's output."""
        x, y = self.forward.prepare(batch, self.device)
        loss, y_pred = self.backward_rows(x, y)
        return loss, self.transform(x, y, y_pred, loss) if self.transform else loss

    def backward_rows(self, x: Any, y: Any, total_weight: Any = None) -> tuple[Tensor, Any]:
        """Add the gradients of some rows of a batch, and return their loss and predictions.

        `total_weight` is the `loss_weight` of the whole batch, if that has further rows.
        """
        pieces = self.recovery.pieces(nested.batch_size((x, y))) if self.recovery.micro_batch else 1
        with recomputing(self.forward.model, self.device) if self.recovery.recompute else nullcontext():
            if pieces == 1 and total_weight is None:
                return self._backward(x, y, None)
            if total_weight is None:
                total_weight = self.loss_weight(x, y)
            results = []
            for piece_x, piece_y in nested.split((x, y), pieces):
                share = None if self.loss_is_sum else self.loss_weight(piece_x, piece_y) / total_weight
                results.append(self._backward(piece_x, piece_y, share))
        losses, predictions = zip(*results)
        return torch.stack(losses).sum(), nested.join(list(predictions))

    def loss_weight(self, x: Any, y: Any) -> Any:
        """Return what the loss's mean over these samples divides by."""
        loss = self.loss_fn
        if not isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or y.is_floating_point():
            return nested.batch_size((x, y))
        mask = y != loss.ignore_index  # multiplying by it, unlike indexing with it, does not wait for the device
        return mask.sum() if loss.weight is None else (loss.weight[y * mask] * mask).sum()

    def _backward(self, x: Any, y: Any, share: Any) -> tuple[Tensor, Any]:
        with self.forward.precision(self.device):
            y_pred = self.forward(x)
            loss = self.model_loss(x, y_pred, y) if self.loss_fn is None else self.loss_fn(y_pred, y)
        if isinstance(share, Tensor):  # a piece whose targets are all ignored has the mean 0 / 0
            loss = torch.where(share > 0, loss * share, 0)
        elif share is not None:
            loss = loss * share
        scaled = loss if self.accumulate == 1 else loss / self.accumulate
        scaled.backward()
        return loss.detach(), nested.map_tensors(Tensor.detach, y_pred) if self.transform else None
