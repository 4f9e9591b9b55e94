"""The space of NAS-Bench-201 (Dong and Yang, 2020): one cell of four nodes, with an operation on each of six edges."""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from netcarve.models.space import Values
from netcarve.models.tabulated import Benchmark, TabulatedSpace
from netcarve.space import Architecture, LayerChoice, Zero

LABELS = ("0-1", "0-2", "1-2", "0-3", "1-3", "2-3")  # an edge's source and its target
OPERATIONS = ("none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3")
_NODES = (1, 2, 3)


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(nn.ReLU(), conv, nn.BatchNorm2d(outputs))


def _candidates(channels: int) -> dict[str, nn.Module]:
    pool = nn.AvgPool2d(3, 1, 1, count_include_pad=False)
    return dict(
        zip(OPERATIONS, [Zero(), nn.Identity(), _unit(channels, channels, 1), _unit(channels, channels, 3), pool])
    )


class Cell(nn.Module):
    may_pick_none = True  # unlike in a DARTS cell, "none" is an operation that a final network may have

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.edges = nn.ModuleList(LayerChoice(_candidates(channels), label) for label in LABELS)

    def forward(self, x: Tensor) -> Tensor:
        states = [x]
        edges = iter(self.edges)
        for _ in _NODES:
            first, *others = (next(edges)(state) for state in states)
            states.append(sum(others, first))
        return states[-1]


class Reduction(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_unit(inputs, 2 * inputs, 3, 2), *_unit(2 * inputs, 2 * inputs, 3))
        self.shortcut = nn.Sequential(nn.AvgPool2d(2, ceil_mode=True), nn.Conv2d(inputs, 2 * inputs, 1, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


def nb201_supernet(
    input_shape: Sequence[int] = (3, 32, 32), classes: int = 10, *, channels: int = 16, cells: int = 5
) -> nn.Sequential:
    """Build the supernet of NAS-Bench-201. The label "1-3" is the edge from node 1 to node 3 in every cell.

    Args:
        input_shape: A picture's channels, height and width.
        classes: The number of outputs.
        channels: The channels of the first of the three stages. Each later one has twice as many.
        cells: The cells in each stage.
    """
    stem = nn.Sequential(nn.Conv2d(input_shape[0], channels, 3, 1, 1, bias=False), nn.BatchNorm2d(channels))
    layers: list[nn.Module] = [stem]
    for stage in range(3):
        width = channels * 2**stage
        if stage > 0:
            layers.append(Reduction(width // 2))
        layers += [Cell(width) for _ in range(cells)]
    head = (nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(*layers, nn.Sequential(*head, nn.Linear(width, classes)))


class _CellBenchmark(Benchmark):
    """Beside six digits, it writes a cell as "|none~0|+|none~0|skip_connect~1|+...", by operation and source."""

    def spelling(self, architecture: Values) -> dict[str, str]:
        nodes = ("|".join(f"{architecture[f'{i}-{node}']}~{i}" for i in range(node)) for node in _NODES)
        return super().spelling(architecture) | {"cell": "+".join(f"|{node}|" for node in nodes)}

    def from_code(self, code: str) -> Architecture | None:
        edges = re.findall(r"\b(\w+)~(\d)", code)
        if code.startswith("|") and [source for _, source in edges] == [label[0] for label in LABELS]:
            return Architecture({label: name for label, (name, _) in zip(LABELS, edges)})
        return super().from_code(code)


def _describe(architecture: Values) -> list[tuple[str, str]]:
    rows: list[tuple[str, str]] = []
    for node in _NODES:
        edges = " + ".join(f"{architecture[f'{source}-{node}']}(s{source})" for source in range(node))
        rows.append(("" if rows else "cell", f"s{node} = {edges}"))
    size = {**Nb201Space.benchmark.size, **architecture}
    return [*rows, ("network", f"3 stages of {size['cells']} cells, {size['channels']} channels at first")]


class Nb201Space(TabulatedSpace):
    benchmark = _CellBenchmark(LABELS, OPERATIONS, {"channels": 16, "cells": 5})
    info = benchmark.space_info("nb201", _describe, search_channels=16, search_cells=5)
    build = staticmethod(nb201_supernet)

    def lighter_options(self) -> dict[str, Any]:
        return {} if {"cells", "search_cells"} & set(self.options) else {"search_cells": 1}
