"""Loads what --model and --weights name."""

from typing import Any

from netcarve import own_code
from netcarve.errors import InputError
from netcarve.models.pretrained.base import Pretrained, fixed_seed
from netcarve.models.pretrained.from_factory import load_from_factory
from netcarve.models.pretrained.from_timm import load_from_timm
from netcarve.models.pretrained.from_transformers import load_from_transformers
from netcarve.models.pretrained.sources import TIMM, TRANSFORMERS, model_source
from netcarve.models.space import Shapes


def load_model(model: Any, weights: str | None, shapes: Shapes) -> Pretrained:
    """Load a model for data of those shapes. `model` is what `model_source` returned, or a module or a factory.

    The network keeps the channels and the head that it was trained with, even where the data has others.
    """
    source = model_source(model)
    if callable(model):
        return load_from_factory(source, model, weights, shapes)
    if source.startswith(TIMM):
        return load_from_timm(source, weights, shapes)
    if source.startswith(TRANSFORMERS):
        return load_from_transformers(source, weights)
    with fixed_seed():  # the file may build its module as it runs
        factory = own_code.load(source, "model")
    if not callable(factory):
        raise InputError(f"{source} is a {type(factory).__name__}. Name an nn.Module, or a function that builds one.")
    return load_from_factory(source, factory, weights, shapes)
