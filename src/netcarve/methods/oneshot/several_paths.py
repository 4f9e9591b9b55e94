"""Supernet training that adds up the gradients of several paths on one batch, and then takes one step."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from netcarve.data.batches import Batch
from netcarve.methods.darts.unrolled import Backward
from netcarve.methods.oneshot.single_path import SinglePath
from netcarve.models.space import Values
from netcarve.space.paths import select
from netcarve.training.muon import Muon


class SeveralPaths(SinglePath):
    def passes_over(self, batch: Batch, dice: random.Random) -> Iterator[tuple[Values, Batch]]:
        """Each path of a step, with what it learns from. Its pass is done before the next one is asked for."""
        raise NotImplementedError

    def _trainer_options(self) -> dict[str, Any]:
        return {"differentiate": self._differentiate}

    def _differentiate(self, backward: Backward, batch: Batch) -> Tensor:
        losses, optimizer = [], self._training.optimizer
        for path, lesson in self.passes_over(batch, self._dice()):
            select(self._found, path)
            losses.append(backward(lesson))
            if isinstance(optimizer, Muon):
                optimizer.note_path()
        return torch.stack(losses).mean()
