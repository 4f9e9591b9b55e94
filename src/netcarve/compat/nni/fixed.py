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
    """An architecture does not fit the model. It is a RuntimeError too, since that is what NNI raises."""


class FixedArchitecture(Mutator):
    """A mutator that always gives one architecture.

    Args:
        model: The supernet.
        fixed_arc: A mask, an index or a name for each key.
        strict: Has no effect. The keys must always be the model's.
        verbose: Has no effect.
    """

    def __init__(
        self, model: nn.Module, fixed_arc: Mapping[str, Any], strict: bool = True, verbose: bool = True
    ) -> None:
        mutables = {m.key: m for m in model.modules() if isinstance(m, LayerChoice | InputChoice)}
        values = relabelled(Architecture(fixed_arc), list(mutables))
        masks = {}
        for key in (*mutables, *values):
            if key not in mutables or key not in values:
                fault = f"lacks {key!r}" if key in mutables else f"has {key!r}, which the model has not"
                raise BadArchitecture(f"The architecture {fault}. The model's keys are {', '.join(mutables)}.")
            masks[key] = _mask(key, values[key], names_of(mutables[key]))
        super().__init__(model)
        self._fixed_arc: dict[Any, Any] = masks

    def sample_search(self) -> dict[str, Any]:
        return self._fixed_arc

    sample_final = sample_search

    def replace_layer_choice(self) -> None:
        """Replace each layer choice by its one chosen candidate or, if it has several, drop those that do not run."""
        for parent in list(self.model.modules()):
            for name, child in list(parent._modules.items()):
                while isinstance(child, LayerChoice) and not child.return_mask and self._only_index(child) is not None:
                    parent._modules[name] = child = child[self._only_index(child)]
                if isinstance(child, LayerChoice):
                    for index, weight in enumerate(self._fixed_arc[child.key]):
                        child[index] = child[index] if weight else None

    def _only_index(self, choice: LayerChoice) -> Any:
        """Return the index of the one candidate that runs, if it has a weight of one, and otherwise None."""
        mask = self._fixed_arc[choice.key]
        return mask.index(1) if [weight for weight in mask if weight] == [1] else None


def _mask(key: str, value: Any, names: list[str]) -> list[Any]:
    """Return a stored value as a flag or a weight for each candidate."""
    indices = places(value, names)
    if any(index not in range(len(names)) for index in indices):
        raise BadArchitecture(f"In the architecture, {key!r} is {value!r}. Allowed: 0 to {len(names) - 1}, or {names}.")
    are_floats = isinstance(value, tuple) and {type(item) for item in value} == {float}
    if are_floats and set(value) - {0, 1}:
        return list(value)
    return [index in indices for index in range(len(names))]


def apply_fixed_architecture(
    model: nn.Module, fixed_arc: str | os.PathLike[str] | Mapping[str, Any], verbose: bool = True
) -> FixedArchitecture:
    """Fix a model to one architecture, in place, and return its mutator.

    Args:
        model: The supernet. The candidates' names leave its state dict, so load a supernet's weights first.
        fixed_arc: An architecture file of any generation of NNI or of netcarve, or the contents of one.
        verbose: Has no effect.
    """
    fixed = FixedArchitecture(model, fixed_arc if isinstance(fixed_arc, Mapping) else Architecture.load(fixed_arc))
    fixed.reset()
    fixed.replace_layer_choice()
    return fixed
