"""What one family of methods may ask of a space, beyond `Space`.

A method calls the function. A space that knows better than its default defines a method of the same name.
"""

import weakref
from typing import Any, Protocol, runtime_checkable

from torch import nn

from netcarve.models.space import Space, Values
from netcarve.space import Architecture
from netcarve.space.checking import heaviest_path

_heaviest_paths: weakref.WeakKeyDictionary[Space, Architecture] = weakref.WeakKeyDictionary()


@runtime_checkable
class HasPathSupernet(Protocol):
    def path_supernet(self) -> nn.Module: ...


def path_supernet(space: Space) -> nn.Module:
    """Build the supernet for a method that runs one path at a time."""
    return space.path_supernet() if isinstance(space, HasPathSupernet) else space.supernet()


@runtime_checkable
class HasHeaviestChoices(Protocol):
    def heaviest_choices(self) -> Architecture: ...


def heaviest_choices(space: Space) -> Architecture:
    """Return the path of the supernet that needs the most memory."""
    if isinstance(space, HasHeaviestChoices):
        return space.heaviest_choices()
    if space not in _heaviest_paths:
        _heaviest_paths[space] = heaviest_path(space.supernet(), space.shapes.input_shape)
    return _heaviest_paths[space]


@runtime_checkable
class HasHeaviestArchitecture(Protocol):
    def heaviest_architecture(self) -> Architecture: ...


def heaviest_architecture(space: Space) -> Architecture:
    """Return an architecture that needs as much memory as any that a search may end with."""
    if isinstance(space, HasHeaviestArchitecture):
        return space.heaviest_architecture()
    return space.resolve(heaviest_choices(space))


@runtime_checkable
class StartsAlike(Protocol):
    def start_alike(self, supernet: nn.Module) -> float: ...


def start_alike(space: Space, supernet: nn.Module) -> float:
    """Let the space make all paths begin as nearly one function. Return the factor for the filters' learning rate."""
    return space.start_alike(supernet) if isinstance(space, StartsAlike) else 1.0


@runtime_checkable
class ChecksMixing(Protocol):
    def require_mixable(self, supernet: nn.Module) -> None: ...


def require_mixable(space: Space, supernet: nn.Module) -> None:
    """Let the space refuse a supernet whose candidates cannot be added up, as DARTS adds them."""
    if isinstance(space, ChecksMixing):
        space.require_mixable(supernet)


@runtime_checkable
class ChecksLabels(Protocol):
    def keeps_labels(self, options: Values) -> bool: ...


def keeps_labels(space: Space, options: Values) -> bool:
    """Return whether a supernet with these options has the same labels, as each stage of P-DARTS must."""
    return space.keeps_labels(options) if isinstance(space, ChecksLabels) else True


@runtime_checkable
class HasLighterOptions(Protocol):
    def lighter_options(self) -> dict[str, Any]: ...


def lighter_options(space: Space) -> dict[str, Any]:
    """Return options for a supernet that trains about twice as fast, or an empty dict."""
    return space.lighter_options() if isinstance(space, HasLighterOptions) else {}
