"""The networks of cells: the supernet that a search trains, and the network of one genotype."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from netcarve.errors import InputError
from netcarve.models.darts import operations
from netcarve.models.darts.genotype import CELLS, Genotype
from netcarve.models.darts.operations import STANDARD, operation, pointwise
from netcarve.space import InputChoice, LayerChoice
from netcarve.space.choice import FixedInputs

STEMS = {"cifar": 1, "strided": 2, "imagenet": 8}  # how many times smaller each makes a side
FEWEST_LAYERS, MOST_LAYERS, MOST_CHANNELS = 3, 100, 1024


def stem_for(input_shape: Sequence[int]) -> str:
    side = math.sqrt(input_shape[1] * input_shape[2])
    return "cifar" if side <= 48 else "strided" if side <= 112 else "imagenet"


def check_size(channels: Any, layers: Any, stem: Any) -> None:
    if type(layers) is not int or not FEWEST_LAYERS <= layers <= MOST_LAYERS:
        raise InputError(f"A network has {FEWEST_LAYERS} to {MOST_LAYERS} layers, two of which reduce, not {layers!r}.")
    if type(channels) is not int or not 2 <= channels <= MOST_CHANNELS:
        raise InputError(f"A network starts with 2 to {MOST_CHANNELS} channels, not {channels!r}.")
    if stem not in tuple(STEMS):
        raise InputError(f"The stem is {stem!r}, but must be one of {', '.join(STEMS)}.")


class Place(NamedTuple):
    """Where a cell stands in its network."""

    older: int  # the channels of its two inputs
    newer: int
    channels: int
    reduces: bool
    follows_reduction: bool

    def stride(self, source: int) -> int:
        return 2 if self.reduces and source < 2 else 1


def places(stem: str, channels: int, layers: int, joined: Sequence[int]) -> Iterator[Place]:
    """`joined` is how many states the output of a normal cell joins, and of a reduction cell."""
    older = newer = channels if stem == "imagenet" else 3 * channels
    reduced = stem == "imagenet"
    for index in range(layers):
        reduces = index in (layers // 3, 2 * layers // 3)
        channels *= 2 if reduces else 1
        yield Place(older, newer, channels, reduces, reduced)
        older, newer, reduced = newer, joined[reduces] * channels, reduces


class Cell(nn.Module):
    def __init__(self, place: Place, nodes: Iterable[nn.Module], concat: Sequence[int], affine: bool) -> None:
        super().__init__()
        self.older = pointwise(place.older, place.channels, affine, halves=place.follows_reduction)
        self.newer = pointwise(place.newer, place.channels, affine)
        self.nodes, self.concat = nn.ModuleList(nodes), concat

    def forward(self, older: Tensor, newer: Tensor) -> Tensor:
        states = [self.older(older), self.newer(newer)]
        for node in self.nodes:
            states.append(node(tuple(states)))
        return torch.cat([states[index] for index in self.concat], 1)


class PartialNode(nn.Module):
    """PC-DARTS: the first channels go through the edges, the others around them, and the two are shuffled."""

    def __init__(self, through: InputChoice, around: InputChoice, parts: int) -> None:
        super().__init__()
        self.through, self.around, self.parts = through, around, parts

    def forward(self, states: Sequence[Tensor]) -> Tensor:
        width = states[0].shape[1] // self.parts
        first, others = zip(*(state.split([width, width * (self.parts - 1)], 1) for state in states))
        joined = torch.cat([self.through(first), self.around(others)], 1)
        return joined.movedim(1, -1).unflatten(-1, (self.parts, -1)).transpose(-1, -2).flatten(-2).movedim(-1, 1)


class DropPath(nn.Module):
    """Drops an operation's whole output for some of the pictures."""

    rate = 0.0

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.rate):
            return x
        return x * x.new_empty(len(x), 1, 1, 1).bernoulli_(1 - self.rate).div_(1 - self.rate)


class CellNetwork(nn.Module):
    """It returns class scores; in training, if it has an auxiliary head, a pair of them."""

    def __init__(
        self,
        input_shape: Sequence[int],
        classes: int,
        size: tuple[str, int, int],
        joined: Sequence[int],
        make_cell: Callable[[Place], Cell],
        auxiliary: bool = False,
    ) -> None:
        super().__init__()
        stem, channels, layers = size
        check_size(channels, layers, stem)
        self.stem, self.second_stem = _stems(stem, input_shape[0], channels)
        row = list(places(*size, joined))
        self.cells = nn.ModuleList(map(make_cell, row))
        widths = [joined[place.reduces] * place.channels for place in row]
        sides = {-(-side // (4 * STEMS[stem])) for side in input_shape[1:]}
        self.watched = 2 * layers // 3
        self.auxiliary = _auxiliary_head(widths[self.watched], sides, classes) if auxiliary else None
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes))

    def forward(self, x: Tensor) -> Any:
        older, early = self.stem(x), None
        newer = self.second_stem(older)
        for index, cell in enumerate(self.cells):
            older, newer = newer, cell(older, newer)
            if index == self.watched and self.training and self.auxiliary is not None:
                early = self.auxiliary(newer)
        return self.head(newer) if early is None else (self.head(newer), early)

    def set_drop_path(self, rate: float) -> None:
        for module in self.modules():
            if isinstance(module, DropPath):
                module.rate = rate


