"""Search spaces: ordinary modules with choices in them, and the functions that act on those."""

from netcarve.kernels.layers import Zero
from netcarve.space.architecture import Architecture
from netcarve.space.choice import InputChoice, LayerChoice, Repeat
from netcarve.space.counting import Cost, cost
from netcarve.space.layers import BatchNorm2d, Conv2d, Linear
from netcarve.space.paths import activate, choices, extract, sample
from netcarve.space.values import ValueChoice

__all__ = [
    "Architecture",
    "BatchNorm2d",
    "Conv2d",
    "Cost",
    "InputChoice",
    "LayerChoice",
    "Linear",
    "Repeat",
    "ValueChoice",
    "Zero",
    "activate",
    "choices",
    "cost",
    "extract",
    "sample",
]
