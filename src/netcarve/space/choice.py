"""The choices. Each holds a selection: one of its values, or mixture weights over its candidates."""

import copy
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.errors import InputError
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

    def extra_repr(self) -> str:
        return f"label={self.label!r}, values={self.values}"


class _Mixable(Choice):
    def mix(self, weights: Tensor) -> None:
        """Run every candidate and weigh the outputs, until the next `select` or `activate`."""
        if weights.shape != (self._candidate_count(),):
            raise InputError(
                f"{self.label!r} needs {self._candidate_count()} mixture weights, not {tuple(weights.shape)}."
            )
        vars(self)["selection"] = weights  # not through setattr, which would adopt a Parameter

    @property
    def mixed(self) -> bool:
        return isinstance(self.selection, Tensor)

    def _candidate_count(self) -> int:
        return len(self.values)


class LayerChoice(_Mixable):
    """One of several modules. Its values are a mapping's keys, or a list's indices."""

    def __init__(self, candidates: Mapping[Any, nn.Module] | Iterable[nn.Module], label: str | None = None):
        named = candidates if isinstance(candidates, Mapping | nn.ModuleDict) else dict(enumerate(candidates))
        super().__init__(named.keys(), label)
        self.candidates = nn.ModuleList(named.values())

    def live_layers(self) -> list[nn.Module] | None:
        return None if self.mixed else [self.candidates[self.values.index(self.selection)]]

    def forward(self, *inputs: Any, **options: Any) -> Any:
        if chosen := self.live_layers():
            return chosen[0](*inputs, **options)
        return sum(weight * layer(*inputs, **options) for weight, layer in zip(self.selection, self.candidates))

    def frozen(self, clone: Copier) -> nn.Module:
        return clone(self.candidates[self.values.index(self.selection)])


class Repeat(_Mixable):
    """The first `depth` of a row of blocks.

    `blocks` is a module to copy, a list, or a function from the index to a module. `depth` is a list
    of depths, a `(least, most)` tuple, or a `ValueChoice`.
    """

    def __init__(
        self,
        blocks: nn.Module | Sequence[nn.Module] | Callable[[int], nn.Module],
        depth: "int | Sequence[int] | ValueChoice",
        label: str | None = None,
    ) -> None:
        if isinstance(depth, ValueChoice):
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

    def forward(self, x: Any) -> Any:
        if (chosen := self.live_layers()) is not None:
            for block in chosen:
                x = block(x)
            return x
        outputs = list(itertools.accumulate(self.blocks, lambda x, block: block(x), initial=x))
        return sum(weight * outputs[depth] for weight, depth in zip(self.selection, self.values))

    def frozen(self, clone: Copier) -> nn.Module:
        return nn.Sequential(*map(clone, list(self.blocks)[: self.selection]))


class InputChoice(_Mixable):
    """`n_chosen` of a list of tensors (any number from one, for None), summed, averaged or joined.

    Its values are tuples of indices. Its mixture has one weight for each input.
    """

    def __init__(
        self, n_candidates: int, n_chosen: int | None = 1, reduction: str = "sum", label: str | None = None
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
        self.n_candidates, self.reduction = n_candidates, reduction

    def _candidate_count(self) -> int:
        return self.n_candidates

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        if len(inputs) != self.n_candidates:
            raise InputError(f"{self.label!r} expects a list of {self.n_candidates} inputs, not {len(inputs)}.")
        if self.mixed:
            return _combine([weight * x for weight, x in zip(self.selection, inputs)], self.reduction)
        return _combine([inputs[index] for index in self.selection], self.reduction)

    def frozen(self, clone: Copier) -> nn.Module:
        return FixedInputs(self.selection, self.reduction)


def _combine(tensors: list[Tensor], reduction: str) -> Tensor:
    if reduction == "concat":
        return torch.cat(tensors, 1)
    total = sum(tensors[1:], tensors[0])
    return total / len(tensors) if reduction == "mean" else total


class FixedInputs(nn.Module):
    def __init__(self, indices: tuple[int, ...], reduction: str) -> None:
        super().__init__()
        self.indices, self.reduction = indices, reduction

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return _combine([inputs[index] for index in self.indices], self.reduction)


class Variable(nn.Module):
    """A value that depends on choices. `*`, `+` and `//` make further ones."""

    @property
    def value(self) -> Any:
        raise NotImplementedError

    def outcomes(self) -> Sequence[Any]:
        raise NotImplementedError

    def frozen(self, clone: Copier) -> nn.Module:
        return FixedValue(self.value)

    def __mul__(self, other: "int | Variable") -> "Variable":
        return _Formula(operator.mul, self, other)

    def __add__(self, other: "int | Variable") -> "Variable":
        return _Formula(operator.add, self, other)

    def __floordiv__(self, other: "int | Variable") -> "Variable":
        return _Formula(operator.floordiv, self, other)

    __rmul__, __radd__ = __mul__, __add__


class ValueChoice(Variable, Choice):
    """One of several values, such as a layer's width or kernel size. Read it as `.value`."""

    def __init__(self, values: Iterable[Any], label: str | None = None) -> None:
        Choice.__init__(self, values, label)

    @property
    def value(self) -> Any:
        return self.selection

    def outcomes(self) -> Sequence[Any]:
        return self.values


class FixedValue(nn.Module):
    def __init__(self, value: Any) -> None:
        super().__init__()
        self.value = value


class _Formula(Variable):
    def __init__(self, function: Callable[[Any, Any], Any], left: Variable, right: int | Variable) -> None:
        super().__init__()
        self.function, self.left, self.right = function, left, right

    @property
    def value(self) -> Any:
        return self.function(self.left.value, current(self.right))

    def outcomes(self) -> Sequence[Any]:
        rights = self.right.outcomes() if isinstance(self.right, Variable) else [self.right]
        return sorted({self.function(left, right) for left in self.left.outcomes() for right in rights})


def current(size: Any) -> Any:
    return size.value if isinstance(size, Variable) else size


def largest(size: Any) -> Any:
    return max(size.outcomes()) if isinstance(size, Variable) else size
