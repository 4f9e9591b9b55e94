"""A finished run's model, with what it takes to feed it and to read its outputs."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from netcarve import storage
from netcarve.data.dataset import Shape, Split
from netcarve.data.tones import Tones
from netcarve.errors import InputError
from netcarve.export.predict import Decider
from netcarve.export.targets.base import ModelFunction
from netcarve.job import shipping
from netcarve.job.decision import with_temperature
from netcarve.job.folder import RunFolder
from netcarve.job.run import Run
from netcarve.job.settings import Settings
from netcarve.storage.schemas import MODEL
from netcarve.tasks.base import BuiltInTask
from netcarve.tasks.catalogue import BY_SCORES
from netcarve.training import prediction


class StoredModel(NamedTuple):
    folder: Path
    about: dict[str, Any]  # model.json
    settings: Settings | None  # None if the run folder was copied without them

    @property
    def input_shape(self) -> Shape:
        channels, height, width = self.about["input_shape"]
        return channels, height, width

    @property
    def resize(self) -> str:
        return self.about["resize"]["mode"]

    @property
    def tones(self) -> Tones:
        rule = self.about["resize"]
        pixel_range = rule.get("pixel_range")
        return Tones(tuple(pixel_range) if pixel_range else None, rule.get("colour_profiles", False))

    @property
    def decision(self) -> dict[str, Any]:
        return self.about.get("decision") or {}

    @property
    def task(self) -> BuiltInTask:
        """The built-in task that reads its scores, with its temperature. It stands in for a task of the user's."""
        task = BY_SCORES[self.about["scores"]](self.about["classes"], self.about["scores"])
        return with_temperature(task, self.decision.get("temperature"))

    def decider(self) -> Decider:
        try:
            return Decider(self.about, self.folder)
        except (OSError, ValueError) as error:
            raise InputError(f"{error}. Restore it from a copy, or run netcarve calibrate again.") from error

    def load(self, with_features: bool = False) -> ModelFunction:
        """Return a new copy of the model, so that `Run.model` stays on its device and in its mode.

        `with_features`, its outputs are the scores and then what its head has read.
        """
        return shipping.load_with_features(self.folder) if with_features else shipping.load_shipped(self.folder)

    def load_to_decide(self) -> ModelFunction:
        """Return the model whose outputs its `decider` takes."""
        return self.load(with_features=bool(self.decision.get("unknown")))

    def outputs(self, network: ModelFunction, batches: Iterable[Tensor], device: str) -> Iterator[Tensor]:
        """Yield the loaded model's outputs for each batch. They are refused unless all are finite."""
        for outputs in prediction.outputs_by_batch(network, batches, device):
            if not outputs.isfinite().all():
                raise InputError(
                    f"The model in {self.folder} gives scores that are not finite, so its weights are damaged. "
                    "Restore that folder from a copy, or train again."
                )
            yield outputs

    def outputs_for(self, pictures: Split, device: str, with_features: bool = False) -> Tensor:
        batches = prediction.input_batches(pictures)
        return torch.cat(list(self.outputs(self.load(with_features), batches, device)))

    def as_function_of_arrays(self, network: ModelFunction, device: str) -> Any:
        def function(x: np.ndarray) -> np.ndarray:
            batches = torch.from_numpy(x).split(prediction.batch_size(self.input_shape))
            return torch.cat(list(self.outputs(network, batches, device))).numpy()

        return function


def open_model(run: Run) -> StoredModel:
    run.require_model()
    folder = RunFolder(run.absolute_path)
    settings = Settings.load(folder.settings) if folder.started else None
    return StoredModel(folder.model, storage.read(folder.model / "model.json", MODEL), settings)
