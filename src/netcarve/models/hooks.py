"""What one family of methods may ask of a space, beyond `Space`.

A search method calls one of these functions. To replace its default, a space defines a method of the same name, with
the same arguments and result.
"""

import weakref
from typing import Any

import torch
from torch import nn

from netcarve.models.space import Space, Values
from netcarve.space import Architecture
from netcarve.space.checking import heaviest_path

_heaviest_paths: weakref.WeakKeyDictionary[Space, Architecture] = weakref.WeakKeyDictionary()


def path_supernet(space: Space) -> nn.Module:
    """Build the supernet for a method that runs one path at a time."""
    return space.path_supernet() if hasattr(space, "path_supernet") else space.supernet()


def heaviest_choices(space: Space) -> Architecture:
    """Return the path of the supernet that needs the most memory."""
    if hasattr(space, "heaviest_choices"):
        return space.heaviest_choices()
    if space not in _heaviest_paths:
        with torch.random.fork_rng(devices=[]):  # a resumed process may first ask at another step
            _heaviest_paths[space] = heaviest_path(space.supernet(), space.shapes.input_shape)
    return _heaviest_paths[space]


def heaviest_architecture(space: Space) -> Architecture:
    """Return an architecture that needs as much memory as any that a search may end with."""
    if hasattr(space, "heaviest_architecture"):
        return space.heaviest_architecture()
    return space.resolve(heaviest_choices(space))


def start_alike(space: Space, supernet: nn.Module) -> float:
    """Let the space make all paths begin as nearly one function. Return the factor for the filters' learning rate."""
    return space.start_alike(supernet) if hasattr(space, "start_alike") else 1.0


def require_mixable(space: Space, supernet: nn.Module) -> None:
    """Let the space refuse a supernet whose candidates cannot be added up, as DARTS adds them."""
    if hasattr(space, "require_mixable"):
        space.require_mixable(supernet)


def keeps_labels(space: Space, options: Values) -> bool:
    """Return whether a supernet with these options has the same labels, as each stage of P-DARTS must."""
    return space.keeps_labels(options) if hasattr(space, "keeps_labels") else True


def lighter_options(space: Space) -> dict[str, Any]:
    """Return options for a supernet that trains about twice as fast, or an empty dict."""
    return space.lighter_options() if hasattr(space, "lighter_options") else {}
