"""The networks of cells: the supernet that a search trains, and the network of one genotype."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from netcarve.errors import InputError
from netcarve.models.darts.genotype import CELLS, Genotype
from netcarve.models.darts.operations import STANDARD, operation, pointwise, validate_operations
from netcarve.models.elastic import shrunk
from netcarve.space import InputChoice, LayerChoice
from netcarve.space.choice import FixedInputs

STEMS = {"cifar": 1, "strided": 2, "imagenet": 8}  # how many times smaller each makes a side
FEWEST_LAYERS, MOST_LAYERS = 3, 100
MOST_CHANNELS = 1024


def stem_for(input_shape: Sequence[int]) -> str:
    side = math.sqrt(input_shape[1] * input_shape[2])
    if side <= 48:
        return "cifar"
    return "strided" if side <= 112 else "imagenet"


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
    """Yield each cell's place. `joined` is how many states a normal cell's output joins, and a reduction cell's."""
    older = newer = channels if stem == "imagenet" else 3 * channels
    follows_reduction = stem == "imagenet"
    for index in range(layers):
        reduces = index in (layers // 3, 2 * layers // 3)
        if reduces:
            channels *= 2
        yield Place(older, newer, channels, reduces, follows_reduction)
        older, newer = newer, joined[reduces] * channels
        follows_reduction = reduces


class Cell(nn.Module):
    def __init__(self, place: Place, nodes: Iterable[nn.Module], concat: Sequence[int], affine: bool) -> None:
        super().__init__()
        self.older = pointwise(place.older, place.channels, affine, halves=place.follows_reduction)
        self.newer = pointwise(place.newer, place.channels, affine)
        self.nodes = nn.ModuleList(nodes)
        self.concat = concat

    def forward(self, older: Tensor, newer: Tensor) -> Tensor:
        states = [self.older(older), self.newer(newer)]
        for node in self.nodes:
            states.append(node(tuple(states)))
        return torch.cat([states[index] for index in self.concat], 1)


class PartialNode(nn.Module):
    """PC-DARTS: the first channels go through the edges, the others around them, and the two are shuffled."""

    def __init__(self, through: InputChoice, around: InputChoice, parts: int) -> None:
        super().__init__()
        self.through = through
        self.around = around
        self.parts = parts

    def forward(self, states: Sequence[Tensor]) -> Tensor:
        width = states[0].shape[1] // self.parts
        first, others = zip(*(state.split([width, width * (self.parts - 1)], 1) for state in states))
        joined = torch.cat([self.through(first), self.around(others)], 1)
        # A channel shuffle, in a form that keeps the channels-last layout.
        return joined.movedim(1, -1).unflatten(-1, (self.parts, -1)).transpose(-1, -2).flatten(-2).movedim(-1, 1)


class DropPath(nn.Module):
    """Drops an operation's whole output for some of the pictures."""

    rate = 0.0

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.rate):
            return x
        return x * x.new_empty(len(x), 1, 1, 1).bernoulli_(1 - self.rate).div_(1 - self.rate)


