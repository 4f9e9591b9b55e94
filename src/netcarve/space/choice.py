"""The choices. Each holds a selection: one of its values, or mixture weights over its candidates."""

import copy
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.errors import InputError
from netcarve.kernels.in_place import run_sparing_inputs, spare_input
from netcarve.kernels.mixture import mixture
from netcarve.kernels.units import has_hooks
from netcarve.space.architecture import plain_value

MAX_SUBSETS = 100_000
Copier = Callable[[nn.Module], nn.Module]


class Choice(nn.Module):
    """The base of the choices. A choice starts at its first value. Without a label, its path in the model is one."""

    selection: Any

    def __init__(self, values: Iterable[Any], label: str | None) -> None:
        super().__init__()
        self.label = label
        self.values: tuple[Any, ...] = plain_value(tuple(values), label)
        if not self.values or len(set(self.values)) < len(self.values):
            raise InputError(f"The choice {label!r} needs at least one value, each once, but has {self.values}.")
        self.select(self.values[0])

    def select(self, value: Any) -> None:
        """Make this choice take `value`, one of its `values`."""
        vars(self)["selection"] = self.values[self.values.index(value)]

    def frozen(self, clone: Copier) -> nn.Module:
        """Return the plain module that does what the selected value does. `clone` copies a child."""
        raise NotImplementedError

    def live_children(self) -> Iterable[nn.Module]:
        """Return the children that the selection runs."""
        return self.children()

    def extra_repr(self) -> str:
        return f"label={self.label!r}, values={self.values}"


class Mixable(Choice):
    """A choice that can also run all its candidates, and weigh their outputs."""

    among: Sequence[int] | None = None  # the indices of the candidates that a mixture runs, if not all

    def mix(self, weights: Tensor) -> None:
        """Run every candidate and weigh the outputs by `weights`, until the next `select` or `activate`."""
        count = len(self.among) if self.among else self.candidate_count
        if weights.shape != (count,):
            raise InputError(f"{self.label!r} needs {count} mixture weights, not {tuple(weights.shape)}.")
        vars(self)["selection"] = weights  # not through setattr, which would adopt a Parameter

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Take the mixture's weights along to another device."""
        if self.mixed:
            vars(self)["selection"] = fn(self.selection)
        return super()._apply(fn, recurse)

    @property
    def mixed(self) -> bool:
        return isinstance(self.selection, Tensor)

    @property
    def candidate_count(self) -> int:
        return len(self.values)


