"""The supervised training step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from netcarve.engine import nested
from netcarve.engine.devices import Device
from netcarve.engine.events import Events
from netcarve.engine.finite import CHECK_EVERY, FiniteGuard
from netcarve.engine.forward import Forward
from netcarve.engine.loop import Engine
from netcarve.engine.passes import Passes, return_gradients, take_gradients
from netcarve.engine.placement import Placement
from netcarve.engine.rates import Rates
from netcarve.engine.recovery import Recovery, is_out_of_memory
from netcarve.engine.replicas import Replicas
from netcarve.engine.sharing import NO_BATCH, Sharing
from netcarve.engine.snapshots import Snapshot
from netcarve.errors import InputError, NetcarveError
from netcarve.kernels.in_place import is_foreign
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
    """Return an engine that trains `model` on `(inputs, targets)` batches. Its output is the detached loss.

    Args:
        model: The network to train.
        optimizer: Updates the model's parameters. Its state follows them to `device`.
        loss_fn: Gives the loss of `(predictions, targets)`. The default is `model.loss(inputs, outputs, targets)`.
        device: Where the model, the loss and the batches are moved. None and "auto" mean where the model is.
        non_blocking: Whether batches are copied to the device asynchronously.
        prepare_batch: Turns `(batch, device=, non_blocking=)` into `(inputs, targets)`.
        model_transform: Is applied to the model's output.
        output_transform: Turns `(inputs, targets, predictions, loss)` into the engine's output.
        deterministic: Only holds its place in Ignite's order. A resumed run always replays its data.
        amp_mode: "amp" computes in bfloat16 where the hardware has it, and "bf16" everywhere.
        scaler: Only holds its place in Ignite's order. bfloat16 needs no loss scaling.
        gradient_accumulation_steps: The number of batches in one update.
        model_fn: Is called as `model_fn(model, inputs)` in place of the model.
        schedule: A function from the step, counted from 0, to the learning rate; or a torch scheduler.
        schedule_unit: Whether the schedule advances by "step" or by "epoch".
        micro_batch: The most samples in one pass. Running out of memory lowers it.
        recompute: Whether activations are computed again in backward. Running out of memory turns it on.
        max_grad_norm: The norm that the gradients are clipped to.
        differentiate: Is called as `differentiate(backward, batch)` in place of a step's one pass. It leaves the
            gradients and returns the loss. Each `backward(batch)` adds a batch's gradients and returns its loss.
    """
    if gradient_accumulation_steps < 1 or (micro_batch is not None and micro_batch < 1):
        raise InputError("gradient_accumulation_steps and micro_batch must be at least 1.")
    forward = Forward(model, non_blocking, prepare_batch, model_transform, amp_mode, model_fn)
    rates = Rates(optimizer, schedule, schedule_unit)
    recovery = Recovery(model, training=True, micro_batch=micro_batch, recompute=recompute)
    placement = Placement(model, device, (loss_fn,), optimizer)
    placement.move()
    passes = Passes(forward, loss_fn, recovery, output_transform, gradient_accumulation_steps)
    step = _TrainingStep(passes, placement, rates, max_grad_norm, differentiate)
    engine = Engine(step)
    engine.add_event_handler(Events.EPOCH_COMPLETED, rates.after_epoch)
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=CHECK_EVERY), step.guard.poll)
    engine.add_event_handler(Events.COMPLETED, step.guard.flush)
    return engine


@dataclass(eq=False)
class _TrainingStep:
    passes: Passes
    placement: Placement
    rates: Rates
    max_grad_norm: float | None
    differentiate: Callable[..., Tensor] | None

    def __post_init__(self) -> None:
        self.model = self.passes.forward.model
        self.optimizer = self.rates.optimizer
        self.recovery = self.passes.recovery
        self.guard = FiniteGuard()
        self.sharing = Sharing(self.model)
        self.replicas: Replicas | None = None
        self._buffers: Snapshot | None = None

    @contextmanager
    def running(self, engine: Engine) -> Iterator[None]:
        self.placement.start()
        device = self.placement.device
        self.guard.start(device)
        self.passes.start(device)
        self.model.train()
        with torch.enable_grad(), self.sharing.running(device, engine.state.dataloader):
            self.replicas = self._buffers = None
            if self.sharing.team.size > 1:  # keep all parameters equal, also those that another optimizer steps
                others = (parameter for module in self.placement.modules for parameter in module.parameters())
                self.replicas = Replicas(self.sharing, self.passes, list(dict.fromkeys([*self.parameters(), *others])))
            yield

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def __call__(self, engine: Engine, batch: Any) -> Any:
        self.placement.reclaim()
        if not self.model.training:
            self.model.train()
        passes = self.passes
        parameters = self.parameters()
        step, accumulated = divmod(engine.state.iteration - 1, passes.accumulate)
        held = take_gradients(parameters)
        if accumulated == 0:  # they belong to the last update
            held.clear()
        self._buffers = buffers = passes.snapshot_buffers(self._buffers)
        try:
            if self.replicas:  # they retry each pass, since the others cannot go back over one that is done
                loss, output = self._backward(batch)
            else:
                loss, output = passes.retry(
                    lambda: self._backward(batch), lambda: nested.batch_size(batch), parameters, buffers
                )
        finally:
            return_gradients(held)
        self.guard.inspect(loss, [p.grad for p in parameters if p.grad is not None], buffers)
        if accumulated == passes.accumulate - 1:
            self.rates.before_update(step, engine.state.epoch - 1)
            self._update(self.placement.device)
            self.rates.after_update(loss)
        engine.state.parts = [] if output is NO_BATCH else None
        return engine.state.output if output is NO_BATCH else output

    def _backward(self, batch: Any) -> tuple[Tensor, Any]:
        """Add the batch's gradients. Return its loss, and the step's output."""
        backward = (self.replicas or self.passes).backward_batch
        if self.differentiate is None:
            return backward(batch)
        if is_foreign(self.differentiate) and batch is not NO_BATCH:  # it may change the batch, which a retry needs
            batch = nested.copied(batch)
        loss = self.differentiate(lambda other: backward(other)[0], batch)
        return loss, loss

    def _update(self, device: torch.device) -> None:
        try:
            if self.max_grad_norm is not None:
                foreach = None if device.type == "mps" else True
                nn.utils.clip_grad_norm_(self.parameters(), self.max_grad_norm, foreach=foreach)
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
        return state | {"gradients": [p.grad for p in self.parameters()] if self.passes.accumulate > 1 else []}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in ("rates", "recovery", "guard"):
            getattr(self, name).load_state_dict(saved[name])
        for parameter, gradient in zip(self.parameters(), saved["gradients"]):
            parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)