def _stems(stem: str, inputs: int, channels: int) -> tuple[nn.Module, nn.Module]:
    def unit(inputs: int, outputs: int, stride: int = 2) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]

    if stem != "imagenet":
        return nn.Sequential(*unit(inputs, 3 * channels, STEMS[stem])), nn.Identity()
    first = nn.Sequential(*unit(inputs, channels // 2), nn.ReLU(), *unit(channels // 2, channels))
    return first, nn.Sequential(nn.ReLU(), *unit(channels, channels))


def _auxiliary_head(inputs: int, sides: set[int], classes: int) -> nn.Module:
    pool = nn.AvgPool2d(5, min(sides) - 5) if sides in ({7}, {8}) else nn.AdaptiveAvgPool2d(2)
    first = (nn.Conv2d(inputs, 128, 1, bias=False), nn.BatchNorm2d(128), nn.ReLU())
    second = (nn.Conv2d(128, 768, 2, bias=False), nn.BatchNorm2d(768), nn.ReLU())
    return nn.Sequential(nn.ReLU(), pool, *first, *second, nn.Flatten(), nn.Linear(768, classes))


def darts_supernet(
    input_shape: Sequence[int] = (3, 32, 32),
    classes: int = 10,
    *,
    channels: int = 16,
    layers: int = 8,
    operations: Sequence[str] = STANDARD,
    nodes: int = 4,
    partial: int = 1,
    stem: str | None = None,
) -> CellNetwork:
    """The DARTS search space. One in `partial` of each state's channels goes through its edges.

    "normal.3.1" is the operation from state 1 to node 3 of the normal cell, and "normal.3" is that node's two inputs.
    """
    names = _checked(operations, nodes, channels, partial)

    def node(place: Place, index: int) -> nn.Module:
        label, strides = f"{CELLS[place.reduces]}.{index}", [place.stride(source) for source in range(index)]
        edges = [
            LayerChoice({n: operation(n, place.channels // partial, stride, True) for n in names}, f"{label}.{source}")
            for source, stride in enumerate(strides)
        ]
        through = InputChoice(index, 2, label=label, layers=edges)
        if partial == 1:
            return through
        around = [nn.MaxPool2d(2, ceil_mode=True) if stride > 1 else nn.Identity() for stride in strides]
        return PartialNode(through, InputChoice(index, 2, label=label, layers=around), partial)

    def cell(place: Place) -> Cell:
        return Cell(place, [node(place, index) for index in range(2, nodes + 2)], range(2, nodes + 2), affine=False)

    return CellNetwork(input_shape, classes, (stem or stem_for(input_shape), channels, layers), (nodes, nodes), cell)


def _checked(names: Sequence[str], nodes: int, channels: int, partial: int) -> tuple[str, ...]:
    if type(nodes) is not int or not 1 <= nodes <= 8:
        raise InputError(f"A cell has 1 to 8 nodes, not {nodes!r}.")
    if type(channels) is int and (partial < 1 or channels % partial):
        raise InputError(f"{channels} channels cannot be cut into {partial} parts. Use a multiple of {partial}.")
    return operations.checked([names] if isinstance(names, str) else names)


def genotype_of(picked: Mapping[str, Any]) -> Genotype:
    """From the values of the supernet's choices. A node's inputs keep the order in which they are given."""
    values: dict[str, Any] = {}
    for cell in CELLS:
        nodes = values[f"{cell}_concat"] = [node for node in range(2, len(picked)) if f"{cell}.{node}" in picked]
        values[cell] = [(picked[f"{cell}.{n}.{source}"], source) for n in nodes for source in picked[f"{cell}.{n}"]]
    return Genotype.of(values)


def darts_network(
    genotype: Genotype,
    input_shape: Sequence[int] = (3, 32, 32),
    classes: int = 10,
    *,
    channels: int = 36,
    layers: int = 20,
    auxiliary: bool = False,
    stem: str | None = None,
) -> CellNetwork:
    """The evaluation network of a genotype. Drop-path is off until `set_drop_path`."""

    def edge(name: str, place: Place, source: int) -> nn.Module:
        layer = operation(name, place.channels, place.stride(source), searching=False)
        return layer if isinstance(layer, nn.Identity) else nn.Sequential(layer, DropPath())

    def cell(place: Place) -> Cell:
        gene, concat = genotype.cell(place.reduces)
        nodes = [
            FixedInputs((first[1], second[1]), "sum", [edge(name, place, source) for name, source in (first, second)])
            for first, second in zip(gene[::2], gene[1::2])
        ]
        return Cell(place, nodes, concat, affine=True)

    size = (stem or stem_for(input_shape), channels, layers)
    joined = len(genotype.normal_concat), len(genotype.reduce_concat)
    return CellNetwork(input_shape, classes, size, joined, cell, auxiliary)
