"""The supervised training step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
from netcarve.engine.passes import Passes, give_back, set_aside
from netcarve.engine.placement import Placement
from netcarve.engine.rates import Rates
from netcarve.engine.recovery import Recovery, is_out_of_memory
from netcarve.engine.replicas import Replicas
from netcarve.engine.sharing import NO_BATCH, Sharing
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
    rates = Rates(optimizer, schedule, schedule_unit)
    recovery = Recovery(model, True, micro_batch, recompute)
    placement = Placement(model, device, (loss_fn,), optimizer)
    placement.move()
    step = _Step(Passes(forward, loss_fn, recovery, output_transform, gradient_accumulation_steps), placement, rates)
    step.max_grad_norm, step.differentiate = max_grad_norm, differentiate
    engine = Engine(step)
    engine.add_event_handler(Events.EPOCH_COMPLETED, rates.after_epoch)
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=CHECK_EVERY), step.guard.poll)
    engine.add_event_handler(Events.COMPLETED, step.guard.settle)
    return engine


class _Step:
    max_grad_norm: float | None
    differentiate: Callable[..., Tensor] | None

    def __init__(self, passes: Passes, placement: Placement, rates: Rates) -> None:
        self.passes, self.placement, self.rates = passes, placement, rates
        self.model, self.optimizer = passes.forward.model, rates.optimizer
        self.recovery, self.accumulate = passes.recovery, passes.accumulate
        self.guard, self.sharing = FiniteGuard(), Sharing(self.model)
        self.replicas: Replicas | None = None

    @contextmanager
    def running(self, engine: Engine) -> Iterator[None]:
        self.placement.start()
        self.guard.start(device := self.placement.device)
        self.passes.start(device)
        self.model.train()
        with torch.enable_grad(), self.sharing.running(device, engine.state.dataloader):
            self.replicas = None
            if self.sharing.team.size > 1:  # also those that another optimizer steps
                others = (parameter for module in self.placement.modules for parameter in module.parameters())
                self.replicas = Replicas(self.sharing, self.passes, list(dict.fromkeys([*self.parameters(), *others])))
            yield

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def __call__(self, engine: Engine, batch: Any) -> Any:
        self.placement.hold()
        if not self.model.training:
            self.model.train()
        parameters, passes = self.parameters(), self.passes
        step, within = divmod(engine.state.iteration - 1, self.accumulate)
        held, buffers = set_aside(parameters), passes.buffers()
        if not within:
            held.clear()

        def work() -> tuple[Tensor, Any]:
            whole = (self.replicas or passes).whole
            if self.differentiate is None:
                return whole(batch)
            loss = self.differentiate(lambda other: whole(other)[0], batch)
            return loss, loss

        try:
            if self.replicas:  # they retry each pass, since the others cannot go back over one that is done
                loss, output = work()
            else:
                loss, output = passes.recovering(work, lambda: nested.batch_size(batch), parameters, buffers)
        finally:
            give_back(held)
        self.guard.inspect(loss, [p.grad for p in parameters if p.grad is not None], buffers)
        if within == self.accumulate - 1:
            self.rates.before_update(step, engine.state.epoch - 1)
            self._update(self.placement.device)
            self.rates.after_update(loss)
        engine.state.parts = [] if output is NO_BATCH else None
        return engine.state.output if output is NO_BATCH else output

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
