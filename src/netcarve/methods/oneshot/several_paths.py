"""Supernet training that adds up the gradients of several paths on one batch, and then takes one step."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from netcarve.data.batches import Batch
from netcarve.methods.oneshot.single_path import SinglePath
from netcarve.models.space import Values
from netcarve.space.paths import select
from netcarve.training.muon import Muon


class SeveralPaths(SinglePath, ABC):
    @abstractmethod
    def paths_of_step(self, batch: Batch, rng: random.Random) -> Iterator[tuple[Values, Batch]]:
        """Yield each path of a step with what it learns from. Its pass is done before the next one is asked for."""

    def _engine_options(self) -> dict[str, Any]:
        return {"differentiate": self._differentiate}

    def _differentiate(self, backward: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        optimizer = self._trainer.optimizer
        losses = []
        for path, path_batch in self.paths_of_step(batch, self._rng()):
            select(self._choice_modules, path)
            losses.append(backward(path_batch))
            if isinstance(optimizer, Muon):
                optimizer.note_path()
        return torch.stack(losses).mean()
