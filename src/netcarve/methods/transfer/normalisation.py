"""Finds how a trained network wants its pictures normalised."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from netcarve.data.dataset import CLASSES, Dataset
from netcarve.errors import InputError
from netcarve.methods.transfer.head import best_order
from netcarve.models.cuts.space import CutSpace
from netcarve.training.evaluation import batch_norms
from netcarve.training.prediction import as_input, batch_size

_IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
_PICTURES = 32
_CLEAR_LEAD = 0.9  # a rarer normalisation must have at most this share of a more usual one's misfit
_LOGIT_SPREAD = 2
_WAY_OUT = "--set mean=0.5 --set std=0.5, or three values each, would say otherwise."


class Normalisation(NamedTuple):
    mean: list[float]
    std: list[float]
    note: str | None = None  # for the user, if it may be wrong


def find_normalisation(space: CutSpace, data: Dataset) -> Normalisation:
    """Return what the user set or the network declares, or else the usual one that suits it best."""
    pretrained = space.pretrained
    channels = data.shape[0]
    if space.options.get("mean") or space.options.get("std"):
        return _as_set(space.options.get("mean", ()), space.options.get("std", ()), channels)
    if pretrained.mean and pretrained.std:
        declared = f"Normalising by the mean {pretrained.mean} and the std {pretrained.std} that the network declares."
        note = f"{declared} If its forward does that itself, give --set mean=0 --set std=1."
        return Normalisation(pretrained.mean, pretrained.std, None if pretrained.is_stock else note)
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
    if misfit := _measure_of_misfit(space, data):
        pictures = as_input(data.train.some(_PICTURES).pixels())
        least = misfit(_normalised(pictures, *usual[name]))
        for other in others:
            value = misfit(_normalised(pictures, *usual[other]))
            if value < _CLEAR_LEAD * least:
                name, least = other, value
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


def _normalised(pictures: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    x = (pictures - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)
    return x.contiguous()  # the user's code may `view` it


def _measure_of_misfit(space: CutSpace, data: Dataset) -> Callable[[Tensor], float] | None:
    """Return a function that says how badly normalised pictures suit the network, if anything can tell that."""
    network = space.pretrained.module
    first_norm = next((norm for norm in batch_norms(network) if isinstance(norm, nn.BatchNorm2d)), None)
    if first_norm is not None and first_norm.running_mean is not None and first_norm.running_mean.any():
        return functools.partial(_distance_from_statistics, network, first_norm)
    if space.outputs == len(data.classes) and data.label_kind == CLASSES:
        return functools.partial(_loss, space, torch.from_numpy(data.train.some(_PICTURES).labels).long())
    return None


class _Reached(Exception):
    """Ends a forward pass at a layer, and carries that layer's input."""


@torch.no_grad()
def _distance_from_statistics(network: nn.Module, norm: Any, x: Tensor) -> float:
    """Return the symmetric divergence between what a batch norm receives and what it received in training."""

    def stop(_: nn.Module, inputs: tuple[Tensor]) -> None:
        raise _Reached(inputs[0])

    try:
        with norm.register_forward_pre_hook(stop):
            network(x)
    except _Reached as reached:
        variance, mean = torch.var_mean(reached.args[0], (0, 2, 3))
        seen = Normal(mean, (variance + norm.eps).sqrt(), validate_args=False)
        expected = Normal(norm.running_mean, (norm.running_var + norm.eps).sqrt(), validate_args=False)
        return float((kl_divergence(seen, expected) + kl_divergence(expected, seen)).mean())
    return math.inf  # the network does not use that norm


@torch.no_grad()
def _loss(space: CutSpace, labels: Tensor, x: Tensor) -> float:
    """Return the cross-entropy, with the outputs in the order that suits the labels best."""
    logits = torch.cat([space.original.logits(part) for part in x.split(batch_size(x.shape[1:]))])
    if not logits.isfinite().all():
        return math.inf
    # Larger inputs give larger logits, and that confidence must not count as a better fit.
    spread = logits.var(1).mean().sqrt() + 1e-12
    log_probabilities = (_LOGIT_SPREAD * logits / spread).log_softmax(1)
    order = best_order(log_probabilities, labels)
    return float(nn.functional.nll_loss(log_probabilities[:, order], labels))
