"""The choices. Each holds a selection: one of its values, or mixture weights over its candidates."""

import copy
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.errors import InputError
from netcarve.kernels.mixture import mixture
from netcarve.kernels.units import hooked
from netcarve.space.architecture import plain_value

MAX_SUBSETS = 100_000
Copier = Callable[[nn.Module], nn.Module]


class Choice(nn.Module):
    """A decision. It starts at its first value. Without a label, its path in the model is its label."""

    selection: Any

    def __init__(self, values: Iterable[Any], label: str | None) -> None:
        super().__init__()
        self.label = label
        self.values: tuple[Any, ...] = plain_value(tuple(values), label)
        if not self.values or len(set(self.values)) < len(self.values):
            raise InputError(f"The choice {label!r} needs at least one value, each once, but has {self.values}.")
        self.select(self.values[0])

    def select(self, value: Any) -> None:
        vars(self)["selection"] = self.values[self.values.index(value)]

    def frozen(self, clone: Copier) -> nn.Module:
        """The plain module that does what the selected value does."""
        raise NotImplementedError

    def live_children(self) -> Iterable[nn.Module]:
        """Those that the selection runs."""
        return self.children()

    def extra_repr(self) -> str:
        return f"label={self.label!r}, values={self.values}"


class Mixable(Choice):
    among: Sequence[int] | None = None  # the places of the candidates that a mixture runs, if not all

    def mix(self, weights: Tensor) -> None:
        """Run every candidate and weigh the outputs, until the next `select` or `activate`."""
        if weights.shape != (count := len(self.among or range(self.candidate_count)),):
            raise InputError(f"{self.label!r} needs {count} mixture weights, not {tuple(weights.shape)}.")
        vars(self)["selection"] = weights  # not through setattr, which would adopt a Parameter

    @property
    def mixed(self) -> bool:
        return isinstance(self.selection, Tensor)

    @property
    def candidate_count(self) -> int:
        return len(self.values)


class LayerChoice(Mixable):
    """One of several modules. Its values are a mapping's keys, or a list's indices."""

    skip_dropout, channel_share = 0.0, 1.0

    def __init__(self, candidates: Mapping[Any, nn.Module] | Iterable[nn.Module], label: str | None = None):
        named = candidates if isinstance(candidates, Mapping | nn.ModuleDict) else dict(enumerate(candidates))
        super().__init__(named.keys(), label)
        self.candidates = nn.ModuleList(named.values())

    def mix(
        self,
        weights: Tensor,
        skip_dropout: float = 0.0,
        channel_share: float = 1.0,
        *,
        among: Sequence[int] | None = None,
    ) -> None:
        """In training, `skip_dropout` follows the candidates that are `nn.Identity`, and only a random
        `channel_share` of the channels goes through the candidates, which must then keep the input's shape.
        With `among`, only the candidates at those places run, and `weights` are theirs.
        """
        vars(self)["among"] = among
        super().mix(weights)
        vars(self).update(skip_dropout=skip_dropout, channel_share=channel_share)

    def _mixed_layers(self) -> Sequence[nn.Module]:
        return list(self.candidates) if self.among is None else [self.candidates[place] for place in self.among]

    def keep(self, values: Collection[Any]) -> None:
        """Drop every other candidate."""
        kept = {value: layer for value, layer in zip(self.values, self.candidates) if value in values}
        self.values, self.candidates = tuple(kept), nn.ModuleList(kept.values())
        self.select(self.values[0])

    def live_layers(self) -> list[nn.Module] | None:
        return None if self.mixed else [self.candidates[self.values.index(self.selection)]]

    def live_children(self) -> Iterable[nn.Module]:
        return self.live_layers() or self._mixed_layers()

    def forward(self, *inputs: Any, **options: Any) -> Any:
        if chosen := self.live_layers():
            return chosen[0](*inputs, **options)
        if options or len(inputs) != 1 or not isinstance(x := inputs[0], Tensor):
            return sum(
                weight * layer(*inputs, **options) for weight, layer in zip(self.selection, self._mixed_layers())
            )
        if self.channel_share == 1 or not self.training:
            return self._mixture(x)
        # PC-DARTS, equation 1. A space that is built with partial channels also saves their work.
        order = torch.rand(x.shape[1], device=x.device).argsort().view(-1, *[1] * (x.ndim - 2))
        drawn = order < math.ceil(self.channel_share * x.shape[1])
        return torch.where(drawn, self._mixture(x * drawn), x)

    def _mixture(self, x: Tensor) -> Tensor:
        return mixture(
            [(x, layer) for layer in self._mixed_layers()], self.selection, self.skip_dropout * self.training
        )

    def frozen(self, clone: Copier) -> nn.Module:
        return clone(self.candidates[self.values.index(self.selection)])


