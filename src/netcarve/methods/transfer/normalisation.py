"""Finds how a trained network wants its pictures normalised."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from netcarve.data.dataset import Dataset
from netcarve.errors import InputError
from netcarve.methods.transfer.head import best_order
from netcarve.models.cuts.space import CutSpace
from netcarve.training.prediction import as_input, batch_size

_IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
_PICTURES = 32
_CLEAR_LEAD = 0.9  # a rarer normalisation must have a loss of at most this share of a more usual one's
_WAY_OUT = "--set mean=0.5 --set std=0.5, or three values each, would say otherwise."


class Normalisation(NamedTuple):
    mean: list[float]
    std: list[float]
    note: str | None = None  # for the user, if it is a guess


def find_normalisation(space: CutSpace, data: Dataset) -> Normalisation:
    """Return what the user set or the network declares, or else the usual one under which it does best."""
    pretrained = space.pretrained
    channels = data.shape[0]
    if space.options.get("mean") or space.options.get("std"):
        return _as_set(space.options.get("mean", ()), space.options.get("std", ()), channels)
    if pretrained.mean and pretrained.std:
        return Normalisation(pretrained.mean, pretrained.std)
    if pretrained.is_stock:  # its first layer was adapted to these channels
        return Normalisation(*data.statistics())

    usual = {
        "by ImageNet's mean and deviation": _IMAGENET,
        "to 0..1": ([0.0] * channels, [1.0] * channels),
        "to -1..1": ([0.5] * channels, [0.5] * channels),
        "by these pictures' own mean and deviation": data.statistics(),
        "to 0..255": ([0.0] * channels, [1 / 255] * channels),
    }
    name, *others = [name for name, (mean, _) in usual.items() if len(mean) == channels]
    reason = "as is most usual"
    if space.outputs == len(data.classes):
        least = _loss(space, data, *usual[name])
        for other in others:
            loss = _loss(space, data, *usual[other])
            if loss < _CLEAR_LEAD * least:
                name, least = other, loss
        reason = f"which suits it best of {len(others) + 1} usual ways"
    note = f"The network does not say how to normalise. Pictures are scaled {name}, {reason}. {_WAY_OUT}"
    return Normalisation(*usual[name], note)


def _as_set(mean: Sequence[float], std: Sequence[float], channels: int) -> Normalisation:
    if not {len(mean), len(std)} <= {1, channels} or min(std) <= 0:
        raise InputError(
            f"Set both mean and std, each to one value or one for each of the {channels} channels, and std above 0. "
            "They apply to pictures in 0..1."
        )
    return Normalisation(list(mean) * (channels // len(mean)), list(std) * (channels // len(std)))


@torch.no_grad()
def _loss(space: CutSpace, data: Dataset, mean: Sequence[float], std: Sequence[float]) -> float:
    """Return the cross-entropy on a few training pictures, with the outputs in the order that suits them best."""
    sample = data.train.some(_PICTURES)
    x = (as_input(sample.pixels()) - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)
    logits = torch.cat([space.original.logits(part) for part in x.split(batch_size(data.shape))])
    if not logits.isfinite().all():
        return math.inf
    labels = torch.from_numpy(sample.labels).long()
    log_probabilities = logits.log_softmax(1)
    order = best_order(log_probabilities, labels)
    return float(torch.nn.functional.nll_loss(log_probabilities[:, order], labels))
