"""Search spaces and fixed networks."""

from netcarve.models.capsules.network import CapsNet
from netcarve.models.catalogue import genotype
from netcarve.models.darts.genotype import Genotype
from netcarve.models.darts.networks import darts_network, darts_supernet
from netcarve.models.macro import macro_supernet
from netcarve.models.nb201 import nb201_supernet
from netcarve.models.space import Space, SpaceInfo
from netcarve.models.spos import shufflenet

__all__ = [
    "CapsNet",
    "Genotype",
    "Space",
    "SpaceInfo",
    "darts_network",
    "darts_supernet",
    "genotype",
    "macro_supernet",
    "nb201_supernet",
    "shufflenet",
]