class CellNetwork(nn.Module):
    """A stem, cells and a head. It returns class scores, or in training with an auxiliary head a pair of them."""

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
        cell_places = list(places(*size, joined))
        self.cells = nn.ModuleList(map(make_cell, cell_places))
        widths = [joined[place.reduces] * place.channels for place in cell_places]
        sides = set(shrunk(input_shape[1:], 4 * STEMS[stem]))
        self.auxiliary_index = 2 * layers // 3
        self.auxiliary = _auxiliary_head(widths[self.auxiliary_index], sides, classes) if auxiliary else None
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes))

    def forward(self, x: Tensor) -> Any:
        older = self.stem(x)
        newer = self.second_stem(older)
        early = None
        for index, cell in enumerate(self.cells):
            output = cell(older, newer)
            older, newer = newer, output
            if index == self.auxiliary_index and self.training and self.auxiliary is not None:
                early = self.auxiliary(newer)
        return self.head(newer) if early is None else (self.head(newer), early)

    def set_drop_path(self, rate: float) -> None:
        """Set the chance that training drops an operation's output for a picture."""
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
    """Build the supernet of the DARTS search space.

    "normal.3.1" is the operation from state 1 to node 3 of the normal cell, and "normal.3" is that node's two inputs.

    Args:
        input_shape: A picture's channels, height and width.
        classes: The number of outputs.
        channels: The channels of the first cells, which each of the two reduction cells doubles.
        layers: The number of cells.
        operations: The names of the candidates on each edge.
        nodes: The nodes of a cell, beside its two inputs.
        partial: One in this many of a state's channels goes through its edges, as in PC-DARTS.
        stem: "cifar", "strided" or "imagenet". By default it suits the input.
    """
    if type(nodes) is not int or not 1 <= nodes <= 8:
        raise InputError(f"A cell has 1 to 8 nodes, not {nodes!r}.")
    if type(channels) is int and (partial < 1 or channels % partial):
        raise InputError(f"{channels} channels cannot be cut into {partial} parts. Use a multiple of {partial}.")
    names = validate_operations([operations] if isinstance(operations, str) else operations)
    indices = range(2, nodes + 2)

    def cell(place: Place) -> Cell:
        return Cell(place, [_search_node(place, index, names, partial) for index in indices], indices, affine=False)

    return CellNetwork(input_shape, classes, (stem or stem_for(input_shape), channels, layers), (nodes, nodes), cell)


def _search_node(place: Place, index: int, names: Sequence[str], partial: int) -> nn.Module:
    label = f"reduce.{index}" if place.reduces else f"normal.{index}"
    strides = [place.stride(source) for source in range(index)]
    edges = []
    for source, stride in enumerate(strides):
        candidates = {name: operation(name, place.channels // partial, stride, searching=True) for name in names}
        edges.append(LayerChoice(candidates, f"{label}.{source}"))
    through = InputChoice(index, 2, label=label, layers=edges)
    if partial == 1:
        return through
    around = [nn.MaxPool2d(2, ceil_mode=True) if stride > 1 else nn.Identity() for stride in strides]
    return PartialNode(through, InputChoice(index, 2, label=label, layers=around), partial)


def genotype_of(choices: Mapping[str, Any]) -> Genotype:
    """Return the genotype of the supernet's choices. A node's inputs keep the order in which they are given."""
    values: dict[str, Any] = {}
    for cell in CELLS:
        nodes = [node for node in range(2, len(choices)) if f"{cell}.{node}" in choices]
        values[cell] = [(choices[f"{cell}.{n}.{source}"], source) for n in nodes for source in choices[f"{cell}.{n}"]]
        values[f"{cell}_concat"] = nodes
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
    """Build the evaluation network of a genotype. Drop-path is off until its `set_drop_path` is called.

    Args:
        genotype: The two cells.
        input_shape: A picture's channels, height and width.
        classes: The number of outputs.
        channels: The channels of the first cells, which each of the two reduction cells doubles.
        layers: The number of cells.
        auxiliary: Whether to add a second head, whose scores it also returns in training.
        stem: "cifar", "strided" or "imagenet". By default it suits the input.
    """
    size = (stem or stem_for(input_shape), channels, layers)
    joined = len(genotype.normal_concat), len(genotype.reduce_concat)
    return CellNetwork(input_shape, classes, size, joined, functools.partial(_fixed_cell, genotype), auxiliary)


def _fixed_cell(genotype: Genotype, place: Place) -> Cell:
    gene, concat = genotype.cell(place.reduces)
    edges = []
    for name, source in gene:
        layer = operation(name, place.channels, place.stride(source), searching=False)
        edges.append(layer if isinstance(layer, nn.Identity) else nn.Sequential(layer, DropPath()))
    sources = tuple(source for _, source in gene)
    nodes = [FixedInputs(sources[i : i + 2], "sum", edges[i : i + 2]) for i in range(0, len(gene), 2)]
    return Cell(place, nodes, concat, affine=True)
