"""A mutator holds a mask for each key, and runs the mutables by those."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.compat.nni.mutables import InputChoice, LayerChoice, Mutable, names_of
from netcarve.errors import InputError
from netcarve.kernels import mixture
from netcarve.kernels.in_place import run_sparing_inputs
from netcarve.space.choice import combine


def _as_list(mask: Any) -> list[Any]:
    return mask.tolist() if hasattr(mask, "tolist") else list(mask)


def _is_boolean(mask: Any) -> bool:
    return mask.dtype == torch.bool if isinstance(mask, Tensor) else all(type(item) is bool for item in _as_list(mask))


class _Mutables(list):
    with_duplicates: list[Any]

    def traverse(self, order: str = "pre", deduplicate: bool = True) -> list[Any]:
        return list(self if deduplicate else self.with_duplicates)


class Mutator(nn.Module):
    """Decides the mutables of `model`. A subclass overrides `sample_search` and `sample_final`.

    Both return a mask for each key: a flag or a weight for each candidate. A mutator's parameters are its own, and
    do not include the model's.
    """

    model: nn.Module
    _has_dense_masks = False  # masks without zeros, so that every candidate runs and no mask is read from the device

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
        by_key: dict[str, Any] = {}
        for mutable in self.undedup_mutables:
            by_key.setdefault(mutable.key, mutable)
        self.mutables = _Mutables(by_key.values())
        self.mutables.with_duplicates = self.undedup_mutables

    @property
    def decisions(self) -> list[LayerChoice | InputChoice]:
        """The mutables that are not scopes."""
        return [mutable for mutable in self.mutables if isinstance(mutable, LayerChoice | InputChoice)]

    def sample_search(self) -> dict[str, Any]:
        """Return the masks for one step of the search."""
        raise NotImplementedError

    def sample_final(self) -> dict[str, Any]:
        """Return the masks of the architecture that the search has found."""
        raise NotImplementedError

    def reset(self) -> None:
        """Take new masks from `sample_search`, for the model's next forward passes."""
        self._cache = self.sample_search()
        for mutable in self.undedup_mutables:
            vars(mutable)["direct"] = False

    def status(self) -> dict[str, list[Any]]:
        """Return the current masks, as lists."""
        return {key: _as_list(mask) for key, mask in self._cache.items()}

    def export(self) -> dict[str, Any]:
        """Return the final architecture: each key's chosen candidates, by name if they have names, or by index."""
        masks = self.sample_final()
        return {m.key: _readable(_as_list(masks[m.key]), names_of(m)) for m in self.decisions}

    def enter_mutable_scope(self, mutable_scope: Mutable) -> None:
        """Run before the forward pass of `mutable_scope`."""

    def exit_mutable_scope(self, mutable_scope: Mutable) -> None:
        """Run after the forward pass of `mutable_scope`."""

    def on_forward_layer_choice(self, mutable: LayerChoice, *inputs: Any, **options: Any) -> tuple[Any, Tensor]:
        """Run the chosen candidates of `mutable` on `inputs`, and return their joined output and the mask."""
        mask = self._mask(mutable)
        are_weights = isinstance(mask, Tensor) and mask.is_floating_point()
        is_mixture = self._has_dense_masks and are_weights and None not in mutable.candidates
        if is_mixture and mutable.reduction == "sum" and len(inputs) == 1 and not options:
            return mixture([(inputs[0], layer) for layer in mutable], mask), mask
        chosen = _chosen(mask)
        if len(chosen) == 1:  # as the fixed model will run it
            outputs = {index: mutable[index](*inputs, **options) for index in chosen}
        else:
            outputs = {index: run_sparing_inputs(mutable[index], *inputs, **options) for index in chosen}
        return _reduce(_weighted(outputs, mask), mutable.reduction), torch.as_tensor(mask)

    def on_forward_input_choice(self, mutable: InputChoice, tensor_list: Sequence[Any]) -> tuple[Any, Tensor]:
        """Return the inputs in `tensor_list` that `mutable` has chosen, joined, and the mask."""
        mask = self._mask(mutable)
        chosen = {index: tensor_list[index] for index in _chosen(mask)}
        return _reduce(_weighted(chosen, mask), mutable.reduction), torch.as_tensor(mask)

    def _mask(self, mutable: LayerChoice | InputChoice) -> Any:
        if mutable.key not in self._cache:
            raise InputError(f"The mutator has no decision for {mutable.key}. Call its reset() before the model.")
        mask = self._cache[mutable.key]
        if len(mask) != len(names_of(mutable)):
            raise InputError(f"{mutable.key} has {len(names_of(mutable))} candidates, but its mask has {len(mask)}.")
        return mask


def _readable(mask: list[Any], names: list[str]) -> Any:
    """Return what a mask chooses, in a list unless it is one candidate. A mask of weights stays as it is."""
    if set(mask) - {0, 1}:
        return mask
    has_names = all(names) and len(set(names)) == len(names) and not all(map(str.isdigit, names))
    chosen = [names[index] if has_names else index for index, flag in enumerate(mask) if flag]
    return chosen[0] if len(chosen) == 1 else chosen


def _chosen(mask: Any) -> list[int]:
    return [index for index, weight in enumerate(_as_list(mask)) if weight]


def _weighted(outputs: dict[int, Any], mask: Any) -> list[Any]:
    return [output if _is_boolean(mask) else output * mask[index] for index, output in outputs.items()]


def _reduce(outputs: list[Any], reduction: str) -> Any:
    if reduction not in ("none", "sum", "mean", "concat"):
        raise InputError(f"reduction must be 'sum', 'mean', 'concat' or 'none', not {reduction!r}.")
    if reduction == "none":
        return outputs
    if len(outputs) < 2:
        return outputs[0] if outputs else None
    return combine(outputs, reduction)


def mask_of(indices: Any, count: int) -> Tensor:
    return torch.tensor([index in indices for index in range(count)], device="cpu")
