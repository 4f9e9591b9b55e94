"""What the spaces of the published benchmark tables share: one operation at each of a few places."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from netcarve.errors import InputError
from netcarve.limits import Limits, Meter, Predictor
from netcarve.models.space import Shapes, Space, SpaceInfo, Values, total_cost
from netcarve.space import Architecture, Cost, extract
from netcarve.space.paths import check, labelled

_LARGEST = {"channels": 512, "cells": 20}
_ExtraCosts = dict[tuple[str, str], Cost]  # by label and operation


@dataclass(frozen=True)
class Benchmark:
    """How a benchmark writes its architectures. An architecture states its size only if that differs from `size`."""

    labels: tuple[str, ...]
    operations: tuple[str, ...]  # in the order of the table's digits
    size: Values

    def uniform(self, operation: str) -> Architecture:
        return Architecture(dict.fromkeys(self.labels, operation))

    def validate(self, architecture: Values) -> Architecture:
        sizes = {key: range(1, _LARGEST[key] + 1) for key in self.size if key in architecture}
        check({**dict.fromkeys(self.labels, self.operations), **sizes}, architecture)
        operations = {label: architecture[label] for label in self.labels}
        return Architecture(operations, **{key: int(architecture[key]) for key in sizes})

    def recognises(self, architecture: Values) -> bool:
        same_labels = set(self.labels) == set(architecture) - set(self.size)
        return same_labels and architecture[self.labels[0]] in self.operations

    def spelling(self, architecture: Values) -> dict[str, str]:
        return {"code": "".join(str(self.operations.index(architecture[label])) for label in self.labels)}

    def from_code(self, code: str) -> Architecture | None:
        by_digit = {str(digit): operation for digit, operation in enumerate(self.operations)}
        if len(code) != len(self.labels) or not set(code) <= set(by_digit):
            return None
        return Architecture({label: by_digit[digit] for label, digit in zip(self.labels, code)})

    def space_info(self, name: str, describe: Callable[[Values], list[tuple[str, str]]], **search: int) -> SpaceInfo:
        """Return the catalogue entry. `search` holds the default of an option `search_KEY` for each key of the size."""
        return SpaceInfo(
            name,
            defaults={**self.size, **search},
            for_search=tuple(search),
            scales=False,
            published_for={"input_shape": [3, 32, 32], "classes": 10},
            method="synflow",  # its picks were the best of all methods on both tables
            validate=self.validate,
            spelling=self.spelling,
            describe=describe,
            recognises=self.recognises,
            from_code=self.from_code,
        )


class _AdditiveMeter(Meter):
    """Adds up what each operation changes at its place, so that a few traces predict a whole table."""

    space: "TabulatedSpace"

    def _predict(self, predictor: Predictor, architecture: Architecture) -> float:
        benchmark = self.space.benchmark
        base = architecture | benchmark.uniform(benchmark.operations[0])
        variants = [base | {key: architecture[key]} for key in benchmark.labels if architecture[key] != base[key]]
        if len(variants) <= 1:
            return super()._predict(predictor, architecture)
        return self.latency(base) + sum(self.latency(variant) - self.latency(base) for variant in variants)


class TabulatedSpace(Space):
    """An option such as `search_channels` makes the supernet smaller than the networks that it stands for."""

    benchmark: ClassVar[Benchmark]
    build: Callable[..., nn.Module]

    def __init__(self, shapes: Shapes, limits: Limits, options: Values | None = None) -> None:
        super().__init__(shapes, limits, options)
        self.meter = _AdditiveMeter(self)
        self._cost_tables: dict[Architecture, tuple[Cost, _ExtraCosts]] = {}  # by size

    def _build(self, **size: Any) -> nn.Module:
        self.info.validate({**self.benchmark.uniform(self.benchmark.operations[0]), **size})
        return self.build(*self.shapes, **size)

    def _unusual_size(self, values: Values) -> dict[str, int]:
        return {key: values[key] for key, usual in self.benchmark.size.items() if values.get(key, usual) != usual}

    def supernet(self, **options: Any) -> nn.Module:
        options = {**self.info.defaults, **self.options, **options}
        return self._build(**{key: min(options[key], options[f"search_{key}"]) for key in self.benchmark.size})

    def network(self, architecture: Values) -> nn.Module:
        supernet = self._build(**self._unusual_size(architecture))
        return extract(supernet, {label: architecture[label] for label in self.benchmark.labels})

    def cost(self, architecture: Values) -> Cost:
        size = Architecture(self._unusual_size(architecture))
        if size not in self._cost_tables:
            with torch.random.fork_rng(devices=[]):
                self._cost_tables[size] = _cost_table(self._build(**size), self.shapes.input_shape)
        base, extra = self._cost_tables[size]
        return total_cost([base, *(extra[label, architecture[label]] for label in self.benchmark.labels)])

    def canonical(self, choices: Values) -> Architecture:
        return Architecture(choices)

    def resolve(self, choices: Values) -> Architecture:
        return self.canonical(choices) | self._unusual_size(self.options)

    def baseline(self) -> Architecture:
        """Put the heaviest operation at as many of the last places as the limits allow, and the identity elsewhere."""
        labels = self.benchmark.labels
        identity = next(name for name in self.benchmark.operations if name in ("identity", "skip_connect"))
        least = self.benchmark.uniform(identity)
        heaviest = self.heaviest_choices()
        for first in range(len(labels) // 2, len(labels) + 1):
            choices = least | {label: heaviest[label] for label in labels[first:]}
            if self.meter.fits(choices):
                return self.resolve(choices)
        raise InputError(
            f"No network of the {self.info.name} space fits within {self.limits}. On this data the least has "
            f"{self.meter.needs(self.resolve(least))}. Raise the limit, or narrow the networks with --set channels=8."
        )

    def adopt(self, architecture: Values) -> Architecture:
        size = {key: self.options[key] for key in self.benchmark.size if key in self.options}
        return self.meter.require_fit(self.info.validate({**architecture, **size}))

    def heaviest_choices(self) -> Architecture:
        uniform = [self.benchmark.uniform(operation) for operation in self.benchmark.operations]
        return max(uniform, key=lambda choices: self.cost(self.resolve(choices)).macs)


@torch.no_grad()
def _cost_table(supernet: nn.Module, input_shape: tuple[int, ...]) -> tuple[Cost, _ExtraCosts]:
    """Return the cost with the first operation everywhere, and what each other one adds at its place."""
    extra: _ExtraCosts = defaultdict(lambda: Cost(0, 0))

    def count_candidates(choice: Any, inputs: tuple) -> None:
        costs = [_count(layer, inputs[0]) for layer in choice.candidates]
        for value, cost in zip(choice.values, costs):
            difference = Cost(cost.params - costs[0].params, cost.macs - costs[0].macs)
            extra[choice.label, value] = total_cost([extra[choice.label, value], difference])

    x = torch.zeros(1, *input_shape)
    base = _count(extract(supernet.eval()), x)
    for _, choice in labelled(supernet):
        choice.register_forward_pre_hook(count_candidates)
    supernet(x)
    return base, extra


def _count(network: nn.Module, x: Tensor) -> Cost:
    macs: list[int] = []

    def count_layer(layer: Any, _inputs: tuple, output: Tensor) -> None:
        macs.append(output.numel() * layer.weight[0].numel())

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(layer.register_forward_hook(count_layer))
        network(x)
    return Cost(sum(p.numel() for p in network.parameters()), sum(macs))
