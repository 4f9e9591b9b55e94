"""What the spaces of the published benchmark tables share: one operation at each of a few places."""

import functools
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.errors import InputError
from netcarve.models.predictor import Predictor
from netcarve.models.space import Space, Values
from netcarve.space import Architecture, Cost, extract
from netcarve.space.paths import check, labelled

_LARGEST = {"channels": 512, "cells": 20}


class TabulatedSpace(Space):
    """An architecture states its size only where that is not the benchmark's.

    An option such as `search_channels` makes the supernet smaller than the networks that it stands for.
    """

    scales, method = False, "synflow"  # its picks were the best of all methods on both tables
    published_for: Values = {"input_shape": [3, 32, 32], "classes": 10}
    labels: tuple[str, ...]
    operations: tuple[str, ...]  # in the order of the tables' digits
    size: Values  # the benchmark's
    build: Callable[..., nn.Module]

    def _build(self, **size: Any) -> nn.Module:
        self.checked({**dict.fromkeys(self.labels, self.operations[0]), **size})
        return self.build(self.task.input_shape, self.task.classes, **size)

    def _size_of(self, values: Values) -> dict[str, int]:
        return {key: values[key] for key, usual in self.size.items() if values.get(key, usual) != usual}

    def supernet(self, **changes: Any) -> nn.Module:
        options = {**self.defaults, **self.options, **changes}
        return self._build(**{key: min(options[key], options[f"search_{key}"]) for key in self.size})

    def network(self, architecture: Values) -> nn.Module:
        return extract(self._build(**self._size_of(architecture)), {k: architecture[k] for k in self.labels})

    @functools.cached_property
    def _tables(self) -> dict[Architecture, tuple[Cost, dict[tuple[str, str], Cost]]]:
        return {}

    def cost(self, architecture: Values) -> Cost:
        """That of the first operation everywhere, and what each other one adds at its place."""
        if (size := Architecture(self._size_of(architecture))) not in self._tables:
            with torch.random.fork_rng(devices=[]):
                self._tables[size] = _additions(self._build(**size), self.task.input_shape)
        base, added = self._tables[size]
        return Cost(*map(sum, zip(base, *(added[label, architecture[label]] for label in self.labels))))

    def _predicted(self, predictor: Predictor, architecture: Architecture) -> float:
        """Likewise, so that a whole table can be told from a few traces."""
        base = architecture | self._all(self.operations[0])
        changes = [base | {label: architecture[label]} for label in self.labels if architecture[label] != base[label]]
        if len(changes) <= 1:
            return super()._predicted(predictor, architecture)
        return self.latency(base) + sum(self.latency(changed) - self.latency(base) for changed in changes)

    def settle(self, pick: Values) -> Architecture:
        return self.canonical(pick) | self._size_of(self.options)

    def _all(self, operation: str) -> Architecture:
        return Architecture(dict.fromkeys(self.labels, operation))

    def heaviest_pick(self) -> Architecture:
        return max(map(self._all, self.operations), key=lambda pick: self.cost(self.settle(pick)).macs)

    def typical(self) -> Architecture:
        """The heaviest operation at as many of the last places as the limits allow, and the identity elsewhere."""
        least = self._all(next(name for name in self.operations if name in ("identity", "skip_connect")))
        heaviest, count = self.heaviest_pick(), len(self.labels)
        picks = (least | {k: heaviest[k] for k in self.labels[first:]} for first in range(count // 2, count + 1))
        if found := next(filter(self.feasible, picks), None):
            return self.settle(found)
        raise InputError(
            f"No network of the {self.name} space fits within {self.limits}. On this data the least has "
            f"{self.needs(self.settle(least))}. Raise the limit, or narrow the networks with --set channels=8."
        )

    def adopt(self, architecture: Values) -> Architecture:
        sized = self.checked({**architecture, **{key: self.options[key] for key in self.size if key in self.options}})
        return super().adopt(sized)

    @classmethod
    def checked(cls, architecture: Values) -> Architecture:
        sizes = {key: range(1, _LARGEST[key] + 1) for key in cls.size if key in architecture}
        check({**dict.fromkeys(cls.labels, cls.operations), **sizes}, architecture)
        return Architecture({k: architecture[k] for k in cls.labels}, **{k: int(architecture[k]) for k in sizes})

    @classmethod
    def spelling(cls, architecture: Values) -> dict[str, str]:
        return {"code": "".join(str(cls.operations.index(architecture[label])) for label in cls.labels)}

    @classmethod
    def from_code(cls, code: str) -> Architecture | None:
        if len(code) != len(cls.labels) or not set(code) <= set(map(str, range(len(cls.operations)))):
            return None
        return Architecture({label: cls.operations[int(digit)] for label, digit in zip(cls.labels, code)})


@torch.no_grad()
def _additions(supernet: nn.Module, input_shape: tuple[int, ...]) -> tuple[Cost, dict[tuple[str, str], Cost]]:
    added: dict[tuple[str, str], Cost] = defaultdict(lambda: Cost(0, 0))

    def note(choice: Any, inputs: tuple) -> None:
        costs = [_cost_on(layer, inputs[0]) for layer in choice.candidates]
        for value, own in zip(choice.values, costs):
            so_far = added[choice.label, value]
            added[choice.label, value] = Cost(*(a + b - c for a, b, c in zip(so_far, own, costs[0])))

    base = _cost_on(extract(supernet.eval()), x := torch.zeros(1, *input_shape))
    for _, choice in labelled(supernet):
        choice.register_forward_pre_hook(note)
    supernet(x)
    return base, added


def _cost_on(network: nn.Module, x: Tensor) -> Cost:
    macs: list[int] = []
    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(
                    layer.register_forward_hook(lambda m, _, y: macs.append(y.numel() * m.weight[0].numel()))
                )
        network(x)
    return Cost(sum(p.numel() for p in network.parameters()), sum(macs))
