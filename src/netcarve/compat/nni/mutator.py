"""A mutator holds a mask for each key, and runs the mutables by those."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.compat.nni.mutables import InputChoice, LayerChoice, Mutable, names_of
from netcarve.errors import InputError
from netcarve.kernels import mixture


def _listed(mask: Any) -> list[Any]:
    return mask.tolist() if hasattr(mask, "tolist") else list(mask)


def _is_boolean(mask: Any) -> bool:
    return mask.dtype == torch.bool if isinstance(mask, Tensor) else all(type(item) is bool for item in _listed(mask))


class _Mutables(list):
    every: list[Any]

    def traverse(self, order: str = "pre", deduplicate: bool = True) -> list[Any]:
        return list(self if deduplicate else self.every)


class Mutator(nn.Module):
    """Its parameters are its own, not the model's. A subclass has `sample_search` and `sample_final`."""

    model: nn.Module

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        vars(self)["model"] = model
        self._cache: dict[str, Any] = {}
        self.undedup_mutables: list[Any] = []
        for name, module in model.named_modules():
            if isinstance(module, Mutable):
                module.set_mutator(self)
                module.name, module.direct = name, False
                self.undedup_mutables.append(module)
        first: dict[str, Any] = {}
        self.mutables = _Mutables(m for m in self.undedup_mutables if first.setdefault(m.key, m) is m)
        self.mutables.every = self.undedup_mutables

    @property
    def decisions(self) -> list[LayerChoice | InputChoice]:
        """The mutables that are not scopes."""
        return [mutable for mutable in self.mutables if isinstance(mutable, LayerChoice | InputChoice)]

    def sample_search(self) -> dict[str, Any]:
        raise NotImplementedError

    def sample_final(self) -> dict[str, Any]:
        raise NotImplementedError

    def reset(self) -> None:
        self._cache = self.sample_search()
        for mutable in self.undedup_mutables:
            vars(mutable)["direct"] = False

    def status(self) -> dict[str, list[Any]]:
        return {key: _listed(mask) for key, mask in self._cache.items()}

    def export(self) -> dict[str, Any]:
        """Names where the candidates have them, else indices; one alone is not in a list."""
        masks, result = self.sample_final(), {}
        for mutable in self.decisions:
            mask, names = _listed(masks[mutable.key]), names_of(mutable)
            named = all(names) and len(set(names)) == len(names) and not all(map(str.isdigit, names))
            chosen = [names[place] if named else place for place, item in enumerate(mask) if item]
            result[mutable.key] = mask if set(mask) - {0, 1} else chosen[0] if len(chosen) == 1 else chosen
        return result

    def enter_mutable_scope(self, mutable_scope: Mutable) -> None:
        pass

    def exit_mutable_scope(self, mutable_scope: Mutable) -> None:
        pass

    def on_forward_layer_choice(self, mutable: LayerChoice, *inputs: Any, **options: Any) -> tuple[Any, Tensor]:
        mask = self._mask(mutable)
        learnt = isinstance(mask, Tensor) and mask.is_floating_point() and None not in mutable.candidates
        if learnt and mutable.reduction == "sum" and len(inputs) == 1 and not options and self._mixes:
            return mixture([(inputs[0], layer) for layer in mutable], mask), mask
        return _reduced(lambda place: mutable[place](*inputs, **options), mask, mutable.reduction)

    def on_forward_input_choice(self, mutable: InputChoice, tensor_list: Sequence[Any]) -> tuple[Any, Tensor]:
        return _reduced(tensor_list.__getitem__, self._mask(mutable), mutable.reduction)

    _mixes = False  # whether its masks have no zeros, so that every candidate runs without a look at them

    def _mask(self, mutable: LayerChoice | InputChoice) -> Any:
        if mutable.key not in self._cache:
            raise InputError(f"The mutator has no decision for {mutable.key}. Call its reset() before the model.")
        if len(mask := self._cache[mutable.key]) != len(names_of(mutable)):
            raise InputError(f"{mutable.key} has {len(names_of(mutable))} candidates, but its mask has {len(mask)}.")
        return mask


def _reduced(output: Callable[[int], Any], mask: Any, reduction: str) -> tuple[Any, Tensor]:
    chosen = [place for place, item in enumerate(_listed(mask)) if item]
    outputs = [output(place) if _is_boolean(mask) else output(place) * mask[place] for place in chosen]
    mask = torch.as_tensor(mask)
    if reduction not in ("none", "sum", "mean", "concat"):
        raise InputError(f"reduction must be 'sum', 'mean', 'concat' or 'none', not {reduction!r}.")
    if reduction == "none" or len(outputs) < 2:
        return outputs if reduction == "none" else outputs[0] if outputs else None, mask
    if reduction == "concat":
        return torch.cat(outputs, 1), mask
    total = sum(outputs[1:], outputs[0])
    return total / len(outputs) if reduction == "mean" else total, mask


def mask_of(places: Any, count: int) -> Tensor:
    return torch.tensor([place in places for place in range(count)], device="cpu")
