"""What a trainer calls around each epoch."""

import os
from pathlib import Path
from typing import Any

import torch

from netcarve.engine.processes import team
from netcarve.errors import InputError
from netcarve.files import atomic
from netcarve.wrappers import unwrapped


class Callback:
    """The base class of callbacks. Override `on_epoch_begin` or `on_epoch_end`, which get the epoch, counted from 0."""

    model: Any = None
    mutator: Any = None
    trainer: Any = None

    def build(self, model: Any, mutator: Any, trainer: Any) -> None:
        """Keep the `model`, the `mutator` and the `trainer` as attributes. The trainer calls this once."""
        self.model = model
        self.mutator = mutator
        self.trainer = trainer

    def on_epoch_begin(self, epoch: int) -> None:
        """Run before an epoch trains."""

    def on_epoch_end(self, epoch: int) -> None:
        """Run after an epoch has trained and validated."""

    def on_batch_begin(self, epoch: int) -> None:
        """As in NNI, no trainer calls this."""

    def on_batch_end(self, epoch: int) -> None:
        """As in NNI, no trainer calls this."""


class LRSchedulerCallback(Callback):
    """Steps the learning-rate `scheduler` after each epoch. The only `mode` is "epoch"."""

    def __init__(self, scheduler: Any, mode: str = "epoch") -> None:
        if mode != "epoch":
            raise InputError(f"LRSchedulerCallback steps once an epoch, so mode must be 'epoch', not {mode!r}.")
        self.scheduler, self.mode = scheduler, mode

    def on_epoch_end(self, epoch: int) -> None:
        self.scheduler.step()


class _Checkpoint(Callback):
    def __init__(self, checkpoint_dir: str | os.PathLike[str]) -> None:
        self.checkpoint_dir = checkpoint_dir
        os.makedirs(checkpoint_dir, exist_ok=True)


class ArchitectureCheckpoint(_Checkpoint):
    """Writes the mutator's architecture to `checkpoint_dir`/epoch_N.json after each epoch."""

    def on_epoch_end(self, epoch: int) -> None:
        self.trainer.export(os.path.join(self.checkpoint_dir, f"epoch_{epoch}.json"))


class ModelCheckpoint(_Checkpoint):
    """Writes the model's state dict to `checkpoint_dir`/epoch_N.pth.tar after each epoch."""

    def on_epoch_end(self, epoch: int) -> None:
        if not team().leads:
            return
        with atomic(Path(self.checkpoint_dir, f"epoch_{epoch}.pth.tar")) as file:
            torch.save(unwrapped(self.model).state_dict(), file)
