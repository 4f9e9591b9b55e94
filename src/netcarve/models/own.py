"""A user's own space: a module with choices in it, a factory that builds one, or a subclass of `Space`."""

import copy
import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from netcarve.errors import InputError
from netcarve.models.factories import shape_arguments
from netcarve.models.space import Shapes, Space, Values
from netcarve.own_code import blamed
from netcarve.space import Architecture, choices, extract
from netcarve.space.blocks import Block, traced
from netcarve.space.checking import check_space
from netcarve.space.numbering import numbering_afresh


class _CheckingHooks:
    """Hooks that test a user's space for what a built-in one is known to satisfy."""

    def require_mixable(self: Any, supernet: nn.Module) -> None:
        check_space(supernet, self.shapes.input_shape, self.shapes.classes, mixed=True)

    def keeps_labels(self: Any, options: Values) -> bool:
        with torch.random.fork_rng(devices=[]):
            return set(choices(self.supernet(**options))) == set(choices(self._prototype))


class OwnSpace(Space, _CheckingHooks):
    """The space of a module or a factory. Without a `source`, it stands for any user's space in a finished run."""

    source: Any = None

    def supernet(self, **options: Any) -> nn.Module:
        with blamed("Building the space"), numbering_afresh():
            if isinstance(self.source, nn.Module):
                # The user's module stays as it is, and every copy starts from its weights.
                return copy.deepcopy(self.source).cpu().train()
            model = self.source(**shape_arguments(self.source, self.shapes, "space"), **self.options | options)
        if not isinstance(model, nn.Module):
            raise InputError(f"The space's factory must return an nn.Module, not a {type(model).__name__}.")
        return model.cpu()

    def blocks(self, architecture: Values) -> list[Block]:
        return traced(extract(self._prototype, self.canonical(architecture)), self.shapes.input_shape)


def space_class(source: Any) -> type[Space]:
    """Return the class of space for a module, a factory or a subclass of `Space`."""
    if isinstance(source, type) and issubclass(source, Space):
        return _wrap_subclass(source)
    if not callable(source):
        raise InputError(f"A space is an nn.Module, or a function that builds one, not a {type(source).__name__}.")
    # A factory's keyword arguments are the space's options.
    parameters = [] if isinstance(source, nn.Module) else inspect.signature(source).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty and p.name not in Shapes._fields}
    info = replace(OwnSpace.info, defaults=defaults)
    return type("OwnSpace", (OwnSpace,), {"source": staticmethod(source), "info": info})


def _wrap_subclass(source: Any) -> type[Space]:
    """Adapt a user's subclass of `Space`, which requests and finished runs cannot look up in the catalogue."""

    class UserSpace(source, _CheckingHooks):
        # Its name must not be taken for a built-in one. Training another pick passes on all of a search's options.
        info = replace(source.info, name=OwnSpace.info.name, for_search=())

        def supernet(self, **options: Any) -> nn.Module:
            with blamed("Building the space"), numbering_afresh():
                return super().supernet(**options)

        def adopt(self, architecture: Values) -> Architecture:
            return super().adopt(self.info.validate(architecture))

    return UserSpace
