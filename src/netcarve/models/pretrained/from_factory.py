"""Builds a network from a factory or a module, in the form that fits the data and a file of weights."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from netcarve.errors import InputError, short_cause
from netcarve.models.factories import shape_arguments
from netcarve.models.pretrained.base import NO_LICENCE, Pretrained, class_names, digest_of, fixed_seed, per_channel
from netcarve.models.pretrained.state_dicts import (
    Mismatch,
    Tensors,
    compare,
    mismatch_error,
    read_weights,
    without_prefix,
)
from netcarve.models.space import Shapes
from netcarve.own_code import blamed


class LogitsOnly(nn.Module):
    """Returns the logits of a network that returns them in a tuple, a dict or an object."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return _logits_in(self.network(x))


def _logits_in(output: Any) -> Any:
    if hasattr(output, "logits"):
        return output.logits
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    if isinstance(output, tuple | list) and output:
        return output[0]
    return output


class _Trial(NamedTuple):
    """A network that has run on pictures of so many channels, and what it returned."""

    network: nn.Module
    channels: int
    outputs: int
    returns_tensor: bool

    def matched(self, tensors: Tensors) -> Tensors:
        return without_prefix(tensors, self.network.state_dict().keys())

    def mismatch(self, tensors: Tensors) -> Mismatch:
        return compare(self.matched(tensors), self.network)


def load_from_factory(source: str, factory: Callable[..., Any], weights: str | None, shapes: Shapes) -> Pretrained:
    """Build or copy a network, and load `weights` into it if they are given.

    The data's channels are tried first, then colour, then gray. The head gets the size that it has in the file.
    """
    tensors = read_weights(weights) if weights else {}
    data_channels, height, width = shapes.input_shape
    failures = []
    mismatches = []
    for channels in dict.fromkeys((data_channels, 3, 1)):
        try:
            trial = _try_with_head(source, factory, Shapes((channels, height, width), shapes.classes), tensors)
        except InputError as failure:
            failures.append(failure)
            continue
        if not tensors:
            return _describe(source, trial)
        if mismatch := trial.mismatch(tensors):
            mismatches.append(mismatch)
            continue
        with blamed(f"Loading {weights}"):
            trial.network.load_state_dict(trial.matched(tensors), strict=False)
        return _describe(source, trial)
    if mismatches:
        raise mismatch_error(weights, source, min(mismatches, key=len))
    raise failures[0]


def _try_with_head(source: str, factory: Callable[..., Any], shapes: Shapes, tensors: Tensors) -> _Trial:
    trial = _try(source, factory, shapes)
    if saved_outputs := trial.mismatch(tensors).saved_outputs(trial.outputs):
        return _try(source, factory, shapes._replace(classes=saved_outputs))
    return trial


def _try(source: str, factory: Callable[..., Any], shapes: Shapes) -> _Trial:
    """Build a network and run it once, which also gives lazy layers their shapes."""
    channels = shapes.input_shape[0]
    with fixed_seed():
        network = _build(factory, shapes)
        height, width = _declared_size(network) or shapes.input_shape[1:]
        try:
            with torch.no_grad():
                output = network(torch.rand(2, channels, height, width))
        except Exception as error:
            raise InputError(
                f"{source} cannot take pictures of {channels}x{height}x{width} ({type(error).__name__}: "
                f"{short_cause(error)}). Give the size that it was trained at with --image-size, or mend its forward."
            ) from error
    logits = _logits_in(output)
    if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != 2:
        found = f"the shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise InputError(f"{source} returns {found} for 2 pictures. Make it return logits of the shape [2, classes].")
    return _Trial(network, channels, logits.shape[1], returns_tensor=logits is output)


def _build(factory: Callable[..., Any], shapes: Shapes) -> nn.Module:
    channels = shapes.input_shape[0]
    synonyms = {
        "num_classes": shapes.classes,
        "n_classes": shapes.classes,
        "in_channels": channels,
        "in_chans": channels,
    }
    with blamed("Building the model"):
        if isinstance(factory, nn.Module):
            network = factory
        else:
            network = factory(**shape_arguments(factory, shapes, "model", **synonyms))
        if not isinstance(network, nn.Module):
            raise InputError(f"The model's factory must return an nn.Module, not a {type(network).__name__}.")
        # Even a factory may return a module that the user goes on using.
        return copy.deepcopy(_unwrapped(network)).cpu().float().eval()


def _unwrapped(network: nn.Module) -> nn.Module:
    """Return the network inside DataParallel, DistributedDataParallel and torch.compile."""
    if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(network.module)
    if hasattr(network, "_orig_mod"):
        return _unwrapped(network.get_submodule("_orig_mod"))
    return network


def _timm_settings(network: nn.Module) -> Mapping[str, Any]:
    settings = getattr(network, "pretrained_cfg", None)
    return settings if isinstance(settings, Mapping) else {}


def _declared_size(network: nn.Module) -> tuple[int, int] | None:
    input_size = _timm_settings(network).get("input_size")
    return (input_size[-2], input_size[-1]) if input_size else None


def _describe(source: str, trial: _Trial) -> Pretrained:
    network = trial.network
    settings = _timm_settings(network)
    # The module's own attributes come first. Tensors there mean that it normalises its input itself.
    mean = per_channel(getattr(network, "mean", settings.get("mean")), trial.channels)
    std = per_channel(getattr(network, "std", settings.get("std")), trial.channels)
    if mean is None or std is None:
        mean = std = None
    classes = class_names(getattr(network, "classes", None), trial.outputs)
    return Pretrained(
        source=source,
        module=network if trial.returns_tensor else LogitsOnly(network).eval(),
        channels=trial.channels,
        size=_declared_size(network),
        mean=mean,
        std=std,
        classes=classes or class_names(settings.get("label_names"), trial.outputs),
        licence=NO_LICENCE,
        digest=digest_of(network),
        is_stock=False,
    )
