"""The legacy mutables. They are netcarve's choices too, so a model made of them also suits `netcarve.search`.

A mutable follows its mutator. From a `select` or `mix` until the mutator's next `reset`, it follows that instead.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from netcarve import space
from netcarve.errors import InputError
from netcarve.kernels.in_place import spare_input
from netcarve.space.choice import Choice
from netcarve.space.numbering import next_number


class Mutable(nn.Module):
    """A module that a mutator knows by its `key`."""

    mutator: Any = None
    name = "_key"
    direct = False  # whether it follows netcarve's selection, and not its mutator
    _key: str

    def _set_key(self, key: Any) -> None:
        self._key = f"{type(self).__name__}{next_number()}" if key is None else str(key)

    @property
    def key(self) -> str:
        return self._key

    def set_mutator(self, mutator: Any) -> None:
        if self.mutator is not None:
            raise RuntimeError(f"{self.key} has a mutator already. Build the model again to use another.")
        vars(self)["mutator"] = mutator  # not through setattr, which would make it a part of the model

    def _require_mutator(self) -> Any:
        if self.mutator is None:
            raise InputError(f"{self.key} has no mutator. Make one for the model, or call apply_fixed_architecture.")
        return self.mutator


class MutableScope(Mutable):
    """Groups mutables under a `key`, which an `InputChoice` may name in `choose_from`."""

    def __init__(self, key: Any) -> None:
        super().__init__()
        self._set_key(key)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if self.mutator is None:
            return super().__call__(*inputs, **options)
        self.mutator.enter_mutable_scope(self)
        try:
            return super().__call__(*inputs, **options)
        finally:
            self.mutator.exit_mutable_scope(self)


class _MutableChoice(Mutable):
    return_mask: bool

    def select(self, value: Any) -> None:
        Choice.select(self, value)  # type: ignore[arg-type]
        vars(self)["direct"] = "return_mask" in vars(self)  # False during __init__, which selects the first value

    def mix(self, *arguments: Any, **options: Any) -> None:
        super().mix(*arguments, **options)  # type: ignore[misc]
        vars(self)["direct"] = True

    def _refuse_masks(self) -> None:
        if self.return_mask or self.reduction == "none":
            raise InputError(f"{self.key} returns a mask or a list, so only a mutator can run it.")


class LayerChoice(_MutableChoice, space.LayerChoice):
    """A choice among layers. They are its direct children, so that legacy checkpoints load.

    Args:
        op_candidates: The layers, by name or in a list.
        reduction: How the outputs of several chosen layers are joined: "sum", "mean", "concat", or "none" for a list.
        return_mask: Whether `forward` returns the mask after the output.
        key: Its name in an architecture. Mutables that share a key decide alike. By default it is numbered.
    """

    def __init__(
        self,
        op_candidates: Mapping[str, nn.Module] | Iterable[nn.Module],
        reduction: str = "sum",
        return_mask: bool = False,
        key: Any = None,
    ) -> None:
        pairs = op_candidates.items() if isinstance(op_candidates, Mapping) else enumerate(op_candidates)
        named = {str(name): layer for name, layer in pairs}
        Choice.__init__(self, named, None)
        self._set_key(key)
        self._modules.update(named)
        for layer in named.values():
            spare_input(layer)
        self.label = self.key
        self.reduction, self.return_mask = reduction, return_mask

    @property
    def candidates(self) -> list[Any]:  # type: ignore[override]
        return list(self._modules.values())

    choices = candidates

    @property
    def names(self) -> list[str]:
        return list(self._modules)

    @property
    def length(self) -> int:
        return len(self)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.candidates)

    def __getitem__(self, index: int | str | slice) -> Any:
        return self._modules[index] if isinstance(index, str) else self.candidates[index]

    def __setitem__(self, index: int | str, layer: nn.Module | None) -> None:
        self._modules[index if isinstance(index, str) else self.names[index]] = layer
        self.values = tuple(self.names)

    def __delitem__(self, index: int | str | slice) -> None:
        names = index if isinstance(index, str) else self.names[index]
        self.keep(set(self.names) - set(names if isinstance(names, list) else [names]))

    def keep(self, values: Collection[Any]) -> None:
        for name in set(self.names) - set(values):
            del self._modules[name]
        self.values = tuple(self.names)
        Choice.select(self, self.values[0])

    def live_layers(self) -> list[nn.Module] | None:
        return super().live_layers() if self.direct else None

    def forward(self, *inputs: Any, **options: Any) -> Any:
        if self.direct:
            self._refuse_masks()
            return super().forward(*inputs, **options)
        output, mask = self._require_mutator().on_forward_layer_choice(self, *inputs, **options)
        return (output, mask) if self.return_mask else output


class InputChoice(_MutableChoice, space.InputChoice):
    """A choice among the inputs of `forward`, which are a list, or a mapping by the keys in `choose_from`.

    Args:
        n_candidates: How many inputs there are. Give this or `choose_from`.
        choose_from: For each input, the key of the mutable that it comes from, or `NO_KEY`.
        n_chosen: How many inputs are chosen. By default any number may be.

    The other arguments are those of `LayerChoice`.
    """

    NO_KEY = ""

    def __init__(
        self,
        n_candidates: int | None = None,
        choose_from: Sequence[str] | None = None,
        n_chosen: int | None = None,
        reduction: str = "sum",
        return_mask: bool = False,
        key: Any = None,
    ) -> None:
        sources = list(choose_from) if choose_from is not None else [self.NO_KEY] * (n_candidates or 0)
        if not sources or n_candidates not in (None, len(sources)) or not 0 <= (n_chosen or 0) <= len(sources):
            raise InputError("InputChoice needs n_candidates or choose_from, which must agree, and no more n_chosen.")
        try:
            space.InputChoice.__init__(self, len(sources), n_chosen)
        except InputError:  # netcarve's methods cannot list its values, but a mutator has no need to
            space.InputChoice.__init__(self, len(sources), 1)
        self._set_key(key)
        self.label = self.key
        self.choose_from, self.n_chosen = sources, n_chosen
        self.reduction, self.return_mask = reduction, return_mask

    def forward(self, inputs: Any) -> Any:
        inputs = [inputs[key] for key in self.choose_from] if isinstance(inputs, Mapping) else inputs
        if self.direct:
            self._refuse_masks()
            return super().forward(inputs)
        if len(inputs) != self.n_candidates:
            raise InputError(f"{self.key} expects a list of {self.n_candidates} inputs, not {len(inputs)}.")
        output, mask = self._require_mutator().on_forward_input_choice(self, inputs)
        return (output, mask) if self.return_mask else output

    def frozen(self, clone: Any) -> nn.Module:
        return _Keyed(self.choose_from, super().frozen(clone))


class _Keyed(nn.Module):
    """A frozen input choice that still takes its inputs by key."""

    def __init__(self, keys: list[str], fixed: nn.Module) -> None:
        super().__init__()
        self.keys, self.fixed = keys, fixed

    def forward(self, inputs: Any) -> Tensor:
        return self.fixed([inputs[key] for key in self.keys] if isinstance(inputs, Mapping) else inputs)


def names_of(mutable: LayerChoice | InputChoice) -> list[str]:
    return mutable.names if isinstance(mutable, LayerChoice) else mutable.choose_from