class LayerChoice(Mixable):
    """A choice of one among several modules.

    Args:
        candidates: The modules. The choice's values are a mapping's keys, or a list's indices.
        label: Its name in an architecture, by default its path in the model. Choices with one label move together.
    """

    skip_dropout = 0.0
    channel_share = 1.0

    def __init__(self, candidates: Mapping[Any, nn.Module] | Iterable[nn.Module], label: str | None = None):
        named = candidates if isinstance(candidates, Mapping | nn.ModuleDict) else dict(enumerate(candidates))
        super().__init__(named.keys(), label)
        self.candidates = nn.ModuleList(named.values())
        for layer in self.candidates:  # so that it does the same when selected or extracted as in a mixture
            spare_input(layer)

    def mix(
        self,
        weights: Tensor,
        skip_dropout: float = 0.0,
        channel_share: float = 1.0,
        *,
        among: Sequence[int] | None = None,
    ) -> None:
        """Run the candidates and weigh their outputs, until the next `select` or `activate`.

        Args:
            weights: One weight for each candidate that runs.
            skip_dropout: In training, the rate of a dropout after the candidates that are `nn.Identity`.
            channel_share: In training, only a random share of the channels goes through the candidates, which must
                then keep the input's shape.
            among: The indices of the candidates that run, by default all.
        """
        vars(self)["among"] = among
        super().mix(weights)
        vars(self).update(skip_dropout=skip_dropout, channel_share=channel_share)

    def _mixed_layers(self) -> Sequence[nn.Module]:
        return list(self.candidates) if self.among is None else [self.candidates[index] for index in self.among]

    def keep(self, values: Collection[Any]) -> None:
        """Drop every candidate whose value is not in `values`."""
        kept = {value: layer for value, layer in zip(self.values, self.candidates) if value in values}
        self.values = tuple(kept)
        self.candidates = nn.ModuleList(kept.values())
        self.select(self.values[0])

    def live_layers(self) -> list[nn.Module] | None:
        return None if self.mixed else [self.candidates[self.values.index(self.selection)]]

    def live_children(self) -> Iterable[nn.Module]:
        return self.live_layers() or self._mixed_layers()

    def forward(self, *inputs: Any, **options: Any) -> Any:
        if chosen := self.live_layers():
            return chosen[0](*inputs, **options)
        if options or len(inputs) != 1 or not isinstance(inputs[0], Tensor):
            outputs = (run_sparing_inputs(layer, *inputs, **options) for layer in self._mixed_layers())
            return sum(weight * output for weight, output in zip(self.selection, outputs))
        x = inputs[0]
        if self.channel_share == 1 or not self.training:
            return self._mixture(x)
        # PC-DARTS, equation 1. A space that is built with partial channels also saves their work.
        order = torch.rand(x.shape[1], device=x.device).argsort().view(-1, *[1] * (x.ndim - 2))
        drawn = order < math.ceil(self.channel_share * x.shape[1])
        return torch.where(drawn, self._mixture(x * drawn), x)

    def _mixture(self, x: Tensor) -> Tensor:
        return mixture([(x, layer) for layer in self._mixed_layers()], self.selection, self._dropout_rate())

    def _dropout_rate(self) -> float:
        return self.skip_dropout if self.training else 0.0

    def frozen(self, clone: Copier) -> nn.Module:
        return clone(self.candidates[self.values.index(self.selection)])


class Repeat(Mixable):
    """A choice of how many blocks of a row run, from the first.

    Args:
        blocks: A module to copy, a list of modules, or a function from the index to a module.
        depth: A list of depths, a `(least, most)` tuple, or a `ValueChoice`.
        label: Its name in an architecture, by default that of `depth` or its path in the model.
    """

    def __init__(
        self,
        blocks: nn.Module | Sequence[nn.Module] | Callable[[int], nn.Module],
        depth: int | Sequence[int] | Choice,
        label: str | None = None,
    ) -> None:
        if isinstance(depth, Choice):
            label = label or depth.label
            depth = list(depth.values)
        elif isinstance(depth, tuple) and len(depth) == 2:
            depth = range(depth[0], depth[1] + 1)
        super().__init__([depth] if isinstance(depth, int) else depth, label)
        most = max(self.values)
        if isinstance(blocks, Sequence | nn.ModuleList):
            row = list(blocks)[:most]
        elif isinstance(blocks, nn.Module):
            row = [copy.deepcopy(blocks) for _ in range(most)]
        else:
            row = [blocks(index) for index in range(most)]
        if len(row) < most or min(self.values) < 0:
            raise InputError(f"{label!r} has {len(row)} blocks, so it cannot have the depths {self.values}.")
        self.blocks = nn.ModuleList(row)

    def live_layers(self) -> list[nn.Module] | None:
        return None if self.mixed else list(self.blocks)[: self.selection]

    def live_children(self) -> Iterable[nn.Module]:
        return self.blocks if self.mixed else list(self.blocks)[: self.selection]

    def forward(self, x: Any) -> Any:
        chosen = self.live_layers()
        if chosen is not None:
            for block in chosen:
                x = block(x)
            return x
        outputs = list(itertools.accumulate(self.blocks, lambda x, block: run_sparing_inputs(block, x), initial=x))
        return sum(weight * outputs[depth] for weight, depth in zip(self.selection, self.values))

    def frozen(self, clone: Copier) -> nn.Module:
        return nn.Sequential(*map(clone, list(self.blocks)[: self.selection]))


