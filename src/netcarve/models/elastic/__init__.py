"""The default space: a stem, stages that each halve the picture, and a global max pool."""

from netcarve.models.elastic.arithmetic import Layer, activations, blocks, cost, layout, shrunk
from netcarve.models.elastic.labels import canonical, stages, validate
from netcarve.models.elastic.scaling import options_around
from netcarve.models.elastic.supernet import Residual, build, network

__all__ = [
    "Layer",
    "Residual",
    "activations",
    "blocks",
    "build",
    "canonical",
    "cost",
    "layout",
    "network",
    "options_around",
    "shrunk",
    "stages",
    "validate",
]
