"""How like its training pictures a model finds a picture, by the features that its head reads."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.data.dataset import Split
from netcarve.export.predict import similarity_to, unit_rows

MOST_PICTURES = 2000  # of the training pictures, whose features a picture's are compared with
_FORMAT = 1  # of familiar.npz
_SHRINKAGE = 0.3  # of each feature's variance towards the mean one


@contextmanager
def watching_head(network: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that gets, for each batch, the input of the last linear layer that ran, if any did."""
    batches: list[Tensor] = []
    latest: list[Tensor] = []

    def note(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        latest[:] = [inputs[0].detach().float().flatten(1).cpu()]

    def conclude(*_: Any) -> None:
        batches.extend(latest)

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        hooks.enter_context(network.register_forward_hook(conclude))
        yield batches


def familiar_arrays(features: Tensor, pictures: Split) -> dict[str, np.ndarray]:
    """Return the content of familiar.npz, given some training pictures and their features.

    Each feature is scaled by how much it varies within a class, and each distance by what is usual in its class.
    Without that, a varied class's own pictures would look stranger than real strangers beside a uniform class.
    """
    units = unit_rows(features.numpy())
    _, classes = np.unique(pictures.labels, return_inverse=True)
    means = np.stack([units[classes == label].mean(0) for label in range(classes.max() + 1)])
    variances = (units - means[classes]).var(0)
    scale = np.sqrt(variances + _SHRINKAGE * variances.mean() + 1e-12)
    rows = unit_rows((units - units.mean(0)) / scale)
    groups = pictures.groups_or_singles()
    distances = 1.001 - np.where(groups[:, None] == groups, -1, rows @ rows.T).max(1)
    usual = np.bincount(classes, distances) / np.bincount(classes)
    arrays = {"centre": units.mean(0), "scale": scale, "rows": rows.astype(np.float16)}
    return {"format": np.array(_FORMAT), **arrays, "usual_distances": usual[classes].astype(np.float32)}


def similarities(features: Tensor, familiar: dict[str, np.ndarray]) -> Tensor:
    familiar = {name: array.astype(np.float32) for name, array in familiar.items()}
    return torch.cat([torch.from_numpy(similarity_to(familiar, part.numpy())) for part in features.split(1000)]).float()
