"""Fixes a model to an architecture file of any generation of NNI, or of netcarve."""

import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from netcarve.compat.nni.mutables import InputChoice, LayerChoice, names_of
from netcarve.compat.nni.mutator import Mutator
from netcarve.errors import InputError
from netcarve.space import Architecture
from netcarve.space.numbering import relabelled
from netcarve.space.readers import places


class BadArchitecture(InputError, RuntimeError):
    """NNI raises a RuntimeError here."""


class FixedArchitecture(Mutator):
    def __init__(
        self, model: nn.Module, fixed_arc: Mapping[str, Any], strict: bool = True, verbose: bool = True
    ) -> None:
        known = {m.key: m for m in model.modules() if isinstance(m, LayerChoice | InputChoice)}
        values, masks = relabelled(Architecture(fixed_arc), list(known)), {}
        for key in (*known, *values):
            if key not in known or key not in values:
                fault = f"lacks {key!r}" if key in known else f"has {key!r}, which the model has not"
                raise BadArchitecture(f"The architecture {fault}. The model's keys are {', '.join(known)}.")
            value, names = values[key], names_of(known[key])
            if any(place not in range(len(names)) for place in places(value, names)):
                raise BadArchitecture(
                    f"In the architecture, {key!r} is {value!r}. Allowed: 0 to {len(names) - 1}, or {names}."
                )
            weighs = isinstance(value, tuple) and {type(item) for item in value} == {float} and set(value) - {0, 1}
            masks[key] = list(value) if weighs else [place in places(value, names) for place in range(len(names))]
        super().__init__(model)
        self._fixed_arc: dict[Any, Any] = masks

    def sample_search(self) -> dict[str, Any]:
        return self._fixed_arc

    sample_final = sample_search

    def replace_layer_choice(self) -> None:
        """A choice of one candidate gives way to it. Any other loses the candidates that it does not run."""
        for parent in list(self.model.modules()):
            for name, child in list(parent._modules.items()):
                while isinstance(child, LayerChoice) and not child.return_mask and self._one(child) is not None:
                    parent._modules[name] = child = child[self._one(child)]
                if isinstance(child, LayerChoice):
                    for place, item in enumerate(self._fixed_arc[child.key]):
                        child[place] = child[place] if item else None

    def _one(self, choice: LayerChoice) -> Any:
        chosen = [(place, item) for place, item in enumerate(self._fixed_arc[choice.key]) if item]
        return chosen[0][0] if len(chosen) == 1 and chosen[0][1] == 1 else None


def apply_fixed_architecture(
    model: nn.Module, fixed_arc: str | os.PathLike[str] | Mapping[str, Any], verbose: bool = True
) -> FixedArchitecture:
    """Changes `model` in place. Candidates' names leave its state dict, so load a supernet's weights first."""
    fixed = FixedArchitecture(model, fixed_arc if isinstance(fixed_arc, Mapping) else Architecture.load(fixed_arc))
    fixed.reset()
    fixed.replace_layer_choice()
    return fixed
