"""Applies a learning-rate schedule to an optimizer."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from netcarve.errors import InputError


class Rates:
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
