"""The trainers' common part. Their steps run on netcarve's engine."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.compat.nni.callbacks import Callback
from netcarve.compat.nni.mutator import Mutator
from netcarve.compat.nni.utils import AverageMeterGroup
from netcarve.engine import Engine, create_supervised_evaluator, create_supervised_trainer, devices, host, nested
from netcarve.engine.processes import team
from netcarve.files import write_json
from netcarve.kernels import accelerated

log = logging.getLogger(__package__)


def show_log() -> None:
    """NNI prints its log unless the script has set logging up."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO if team().leads else logging.WARNING)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler(sys.stdout))


def usual_layout(outputs: Any) -> Any:
    """The kernels leave maps channels-last, which a `view` in a loss or a metric may refuse."""
    return nested.map_tensors(Tensor.contiguous, outputs)


class Trainer:
    """A subclass has `train_one_epoch` and `validate_one_epoch`."""

    def __init__(
        self,
        model: nn.Module,
        mutator: Mutator,
        loss: Callable[[Any, Any], Tensor],
        metrics: Callable[[Any, Any], dict[str, Any]],
        optimizer: torch.optim.Optimizer,
        num_epochs: int,
        dataset_train: Any,
        dataset_valid: Any,
        batch_size: int,
        workers: int,
        device: Any,
        log_frequency: int | None,
        callbacks: Sequence[Callback] | None,
    ) -> None:
        self.device = devices.usable("auto")[0].device if device is None else devices.named(device)
        self.model, self.mutator, self.loss, self.metrics, self.optimizer = model, mutator, loss, metrics, optimizer
        self.num_epochs, self.dataset_train, self.dataset_valid = num_epochs, dataset_train, dataset_valid
        self.batch_size, self.workers, self.log_frequency = batch_size, workers, log_frequency
        self.callbacks = list(callbacks or ())
        self._weights_engine(None)  # which moves the model, the loss and the optimizer's state
        mutator.to(self.device)
        for callback in self.callbacks:
            callback.build(model, mutator, self)
        show_log()

    def train_one_epoch(self, epoch: int) -> None:
        raise NotImplementedError

    def validate_one_epoch(self, epoch: int) -> None:
        raise NotImplementedError

    def train(self, validate: bool = True) -> None:
        for epoch in range(self.num_epochs):
            for callback in self.callbacks:
                callback.on_epoch_begin(epoch)
            with host.keeping_memory(True):
                self.train_one_epoch(epoch)
                if validate:
                    self.validate_one_epoch(epoch)
            for callback in self.callbacks:
                callback.on_epoch_end(epoch)

    def validate(self) -> None:
        self.validate_one_epoch(-1)

    def export(self, file: str | os.PathLike[str]) -> None:
        choices = dict(sorted(self.mutator.export().items()))
        if team().leads:
            write_json(Path(file), choices)

    def checkpoint(self) -> None:
        raise NotImplementedError(
            "NNI's trainers have no checkpoint. Use ModelCheckpoint, or netcarve.search to resume."
        )

    def enable_visualization(self) -> None:
        log.warning("There is no graph for NNI's viewer here. Training goes on without it.")

    def _weights_engine(self, max_grad_norm: float | None, **options: Any) -> Engine:
        return create_supervised_trainer(
            *(self.model, self.optimizer, self.loss, self.device),
            output_transform=lambda x, y, outputs, loss: (outputs, y, loss),
            model_transform=usual_layout,
            max_grad_norm=max_grad_norm,
            **options,
        )

    def _epoch(self, epoch: int, title: str, batches: Iterable[Any], count: Any, step: Callable[[Any], Any]) -> None:
        """A step gives the outputs, the targets and the loss, or a list of those of several processes."""
        self.meters = meters = AverageMeterGroup()
        with accelerated(self.model):
            for index, batch in enumerate(batches):
                for outputs, targets, loss in parts if isinstance(parts := step(batch), list) else [parts]:
                    meters.update({**self.metrics(outputs, targets), "loss": loss.item()})
                if self.log_frequency and index % self.log_frequency == 0:
                    log.info(
                        "Epoch [%s/%s] %s [%s/%s]  %s", epoch + 1, self.num_epochs, title, index + 1, count, meters
                    )

    def _validate(self, epoch: int, loader: Any) -> None:
        self.mutator.eval()

        def transform(x: Any, y: Any, outputs: Any) -> tuple:
            return outputs, y, self.loss(outputs, y)

        def step(batch: Any) -> Any:
            with torch.no_grad():
                self.mutator.reset()
            output = evaluate(batch)
            return evaluator.state.parts or output

        evaluator = create_supervised_evaluator(
            self.model, None, self.device, model_transform=usual_layout, output_transform=transform
        )
        with evaluator.stepping(loader) as evaluate:
            self._epoch(epoch, "Validation Step", loader, length(loader), step)


def length(loader: Any) -> Any:
    return len(loader) if hasattr(loader, "__len__") else "?"
