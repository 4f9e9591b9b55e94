"""Keeps the models of several processes equal.

Each process computes, accumulates and retries alone. Then all agree on which parameters have a gradient, and add
those up once, together with the loss and the change in the buffers. Nothing is sent during a backward pass, so a
failure there leaves nobody waiting.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.batch_parts import FEW, BatchPart
from netcarve.engine import nested
from netcarve.engine.passes import Passes, return_gradients, take_gradients
from netcarve.engine.recovery import smallest_batch
from netcarve.engine.sharing import NO_BATCH, Sharing
from netcarve.engine.snapshots import Snapshot
from netcarve.errors import InputError

_UNUSED, _DENSE, _SPARSE = range(3)  # the layouts of a gradient; the processes agree on the highest
_MAX_VALUES = 16_000_000  # in a message, whose memory is needed when it is too late to retry


def _communicate(tensors: Iterable[Tensor], collective: Callable[[Tensor], None]) -> None:
    """Apply a collective to many tensors, in place, as one message for each type, unless that would be large."""
    total = 0
    buckets: dict[tuple, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.ndim == 4 and tensor.stride(1) == 1 and tensor.shape[1] != 1:
            # In the order of memory, a channels-last tensor is copied whole rather than value by value.
            tensor = tensor.permute(0, 2, 3, 1)
        dtype = torch.promote_types(tensor.dtype, torch.float32 if tensor.is_floating_point() else torch.int64)
        total += tensor.numel()
        buckets.setdefault((tensor.device, dtype, total // _MAX_VALUES), []).append(tensor)
    for (_, dtype, _), bucket in buckets.items():
        message = torch.cat([tensor.reshape(-1) for tensor in bucket]).to(dtype)
        collective(message)
        parts = message.split([tensor.numel() for tensor in bucket])
        torch._foreach_copy_(bucket, [part.view(tensor.shape) for part, tensor in zip(parts, bucket)])


class Replicas:
    """Runs a training step's passes over several processes.

    `parameters` are all that may get a gradient. They and the buffers start as the first process has them.
    """

    def __init__(self, sharing: Sharing, passes: Passes, parameters: list[Tensor]) -> None:
        self.sharing, self.team = sharing, sharing.team
        self.passes = passes
        self.parameters = parameters
        self._buffers: Snapshot | None = None
        if any(map(nn.parameter.is_lazy, parameters)):
            raise InputError(
                "The model has lazy layers. Call it once on a batch before it trains on several processes."
            )
        state = [tensor.detach() for tensor in (*parameters, *sharing.model.buffers())]
        layout = tuple((x.shape, x.stride(), x.dtype) for x in state)
        if len(set(self.team.gather(layout))) > 1:
            raise InputError("The processes have built different models. Seed whatever decides the model alike in all.")
        _communicate(state, self.team.copy_first)

    def backward_batch(self, batch: Any) -> tuple[Tensor, Any]:
        """Do as `Passes.backward_batch` does, for the samples of all the processes."""
        self.sharing.detect_same_data(batch)
        held = take_gradients(self.parameters)
        self._buffers = buffers = self.passes.snapshot_buffers(self._buffers)
        try:
            return self._backward_and_sum(batch, buffers)
        except BaseException:
            take_gradients(self.parameters)
            if buffers:
                buffers.restore()
            raise
        finally:
            return_gradients(held)

    def _backward_and_sum(self, batch: Any, buffers: Snapshot | None) -> tuple[Tensor, Any]:
        passes = self.passes
        x = y = y_pred = failure = None
        loss = torch.zeros((), device=passes.device)

        def attempt(work: Callable[[], Any], size: int, default: tuple) -> Any:
            """Hold an error back until the processes can raise it together."""
            nonlocal failure
            try:
                return passes.retry(work, lambda: size, self.parameters, buffers)
            except Exception as error:
                failure = error
                return default

        if batch is not NO_BATCH:
            x, y = attempt(lambda: passes.forward.prepare(batch, passes.device), nested.batch_size(batch), NO_BATCH)
        is_part = isinstance(batch, BatchPart)
        if is_part:
            rows, counted, size = batch.rows, True, len(batch.labels)
            total_weight = passes.loss_weight(batch.labels, batch.labels)
        else:
            rows, counted, size, total_weight = self._local_share(x, y)
        row_count = rows.stop - rows.start
        if x is not None:

            def backward() -> tuple[Tensor, Any]:
                local_x, local_y = passes.forward.for_one_pass((x, y) if is_part else nested.rows((x, y), rows))
                return passes.backward_rows(local_x, local_y, total_weight)

            with passes.keeping_buffers():
                loss, y_pred = attempt(backward, row_count, (loss, None))
        if not counted:
            take_gradients(self.parameters)
        failed, *layouts = self.sharing.agree([failure is not None, *map(_gradient_layout, self.parameters)])
        if failed:
            self.team.raise_together(failure)

        share = row_count / size if counted else 0.0
        loss = loss.float() * (1 if counted else 0)
        changes = [change * share for change in buffers.changes()] if buffers else []
        summed = [loss, *changes]
        if self.sharing.same_data:
            y_pred = nested.map_tensors(lambda part: _spread(part, rows, size, share), y_pred)
            summed += nested.tensors_in(y_pred)
        self._add_up(layouts, summed)
        if buffers:
            buffers.restore_changed(changes)
        if not passes.transform:
            return loss, loss
        # Of a part, the transform gets this process's inputs, with the labels and predictions of the whole batch.
        return loss, NO_BATCH if batch is NO_BATCH else passes.transform(
            x, batch.labels if is_part else y, y_pred, loss
        )

    def _local_share(self, x: Any, y: Any) -> tuple[slice, bool, int, Any]:
        """Return this process's rows and whether they count, and the size and the loss weight of the global batch."""
        size = 0 if x is None else nested.batch_size((x, y))
        weight = self.passes.loss_weight(x, y) if size else 0
        if self.sharing.same_data:
            smallest = smallest_batch(self.sharing.model) if size < FEW * self.team.size else 1
            rows, counted = self.sharing.local_rows(size, smallest)
            return rows, counted, size, weight
        sizes, weights = zip(*self.team.gather((size, float(weight))))
        return slice(0, size), size > 0, sum(sizes), sum(weights) or 1

    def _add_up(self, layouts: list[float], others: list[Tensor]) -> None:
        """Sum the gradients and `others` over the processes."""
        # A parameter that no process has used keeps no gradient, so that momentum and decay leave it alone.
        used = [(parameter, layout) for parameter, layout in zip(self.parameters, layouts) if layout != _UNUSED]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p, _ in used]
        _communicate([*gradients, *others], self.team.add_up)
        for (parameter, layout), gradient in zip(used, gradients):
            parameter.grad = gradient.to_sparse(1) if layout == _SPARSE else gradient


def _gradient_layout(parameter: Tensor) -> int:
    if parameter.grad is None:
        return _UNUSED
    return _SPARSE if parameter.grad.is_sparse else _DENSE


def _spread(part: Tensor, rows: slice, size: int, weight: float) -> Tensor:
    """Return the prediction of some rows in a form whose sum over the processes is that of the whole batch."""
    each, rest = divmod(len(part) if part.ndim else 0, rows.stop - rows.start)  # a sample may have several rows
    if rest or not each:
        return (part * weight).contiguous()
    whole = part.new_zeros(size * each, *part.shape[1:])
    if weight:
        whole[rows.start * each : rows.stop * each] = part
    return whole
