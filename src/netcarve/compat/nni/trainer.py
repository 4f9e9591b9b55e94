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
from netcarve.kernels.views import run_leniently

log = logging.getLogger(__package__)


def show_log() -> None:
    """Print the log, as NNI does, unless the script has set logging up."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO if team().leads else logging.WARNING)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler(sys.stdout))


def to_contiguous(outputs: Any) -> Any:
    """Undo the kernels' channels-last layout, which a `view` in a loss or a metric may refuse."""
    return nested.map_tensors(Tensor.contiguous, outputs)


class Trainer:
    """The base class of trainers. A subclass overrides `train_one_epoch` and `validate_one_epoch`.

    Args:
        model: The supernet.
        mutator: Decides its mutables.
        loss: A function of the outputs and the targets.
        metrics: A function of the same, which returns numbers by name for the log.
        optimizer: The optimizer of the model's weights.
        num_epochs: How many epochs `train` runs.
        dataset_train: The training data.
        dataset_valid: The validation data.
        batch_size: The size of a batch, for a trainer that makes its own loaders.
        workers: How many processes each of those loaders has.
        device: Where to train. With None, a GPU if there is one.
        log_frequency: How many steps lie between lines of the log. With None, no step is logged.
        callbacks: What to call before and after each epoch.
    """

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
        self.model, self.mutator = model, mutator
        self.loss, self.metrics = loss, metrics
        self.optimizer = optimizer
        self.num_epochs = num_epochs
        self.dataset_train, self.dataset_valid = dataset_train, dataset_valid
        self.batch_size, self.workers = batch_size, workers
        self.log_frequency = log_frequency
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
        """Run all the epochs and, if `validate` is set, validate after each."""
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
        """Pass over the validation data once. The averages are then in `meters`."""
        self.validate_one_epoch(-1)

    def export(self, file: str | os.PathLike[str]) -> None:
        """Write the mutator's final architecture to `file`, as JSON."""
        choices = dict(sorted(self.mutator.export().items()))
        if team().leads:
            write_json(Path(file), choices)

    def checkpoint(self) -> None:
        raise NotImplementedError(
            "NNI's trainers have no checkpoint. Use ModelCheckpoint, or netcarve.search to resume."
        )

    def enable_visualization(self) -> None:
        log.warning("There is no graph for NNI's viewer here. Training goes on without it.")

    def _weights_engine(self, max_grad_norm: float | None, loss: Any = None, **options: Any) -> Engine:
        return create_supervised_trainer(
            self.model,
            self.optimizer,
            loss or self.loss,
            self.device,
            output_transform=lambda x, y, outputs, loss: (outputs, y, loss),
            model_transform=to_contiguous,
            max_grad_norm=max_grad_norm,
            **options,
        )

    def _run_epoch(self, epoch: int, title: str, batches: Iterable[Any], count: Any, step: Callable) -> None:
        """Run `step` on each batch. It returns (outputs, targets, loss), or a list of one such from each process."""
        self.meters = meters = AverageMeterGroup()
        with accelerated(self.model):
            for index, batch in enumerate(batches):
                result = step(batch)
                parts = result if isinstance(result, list) else [result]
                for outputs, targets, loss in parts:
                    # Most old scripts' top-5 accuracy has a `view` that today's PyTorch refuses.
                    meters.update({**run_leniently(self.metrics, outputs, targets), "loss": loss.item()})
                if self.log_frequency and index % self.log_frequency == 0:
                    log.info(
                        "Epoch [%s/%s] %s [%s/%s]  %s", epoch + 1, self.num_epochs, title, index + 1, count, meters
                    )

    def _with_loss(self, x: Any, y: Any, outputs: Any) -> tuple:
        return outputs, y, self.loss(outputs, y)

    def _validate(self, epoch: int, loader: Any) -> None:
        self.mutator.eval()

        def step(batch: Any) -> Any:
            with torch.no_grad():
                self.mutator.reset()
            output = evaluate(batch)
            return evaluator.state.parts or output

        evaluator = create_supervised_evaluator(
            self.model, None, self.device, model_transform=to_contiguous, output_transform=self._with_loss
        )
        with evaluator.stepping(loader) as evaluate:
            self._run_epoch(epoch, "Validation Step", loader, batch_count(loader), step)


def batch_count(loader: Any) -> Any:
    return len(loader) if hasattr(loader, "__len__") else "?"
