"""NNI's form of P-DARTS: a DARTS search for each stage, each deeper and with fewer candidates."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from netcarve.compat.nni.callbacks import Callback, LRSchedulerCallback
from netcarve.compat.nni.darts import DartsMutator, DartsTrainer
from netcarve.compat.nni.mutables import LayerChoice
from netcarve.compat.nni.mutator import Mutator
from netcarve.compat.nni.trainer import log
from netcarve.errors import InputError

Switches = dict[str, list[bool]]


class PdartsMutator(DartsMutator):
    """Removes from `model` the candidates that earlier stages have dropped, and mixes the others.

    Args:
        model: The supernet, with all its candidates.
        pdarts_epoch_index: The stage, from 0.
        pdarts_num_to_drop: For each stage, how many candidates of each layer choice are dropped after it.
        switches: For each key, which candidates are left, as `drop_paths` gave them.
    """

    def __init__(
        self,
        model: nn.Module,
        pdarts_epoch_index: int,
        pdarts_num_to_drop: Sequence[int],
        switches: Mapping[str, Sequence[bool]] | None = None,
    ) -> None:
        layers = [module for module in model.modules() if isinstance(module, LayerChoice)]
        given = switches or {}
        left = {layer.key: list(given.get(layer.key, [True] * len(layer))) for layer in layers}
        for layer in layers:
            layer.keep([name for name, is_left in zip(layer.names, left[layer.key]) if is_left])
        super().__init__(model)
        self.pdarts_epoch_index, self.pdarts_num_to_drop = pdarts_epoch_index, pdarts_num_to_drop
        self.switches: Switches = left

    def drop_paths(self) -> Switches:
        """Return the switches of the next stage: without each layer choice's weakest candidates."""
        count = self.pdarts_num_to_drop[self.pdarts_epoch_index]
        switches = {}
        for key, logits in self.choices.items():
            weakest = logits.detach()[:-1].argsort()[:count].tolist()
            switches[key] = self._among_all(key, [index not in weakest for index in range(len(logits) - 1)])
        return switches

    def export(self) -> dict[str, Any]:
        """Return a mask for each key, over the candidates that the model had before any was dropped."""
        masks = {key: mask.tolist() for key, mask in self.sample_final().items()}
        return masks | {key: self._among_all(key, masks[key]) for key in self.switches}

    def _among_all(self, key: str, flags: list[bool]) -> list[bool]:
        """Spread flags for the candidates that are left over all the candidates."""
        remaining = iter(flags)
        return [next(remaining) if is_left else False for is_left in self.switches[key]]


class PdartsTrainer:
    """Runs a `DartsTrainer` for each stage. Its callbacks take a stage for an epoch.

    Args:
        model_creator: Turns a number of layers into `(model, loss, optimizer, scheduler or None)`.
        init_layers: The number of layers to which `pdarts_num_layers` are added.
        num_epochs: The epochs of each stage.
        pdarts_num_layers: The layers that each stage adds.
        pdarts_num_to_drop: How many candidates of each layer choice are dropped after each stage.
        mutator: Has no effect, as in NNI. Each stage has a `PdartsMutator`.

    The other arguments are those of `DartsTrainer`.
    """

    mutator: PdartsMutator
    trainer: DartsTrainer

    def __init__(
        self,
        model_creator: Callable[[int], tuple],
        init_layers: int,
        metrics: Callable[[Any, Any], dict[str, Any]],
        num_epochs: int,
        dataset_train: Any,
        dataset_valid: Any,
        pdarts_num_layers: Sequence[int] = (0, 6, 12),
        pdarts_num_to_drop: Sequence[int] = (3, 2, 1),
        mutator: Mutator | None = None,
        batch_size: int = 64,
        workers: int = 4,
        device: Any = None,
        log_frequency: int | None = None,
        callbacks: Sequence[Callback] | None = None,
        unrolled: bool = False,
    ) -> None:
        if len(pdarts_num_layers) < len(pdarts_num_to_drop):
            raise InputError("pdarts_num_layers needs a value for each stage, as pdarts_num_to_drop has.")
        self.model_creator, self.init_layers = model_creator, init_layers
        self.pdarts_num_layers, self.pdarts_num_to_drop = pdarts_num_layers, pdarts_num_to_drop
        self.callbacks = list(callbacks or ())
        self.darts_parameters: dict[str, Any] = {
            "metrics": metrics,
            "num_epochs": num_epochs,
            "dataset_train": dataset_train,
            "dataset_valid": dataset_valid,
            "batch_size": batch_size,
            "workers": workers,
            "device": device,
            "log_frequency": log_frequency,
            "unrolled": unrolled,
        }

    def train(self) -> None:
        """Run all the stages."""
        switches = None
        for stage in range(len(self.pdarts_num_to_drop)):
            model, loss, optimizer, scheduler = self.model_creator(self.init_layers + self.pdarts_num_layers[stage])
            self.mutator = PdartsMutator(model, stage, self.pdarts_num_to_drop, switches)
            self._require_candidates(self.pdarts_num_to_drop[stage:-1])
            for callback in self.callbacks:
                callback.build(model, self.mutator, self)
                callback.on_epoch_begin(stage)
            stepping = [] if scheduler is None else [LRSchedulerCallback(scheduler)]
            self.trainer = DartsTrainer(
                model, loss, optimizer=optimizer, mutator=self.mutator, callbacks=stepping, **self.darts_parameters
            )
            log.info("Stage [%s/%s]", stage + 1, len(self.pdarts_num_to_drop))
            self.trainer.train()
            switches = self.mutator.drop_paths()
            for callback in self.callbacks:
                callback.on_epoch_end(stage)

    def _require_candidates(self, drops: Sequence[int]) -> None:
        for key, switches in self.mutator.switches.items():
            if sum(drops) >= sum(switches):
                raise InputError(f"pdarts_num_to_drop would leave {key} no candidate for the last stage. Drop fewer.")

    def validate(self) -> None:
        """Pass over the validation data with the last stage's supernet."""
        self.trainer.validate()

    def export(self, file: str | os.PathLike[str]) -> None:
        """Write the latest stage's architecture to `file`, as JSON."""
        self.trainer.export(file)
