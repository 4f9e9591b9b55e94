"""Uniform sampling."""

from typing import Any

import torch

from netcarve.compat.nni.mutables import LayerChoice, names_of
from netcarve.compat.nni.mutator import Mutator, mask_of


class RandomMutator(Mutator):
    """Draws each choice of `model` uniformly, at every `reset`."""

    def sample_search(self) -> dict[str, Any]:
        masks = {}
        for mutable in self.decisions:
            count = len(names_of(mutable))
            n_chosen = 1 if isinstance(mutable, LayerChoice) else mutable.n_chosen
            if n_chosen is None:
                masks[mutable.key] = torch.rand(count, device="cpu") < 0.5
            else:
                masks[mutable.key] = mask_of(torch.randperm(count, device="cpu")[:n_chosen].tolist(), count)
        return masks

    def sample_final(self) -> dict[str, Any]:
        return self.sample_search()
