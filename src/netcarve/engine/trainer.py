"""The supervised training step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from netcarve.engine import nested
from netcarve.engine.devices import Device
from netcarve.engine.events import Events
from netcarve.engine.finite import CHECK_EVERY, FiniteGuard
from netcarve.engine.forward import Forward
from netcarve.engine.loop import Engine
from netcarve.engine.placement import Placement, own_loss
from netcarve.engine.recompute import recomputing
from netcarve.engine.recovery import Recovery, is_out_of_memory
from netcarve.engine.snapshots import Slot, Snapshot, buffer_slots, random_state, set_random_state
from netcarve.errors import InputError, NetcarveError
from netcarve.schedules import Schedule


def create_supervised_trainer(
    model: nn.Module,
    optimizer: Optimizer,
    loss_fn: Callable[[Any, Any], Tensor] | None = None,
    device: Device = None,
    non_blocking: bool = False,
    prepare_batch: Callable[..., Any] | None = None,
    model_transform: Callable[[Any], Any] | None = None,
    output_transform: Callable[[Any, Any, Any, Tensor], Any] | None = None,
    deterministic: bool = False,
    amp_mode: str | None = None,
    scaler: Any = False,
    gradient_accumulation_steps: int = 1,
    model_fn: Callable[[nn.Module, Any], Any] | None = None,
    *,
    schedule: Schedule | LRScheduler | None = None,
    schedule_unit: str = "step",
    micro_batch: int | None = None,
    recompute: bool = False,
    max_grad_norm: float | None = None,
    differentiate: Callable[[Callable[[Any], Tensor], Any], Tensor] | None = None,
) -> Engine:
    """An engine that trains `model` on `(inputs, targets)` batches. Its output is the detached loss.

    Without `loss_fn`, the model's own `loss(inputs, outputs, targets)` is used. `schedule` is a function
    from the step (or the epoch, by `schedule_unit`) to the learning rate, or a torch scheduler.
    `micro_batch` and `recompute` start as lean as running out of memory would otherwise make it.
    `differentiate(backward, batch)` replaces a step's one pass: it leaves gradients and returns the loss, and
    each `backward(batch)` that it calls adds a batch's gradients and returns its loss.

    `deterministic` and `scaler` hold their places in Ignite's order and change nothing: a resumed run
    always replays its data, and mixed precision is bfloat16, which needs no loss scaling.
    """
    if gradient_accumulation_steps < 1 or (micro_batch is not None and micro_batch < 1):
        raise InputError("gradient_accumulation_steps and micro_batch must be at least 1.")
    forward = Forward(model, non_blocking, prepare_batch, model_transform, amp_mode, model_fn)
    rates = _Rates(optimizer, schedule, schedule_unit)
    recovery = Recovery(model, True, micro_batch, recompute)
    placement = Placement(model, device, (loss_fn,), optimizer)
    placement.move()
    step = _Step(forward, loss_fn, placement, rates, recovery, output_transform, gradient_accumulation_steps)
    step.max_grad_norm, step.differentiate = max_grad_norm, differentiate
    engine = Engine(step)
    engine.add_event_handler(Events.EPOCH_COMPLETED, rates.after_epoch)
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=CHECK_EVERY), step.guard.poll)
    engine.add_event_handler(Events.COMPLETED, step.guard.settle)
    return engine


class _Rates:
    """Sets the learning rate before an update, or steps a torch scheduler after it."""

    def __init__(self, optimizer: Optimizer, schedule: Any, unit: str) -> None:
        if unit not in ("step", "epoch"):
            raise InputError(f"schedule_unit must be 'step' or 'epoch', not {unit!r}.")
        self.optimizer = optimizer
        self.scheduler = schedule if hasattr(schedule, "step") else None
        self.function = None if self.scheduler else schedule
        self.on_plateau = isinstance(schedule, ReduceLROnPlateau)
        self.by_epoch = unit == "epoch" or self.on_plateau
        self.losses: list[Tensor] = []
        if self.function is not None and not callable(self.function):
            raise InputError(f"schedule must be a function of the step or a torch scheduler, not {schedule!r}.")

    def before_update(self, step: int, epoch: int) -> None:
        if self.function:
            rate = self.function(epoch if self.by_epoch else step)
            for group in self.optimizer.param_groups:
                group["lr"] = rate * group.get("lr_scale", 1)

    def after_update(self, loss: Tensor) -> None:
        if self.on_plateau:
            self.losses.append(loss)
        elif self.scheduler and not self.by_epoch:
            self.scheduler.step()

    def after_epoch(self) -> None:
        if self.scheduler and self.on_plateau and self.losses:
            self.scheduler.step(torch.stack([loss.cpu() for loss in self.losses]).nanmean().item())
            self.losses = []
        elif self.scheduler and self.by_epoch and not self.on_plateau:
            self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return {"scheduler": self.scheduler and self.scheduler.state_dict(), "losses": list(self.losses)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.losses = list(saved["losses"])
        if self.scheduler and saved["scheduler"]:
            self.scheduler.load_state_dict(saved["scheduler"])


class _Step:
    max_grad_norm: float | None
    differentiate: Callable[..., Tensor] | None

    def __init__(
        self,
        forward: Forward,
        loss_fn: Any,
        placement: Placement,
        rates: _Rates,
        recovery: Recovery,
        output_transform: Callable[..., Any] | None,
        accumulate: int,
    ) -> None:
        self.forward, self.loss_fn, self.placement, self.rates = forward, loss_fn, placement, rates
        self.recovery, self.output_transform, self.accumulate = recovery, output_transform, accumulate
        self.model, self.optimizer = forward.model, rates.optimizer
        self.own_loss: Any = own_loss(self.model) if loss_fn is None else None
        self.guard = FiniteGuard()
        self.slots: list[Slot] = []

    @contextmanager
    def running(self, engine: Engine) -> Iterator[None]:
        self.placement.start()
        self.guard.start(self.placement.device)
        self.slots = buffer_slots(self.model)
        self.model.train()
        with torch.enable_grad():
            yield

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def __call__(self, engine: Engine, batch: Any) -> Any:
        self.placement.hold()
        if not self.model.training:
            self.model.train()
        device, parameters = self.placement.device, self.parameters()
        step, within = divmod(engine.state.iteration - 1, self.accumulate)
        # Gradients of earlier batches are set aside, so that a failed attempt cannot spoil them.
        held = [(p, p.grad) for p in parameters if p.grad is not None] if within else []
        for parameter in parameters:
            parameter.grad = None
        buffers = Snapshot(table[name] for table, name in self.slots) if self.slots else None
        drawn = random_state(device)

        def undo() -> None:
            for parameter in parameters:
                parameter.grad = None
            if buffers:
                buffers.restore()
            set_random_state(drawn, device)

        def work() -> tuple[Tensor, Any]:
            if self.differentiate is None:
                return self._gradients(batch, device)
            loss = self.differentiate(lambda other: self._gradients(other, device)[0], batch)
            return loss, loss

        try:
            loss, output = self.recovery.run(work, undo, lambda: nested.batch_size(batch), device)
        finally:
            for parameter, gradient in held:
                parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)
        self.guard.inspect(loss, [p.grad for p in parameters if p.grad is not None], buffers)
        if within == self.accumulate - 1:
            self.rates.before_update(step, engine.state.epoch - 1)
            self._update(device)
            self.rates.after_update(loss)
        return output

    def _gradients(self, batch: Any, device: torch.device) -> tuple[Tensor, Any]:
        x, y = self.forward.prepare(batch, device)
        pieces = self.recovery.pieces(nested.batch_size((x, y))) if self.recovery.micro_batch else 1
        with recomputing(self.model, device) if self.recovery.recompute else nullcontext():
            if pieces == 1:
                loss, y_pred = self._backward(x, y, None, device)
            else:
                parts = nested.split((x, y), pieces)
                done = [self._backward(part[0], part[1], self._share(part, (x, y)), device) for part in parts]
                loss = torch.stack([loss for loss, _ in done]).sum()
                y_pred = nested.join([y_pred for _, y_pred in done])
        return loss, self.output_transform(x, y, y_pred, loss) if self.output_transform else loss

    def _backward(self, x: Any, y: Any, share: Any, device: torch.device) -> tuple[Tensor, Any]:
        with self.forward.precision(device):
            y_pred = self.forward(x)
            loss = self.own_loss(x, y_pred, y) if self.loss_fn is None else self.loss_fn(y_pred, y)
        if isinstance(share, Tensor):  # a piece whose targets are all ignored has the mean 0 / 0
            loss = torch.where(share > 0, loss * share, 0)
        elif share is not None:
            loss = loss * share
        (loss if self.accumulate == 1 else loss / self.accumulate).backward()
        return loss.detach(), nested.map_tensors(Tensor.detach, y_pred) if self.output_transform else None

    def _share(self, part: Any, whole: Any) -> Any:
        """A piece's weight in the loss of the whole batch."""
        loss = self.loss_fn
        if getattr(loss, "reduction", None) == "sum":
            return None
        if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and not whole[1].is_floating_point():

            def mass(targets: Tensor) -> Tensor:
                counted = targets != loss.ignore_index
                return (counted if loss.weight is None else loss.weight[targets * counted] * counted).sum()

            return mass(part[1]) / mass(whole[1])
        return nested.batch_size(part) / nested.batch_size(whole)

    def _update(self, device: torch.device) -> None:
        try:
            if self.max_grad_norm is not None:
                nn.utils.clip_grad_norm_(self.parameters(), self.max_grad_norm, foreach=device.type == "cpu" or None)
            self.guard.step(self.optimizer)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise NetcarveError(
                f"Out of memory on {device} inside the optimizer, whose update may be half done. Resume from "
                "the last checkpoint with more memory free, or use a smaller network."
            ) from error

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name).state_dict() for name in ("rates", "recovery", "guard")}
        return state | {"gradients": [p.grad for p in self.parameters()] if self.accumulate > 1 else []}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in ("rates", "recovery", "guard"):
            getattr(self, name).load_state_dict(saved[name])
        for parameter, gradient in zip(self.parameters(), saved["gradients"]):
            parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)
