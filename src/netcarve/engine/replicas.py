"""Keeps the models of several processes equal.

Each process computes, accumulates and retries alone. Then all agree on which parameters have a gradient, and add
those up once, together with the loss and the change in the buffers. Nothing is sent during a backward pass, so a
failure there leaves nobody waiting.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.engine import nested
from netcarve.engine.passes import Passes, give_back, set_aside
from netcarve.engine.recovery import has_batch_norm
from netcarve.engine.sharing import NO_BATCH, Sharing
from netcarve.engine.snapshots import Snapshot
from netcarve.errors import InputError

_DENSE, _SPARSE = 1, 2
_MOST_VALUES = 16_000_000  # in a message, whose memory is needed when it is too late to retry
_FEW = 2  # samples for each process, below which it matters whether batch norm needs two


def _together(tensors: Iterable[Tensor], collective: Callable[[Tensor], None]) -> None:
    """Apply a collective to many tensors, in place, as one message for each type, unless that would be large."""
    total = 0
    kinds: dict[tuple, list[Tensor]] = {}
    for tensor in tensors:
        # In the order of memory, a channels-last tensor is copied whole rather than value by value.
        flat = tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 and tensor.stride(1) == 1 != tensor.shape[1] else tensor
        sent_as = torch.promote_types(tensor.dtype, torch.float32 if tensor.is_floating_point() else torch.int64)
        kinds.setdefault((tensor.device, sent_as, (total := total + tensor.numel()) // _MOST_VALUES), []).append(flat)
    for (_, dtype, _), group in kinds.items():
        collective(message := torch.cat([tensor.reshape(-1) for tensor in group]).to(dtype))
        parts = message.split([tensor.numel() for tensor in group])
        torch._foreach_copy_(group, [part.view(tensor.shape) for part, tensor in zip(parts, group)])


class Replicas:
    def __init__(self, sharing: Sharing, passes: Passes, parameters: list[Tensor]) -> None:
        """`parameters` are all that may get a gradient. They and the buffers start as the first process has them."""
        self.sharing, self.team, self.passes, self.parameters = sharing, sharing.team, passes, parameters
        if any(map(nn.parameter.is_lazy, parameters)):
            raise InputError(
                "The model has lazy layers. Call it once on a batch before it trains on several processes."
            )
        state = [tensor.detach() for tensor in (*parameters, *sharing.model.buffers())]
        if len(set(self.team.gather(tuple((x.shape, x.stride(), x.dtype) for x in state)))) > 1:
            raise InputError("The processes have built different models. Seed whatever decides the model alike in all.")
        _together(state, self.team.copy_first)

    def whole(self, batch: Any) -> tuple[Tensor, Any]:
        """As `Passes.whole`, for the samples of all the processes."""
        self.sharing.decide(batch)
        held, buffers = set_aside(self.parameters), self.passes.buffers()
        try:
            return self._whole(batch, buffers)
        except BaseException:
            set_aside(self.parameters)
            if buffers:
                buffers.restore()
            raise
        finally:
            give_back(held)

    def _whole(self, batch: Any, buffers: Snapshot | None) -> tuple[Tensor, Any]:
        passes, same = self.passes, self.sharing.same
        (x, y), y_pred, failure = NO_BATCH, None, None
        loss = torch.zeros((), device=passes.device)

        def attempt(work: Callable[[], Any], size: int, otherwise: tuple) -> Any:
            nonlocal failure
            try:
                return passes.recovering(work, lambda: size, self.parameters, buffers)
            except Exception as error:
                failure = error
                return otherwise

        if batch is not NO_BATCH:
            x, y = attempt(lambda: passes.forward.prepare(batch, passes.device), nested.batch_size(batch), NO_BATCH)
        rows, counts, size, mass = self._share(x, y)
        if x is not None:
            own = nested.rows((x, y), rows)
            with passes.keeping_buffers():
                loss, y_pred = attempt(lambda: passes.part(own[0], own[1], mass), rows.stop - rows.start, (loss, None))
        if not counts:
            set_aside(self.parameters)
        kinds = [0 if p.grad is None else _SPARSE if p.grad.is_sparse else _DENSE for p in self.parameters]
        failed, *agreed = self.sharing.agree([failure is not None, *kinds])
        if failed:
            self.team.raise_together(failure)
        weight = counts * (rows.stop - rows.start) / size
        if same:
            y_pred = nested.map_tensors(lambda part: _spread(part, rows, size, weight), y_pred)
        loss, changes = loss.float() * counts, [change * weight for change in buffers.changes()] if buffers else []
        self._add_up(agreed, [loss, *changes, *nested.tensors_in(y_pred if same else None)])
        if buffers:
            buffers.restore_changed(changes)
        if not passes.transform:
            return loss, loss
        return loss, NO_BATCH if batch is NO_BATCH else passes.transform(x, y, y_pred, loss)

    def _share(self, x: Any, y: Any) -> tuple[slice, bool, int, Any]:
        """This process's rows and whether they count, and the size and the mass of the global batch."""
        size = 0 if x is None else nested.batch_size((x, y))
        mass = self.passes.mass(x, y) if size else 0
        if self.sharing.same:
            least = 2 if size < _FEW * self.team.size and has_batch_norm(self.sharing.model) else 1
            return *self.sharing.part(size, least), size, mass
        sizes, masses = zip(*self.team.gather((size, float(mass))))
        return slice(0, size), size > 0, sum(sizes), sum(masses) or 1

    def _add_up(self, kinds: list[float], others: list[Tensor]) -> None:
        """A parameter that no process has used keeps no gradient, so that momentum and decay leave it alone."""
        used = [(parameter, kind) for parameter, kind in zip(self.parameters, kinds) if kind]
        gradients = [_dense_gradient(parameter) for parameter, _ in used]
        _together([*gradients, *others], self.team.add_up)
        for (parameter, kind), gradient in zip(used, gradients):
            parameter.grad = gradient.to_sparse(1) if kind == _SPARSE else gradient


def _dense_gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()


def _spread(part: Tensor, rows: slice, size: int, weight: float) -> Tensor:
    """A prediction of some rows, in a form whose sum over the processes is that of the batch."""
    each, rest = divmod(len(part) if part.ndim else 0, rows.stop - rows.start)  # a sample may have several rows
    if rest or not each:
        return (part * weight).contiguous()
    whole = part.new_zeros(size * each, *part.shape[1:])
    if weight:
        whole[rows.start * each : rows.stop * each] = part
    return whole