class InputChoice(Mixable):
    """A choice of some tensors from a list. Its values are tuples of indices, and its mixture has a weight per input.

    Args:
        n_candidates: The length of the list.
        n_chosen: How many are chosen. None allows any number from one.
        reduction: How the chosen ones are combined: "sum", "mean" or "concat".
        label: Its name in an architecture, by default its path in the model.
        layers: A module for each input to go through first, which runs only if that input is chosen. This makes the
            choice a node of a cell.
    """

    def __init__(
        self,
        n_candidates: int,
        n_chosen: int | None = 1,
        reduction: str = "sum",
        label: str | None = None,
        *,
        layers: Iterable[nn.Module] | None = None,
    ) -> None:
        if reduction not in ("sum", "mean", "concat"):
            raise InputError(f"reduction must be 'sum', 'mean' or 'concat', not {reduction!r}.")
        sizes = range(1, n_candidates + 1) if n_chosen is None else [n_chosen]
        if min(sizes, default=0) < 1 or not 0 < sum(math.comb(n_candidates, n) for n in sizes) <= MAX_SUBSETS:
            raise InputError(
                f"{label!r} cannot choose {n_chosen} of {n_candidates} inputs: it must choose at least one, "
                f"in at most {MAX_SUBSETS:,} ways."
            )
        super().__init__((s for n in sizes for s in itertools.combinations(range(n_candidates), n)), label)
        self.n_candidates, self.n_chosen = n_candidates, n_chosen
        self.reduction = reduction
        self.layers = nn.ModuleList(layers)
        if layers is not None and len(self.layers) != n_candidates:
            raise InputError(
                f"{label!r} has {n_candidates} inputs, so it needs that many layers, not {len(self.layers)}."
            )

    @property
    def candidate_count(self) -> int:
        return self.n_candidates

    def live_children(self) -> Iterable[nn.Module]:
        return self.layers if self.mixed or not self.layers else [self.layers[index] for index in self.selection]

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        if len(inputs) != self.n_candidates:
            raise InputError(f"{self.label!r} expects a list of {self.n_candidates} inputs, not {len(inputs)}.")
        if self.mixed and self.layers and self.reduction == "sum":
            return self._node(inputs)
        chosen = inputs if self.mixed else [inputs[index] for index in self.selection]
        outputs = [run_sparing_inputs(layer, x) for layer, x in zip(self.live_children(), chosen)] or list(chosen)
        if self.mixed:
            outputs = [weight * y for weight, y in zip(self.selection, outputs)]
        return combine(outputs, self.reduction)

    def _node(self, inputs: Sequence[Tensor]) -> Tensor:
        """Mix the edges. If they are mixtures too, all form one sum, which the kernels run at once."""
        edges: list[Any] = list(self.layers)
        if not all(map(_is_full_mixture, edges)) or len({(e._dropout_rate(), e.candidate_count) for e in edges}) > 1:
            return mixture(list(zip(inputs, edges)), self.selection)
        terms = [(x, layer) for x, edge in zip(inputs, edges) for layer in edge.candidates]
        weights = torch.stack([edge.selection for edge in edges]) * self.selection[:, None]
        return mixture(terms, weights.flatten(), edges[0]._dropout_rate())

    def frozen(self, clone: Copier) -> nn.Module:
        return FixedInputs(self.selection, self.reduction, map(clone, self.live_children()))


def _is_full_mixture(edge: nn.Module) -> bool:
    return type(edge) is LayerChoice and edge.mixed and edge.channel_share == 1 and not (edge.among or has_hooks(edge))


def combine(tensors: list[Tensor], reduction: str) -> Tensor:
    if reduction == "concat":
        return torch.cat(tensors, 1)
    total = sum(tensors[1:], tensors[0])
    return total / len(tensors) if reduction == "mean" else total


class FixedInputs(nn.Module):
    """What an `InputChoice` becomes in an extracted network."""

    def __init__(self, indices: tuple[int, ...], reduction: str, layers: Iterable[nn.Module] = ()) -> None:
        super().__init__()
        self.indices, self.reduction = indices, reduction
        self.layers = nn.ModuleList(layers)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        chosen = [inputs[index] for index in self.indices]
        return combine(
            [run_sparing_inputs(layer, x) for layer, x in zip(self.layers, chosen)] or chosen, self.reduction
        )
