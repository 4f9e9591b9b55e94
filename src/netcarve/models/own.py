"""A user's own space: a module with choices in it, or a factory that builds one."""

import copy
import functools
import inspect
from typing import Any

import torch
from torch import nn

from netcarve.errors import InputError
from netcarve.models.space import Space, Values
from netcarve.own_code import blamed
from netcarve.space import Architecture, Cost, choices, cost, extract, sample
from netcarve.space.blocks import Block, traced
from netcarve.space.checking import check_space
from netcarve.space.numbering import numbering_afresh
from netcarve.space.paths import canonical

_GIVEN = ("input_shape", "classes")
_DRAWS = 16


class OwnSpace(Space):
    name, scales = "own", False
    source: Any = None

    @staticmethod
    def of(source: Any) -> type["OwnSpace"]:
        """A factory's keyword arguments are the space's options."""
        if not callable(source):
            raise InputError(f"A space is an nn.Module, or a function that builds one, not a {type(source).__name__}.")
        named = [] if isinstance(source, nn.Module) else inspect.signature(source).parameters.values()
        defaults = {p.name: p.default for p in named if p.default is not p.empty and p.name not in _GIVEN}
        return type("OwnSpace", (OwnSpace,), {"source": staticmethod(source), "defaults": defaults})

    def supernet(self, **changes: Any) -> nn.Module:
        """A module that was given is copied, so it stays as it is and every copy starts from its weights."""
        with blamed("Building the space"), numbering_afresh():
            if isinstance(self.source, nn.Module):
                return copy.deepcopy(self.source).cpu().train()
            facts = dict(zip(_GIVEN, (self.task.input_shape, self.task.classes)))
            wanted = inspect.signature(self.source).parameters.values()
            required = [p.name for p in wanted if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
            others = [name for name in required if name not in facts]
            if others and len(required) != len(facts):
                raise InputError(f"The space's factory needs {others[0]!r}. Write it as build(input_shape, classes).")
            given = (
                dict(zip(required, facts.values()))
                if others
                else {p.name: facts[p.name] for p in wanted if p.name in facts}
            )
            model = self.source(**given, **self.options | changes)
        if not isinstance(model, nn.Module):
            raise InputError(f"The space's factory must return an nn.Module, not a {type(model).__name__}.")
        return model.cpu()

    def require_mixable(self, supernet: nn.Module) -> None:
        check_space(supernet, self.task.input_shape, self.task.classes, mixed=True)

    def keeps_labels(self, changes: Values) -> bool:
        with torch.random.fork_rng(devices=[]):
            return set(choices(self.supernet(**changes))) == set(choices(self._prototype))

    @functools.cached_property
    def _prototype(self) -> nn.Module:
        with torch.random.fork_rng(devices=[]):  # a resumed run builds it at another moment
            model = self.supernet()
        if any(isinstance(p, nn.UninitializedParameter) for p in model.parameters()):
            raise InputError("The space has lazy layers, whose sizes are not known. Give those layers their sizes.")
        check_space(model, self.task.input_shape, self.task.classes)
        return model

    @functools.cached_property
    def _costs(self) -> dict[Architecture, Cost]:
        return {}

    def canonical(self, pick: Values) -> Architecture:
        """Pruning may have taken some choices away with the candidates that held them."""
        return canonical(
            self._prototype, {label: values[0] for label, values in choices(self._prototype).items()} | dict(pick)
        )

    def network(self, architecture: Values) -> nn.Module:
        return extract(self.supernet(), architecture)

    def cost(self, architecture: Values) -> Cost:
        if (key := self.canonical(architecture)) not in self._costs:
            with torch.random.fork_rng(devices=[]):
                self._costs[key] = cost(self._prototype, self.task.input_shape, key)
        return self._costs[key]

    def blocks(self, architecture: Values) -> list[Block]:
        return traced(extract(self._prototype, self.canonical(architecture)), self.task.input_shape)

    def adopt(self, architecture: Values) -> Architecture:
        return super().adopt(canonical(self._prototype, architecture))

    def typical(self) -> Architecture:
        use = self.use
        drawn = [self.canonical(sample(self._prototype, seed)) for seed in range(_DRAWS)]
        if (found := next(filter(self.feasible, drawn), None)) is not None:
            return found
        least, before = min(drawn, key=use), None
        while least != before:
            before = least
            for label, values in choices(self._prototype).items():
                if use(least := min([least, *(self.canonical(least | {label: v}) for v in values[:64])], key=use)) <= 1:
                    return least
        if use(least) <= 1:
            return least
        raise InputError(
            f"No network of this space was found within {self.limits}. The least has {self.needs(least)}. "
            "Raise the limit, or add smaller candidates."
        )