class Repeat(Mixable):
    """The first `depth` of a row of blocks.

    `blocks` is a module to copy, a list, or a function from the index to a module. `depth` is a list
    of depths, a `(least, most)` tuple, or a `ValueChoice`.
    """

    def __init__(
        self,
        blocks: nn.Module | Sequence[nn.Module] | Callable[[int], nn.Module],
        depth: int | Sequence[int] | Choice,
        label: str | None = None,
    ) -> None:
        if isinstance(depth, Choice):
            label, depth = label or depth.label, list(depth.values)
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
        if (chosen := self.live_layers()) is not None:
            for block in chosen:
                x = block(x)
            return x
        outputs = list(itertools.accumulate(self.blocks, lambda x, block: block(x), initial=x))
        return sum(weight * outputs[depth] for weight, depth in zip(self.selection, self.values))

    def frozen(self, clone: Copier) -> nn.Module:
        return nn.Sequential(*map(clone, list(self.blocks)[: self.selection]))


class InputChoice(Mixable):
    """`n_chosen` of a list of tensors (any number from one, for None), summed, averaged or joined.

    Its values are tuples of indices. Its mixture has one weight for each input. With `layers`, each input
    first goes through its own, which runs only if that input is chosen: this is a node of a cell.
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
        self.n_candidates, self.n_chosen, self.reduction = n_candidates, n_chosen, reduction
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
        outputs = [layer(x) for layer, x in zip(self.live_children(), chosen)] or list(chosen)
        return _combine(
            [weight * y for weight, y in zip(self.selection, outputs)] if self.mixed else outputs, self.reduction
        )

    def _node(self, inputs: Sequence[Tensor]) -> Tensor:
        """Edges that are mixtures themselves make one sum with it, which the kernels run in one go."""
        edges: list[Any] = list(self.layers)
        whole = all(
            type(e) is LayerChoice and e.mixed and e.channel_share == 1 and not (e.among or hooked(e)) for e in edges
        )
        if not whole or len({(e.skip_dropout * e.training, e.candidate_count) for e in edges}) > 1:
            return mixture(list(zip(inputs, edges)), self.selection)
        terms = [(x, layer) for x, edge in zip(inputs, edges) for layer in edge.candidates]
        weights = torch.stack([edge.selection for edge in edges]) * self.selection[:, None]
        return mixture(terms, weights.flatten(), edges[0].skip_dropout * edges[0].training)

    def frozen(self, clone: Copier) -> nn.Module:
        return FixedInputs(self.selection, self.reduction, map(clone, self.live_children()))


def _combine(tensors: list[Tensor], reduction: str) -> Tensor:
    if reduction == "concat":
        return torch.cat(tensors, 1)
    total = sum(tensors[1:], tensors[0])
    return total / len(tensors) if reduction == "mean" else total


class FixedInputs(nn.Module):
    def __init__(self, indices: tuple[int, ...], reduction: str, layers: Iterable[nn.Module] = ()) -> None:
        super().__init__()
        self.indices, self.reduction, self.layers = indices, reduction, nn.ModuleList(layers)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        chosen = [inputs[index] for index in self.indices]
        return _combine([layer(x) for layer, x in zip(self.layers, chosen)] or chosen, self.reduction)
