"""The cell space within a run: it sizes the network of a genotype to the data and the limits."""

import bisect
import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from netcarve.errors import InputError
from netcarve.models.darts import networks, nni_files, operations
from netcarve.models.darts.genotype import CELLS, Genotype
from netcarve.models.darts.operations import NONE, SKIP, STANDARD, kind_and_kernel
from netcarve.models.elastic import shrunk
from netcarve.models.space import Space, Values
from netcarve.space import Architecture, Cost, choices
from netcarve.space.paths import narrow

_PUBLISHED_SIZE = {"cifar": (36, 20), "strided": (36, 20), "imagenet": (48, 14)}  # channels and layers
_CHANNELS = (*range(2, 12), *range(12, 257, 4))
_DEPTHS = (20, 14, 8, 5, 3)
_CHANNELS_PER_LAYER = 1.8  # as in the published CIFAR network
_WIDENING = 2.5  # how much wider than the dearest cell's network a cheap cell's may be
_MOST_MACS_A_MS = 2e8  # no processor runs these thin layers faster
_SIZE = ("stem", "channels", "layers")


def _edge_cost(name: str, channels: int, stride: int, before: Sequence[int], after: Sequence[int]) -> Cost:
    kind, kernel = kind_and_kernel(name)
    mixer, taps = channels * channels, kernel * kernel
    weights, norms = {
        SKIP: (mixer, 1) if stride > 1 else (0, 0),
        "sep_conv": (2 * (taps * channels + mixer), 2),
        "dil_conv": (taps * channels + mixer, 1),
        "conv": (taps * mixer, 1),
        "flat_conv": (2 * kernel * mixer, 1),
    }.get(kind, (0, 0))
    rows = (before[0] + after[0]) / 2 if kind == "flat_conv" else after[0]  # its first half keeps every row
    return Cost(weights + 2 * norms * channels, round(weights * rows * after[1]))


def network_cost(genotype: Genotype, input_shape: Sequence[int], classes: int, size: tuple[str, int, int]) -> Cost:
    """By arithmetic alone, without the auxiliary head."""
    (stem, channels, _), sides, parts = size, input_shape[1:], []

    def conv(inputs: int, outputs: int, sides: Sequence[int]) -> None:
        parts.append(Cost(inputs * outputs + 2 * outputs, inputs * outputs * math.prod(sides)))

    widths = [channels // 2, channels, channels] if stem == "imagenet" else [3 * channels]
    for inputs, outputs in zip([input_shape[0], *widths], widths):
        conv(9 * inputs, outputs, sides := shrunk(sides, 1 if stem == "cifar" else 2))
    for place in networks.places(*size, (len(genotype.normal_concat), len(genotype.reduce_concat))):
        conv(place.older + place.newer, place.channels, sides)
        parts.append(Cost(2 * place.channels, 0))  # each of the two inputs has a batch norm
        before, sides = sides, shrunk(sides, place.stride(0))
        for name, source in genotype.cell(place.reduces)[0]:
            stride = place.stride(source)
            parts.append(_edge_cost(name, place.channels, stride, before if stride > 1 else sides, sides))
    features = len(genotype.cell(place.reduces)[1]) * place.channels
    parts.append(Cost((features + 1) * classes, features * classes))
    return Cost(*map(sum, zip(*parts)))


class DartsSpace(Space):
    """`channels` and `layers` are the supernet's or, where a genotype is given, its network's."""

    name, method, regular_steps, sizes_picks = "darts", "pdarts", True, True
    progressive_start: Values = {"layers": 5}
    for_search = ("operations", "nodes", "partial")
    published_for: Values = {"input_shape": [3, 32, 32], "classes": 10}
    defaults: Values = {"channels": 16, "layers": 8, "operations": STANDARD, "nodes": 4, "partial": 1}

    def supernet(self, **changes: Any) -> nn.Module:
        return networks.darts_supernet(self.task.input_shape, self.task.classes, **self.options | changes)

    def path_supernet(self) -> nn.Module:
        """A node drops its edges itself, and no genotype has `none`."""
        model = self.supernet()
        narrow(model, {label: [value for value in values if value != NONE] for label, values in choices(model).items()})
        return model

    def network(self, architecture: Values, auxiliary: bool = False) -> networks.CellNetwork:
        size, task = {key: architecture[key] for key in _SIZE}, self.task
        return networks.darts_network(
            Genotype.of(architecture), task.input_shape, task.classes, auxiliary=auxiliary, **size
        )

    def cost(self, architecture: Values) -> Cost:
        stem, channels, layers = (architecture[key] for key in _SIZE)
        return network_cost(
            Genotype.of(architecture), self.task.input_shape, self.task.classes, (stem, channels, layers)
        )

    def _of_size(self, genotype: Genotype, channels: int, layers: int) -> Architecture:
        stem = networks.stem_for(self.task.input_shape)
        return Architecture(genotype._asdict(), stem=stem, channels=channels, layers=layers)

    def _is_over(self, architecture: Architecture) -> bool:
        """A network whose arithmetic alone is far too slow is not built to have its blocks listed."""
        if self.limits.use(cost := self.cost(architecture), cost.macs / _MOST_MACS_A_MS) > 1:
            return True
        return self.use(architecture) > 1

    def _widest(self, genotype: Genotype, layers: int, most: float = math.inf) -> Architecture | None:
        def is_over(channels: int) -> bool:
            return channels > most or self._is_over(self._of_size(genotype, channels, layers))

        fitting = bisect.bisect_left(_CHANNELS, True, key=is_over)
        return self._of_size(genotype, _CHANNELS[fitting - 1], layers) if fitting else None

    def _fitted(self, genotype: Genotype) -> Architecture:
        """The deepest network within the limits that is not too narrow for its depth."""
        for layers in _DEPTHS:
            found = self._widest(genotype, layers)
            if found and (found["channels"] >= min(_CHANNELS_PER_LAYER * layers, 36) - 1 or layers == _DEPTHS[-1]):
                return found
        least = self.needs(self._of_size(genotype, _CHANNELS[0], _DEPTHS[-1]))
        raise InputError(
            f"No network of cells is sure to fit within {self.limits}. On this data the least has "
            f"{least}. Raise the limit, or lower --image-size."
        )

    def _dearest(self) -> Genotype:
        options = {**self.defaults, **self.options}
        names = [name for name in operations.checked(options["operations"]) if name != NONE]
        name = max(names, key=lambda name: _edge_cost(name, 16, 2, (2, 2), (1, 1)))
        gene, concat = ((name, 0), (name, 1)) * options["nodes"], tuple(range(2, options["nodes"] + 2))
        return Genotype(gene, concat, gene, concat)

    def typical(self) -> Architecture:
        return self._fitted(self._dearest())

    def heaviest(self) -> Architecture:
        return (typical := self.typical()) | {"channels": int(_WIDENING * typical["channels"])}

    def heaviest_pick(self) -> Architecture:
        name = self._dearest().normal[0][0]
        options = choices(self.supernet(layers=networks.FEWEST_LAYERS))
        return Architecture({label: name if name in values else values[0] for label, values in options.items()})

    def canonical(self, pick: Values) -> Architecture:
        """An edge that its node does not choose has the first operation."""
        first = next(name for name in {**self.defaults, **self.options}["operations"] if name != NONE)
        idle = [k for k in pick if k.count(".") == 2 and int(k.rpartition(".")[2]) not in pick[k.rpartition(".")[0]]]
        return Architecture(pick) | dict.fromkeys(idle, first)

    def lighter(self) -> dict[str, Any]:
        return {} if "channels" in self.options else {"channels": 8}

    def settle(self, pick: Values) -> Architecture:
        genotype = networks.genotype_of(pick)
        if not self.limits:
            return self._of_size(genotype, *_PUBLISHED_SIZE[networks.stem_for(self.task.input_shape)])
        heaviest = self.heaviest()
        return self._widest(genotype, heaviest["layers"], heaviest["channels"]) or self._fitted(genotype)

    def adopt(self, architecture: Values) -> Architecture:
        """Of the size asked for, else its own, else the published one. Only the last two shrink to a limit."""
        genotype, asked = Genotype.of(architecture), {key: self.options[key] for key in _SIZE if key in self.options}
        published = self._of_size(genotype, *_PUBLISHED_SIZE[networks.stem_for(self.task.input_shape)])
        sized = self.checked({**published, **architecture, **asked})
        return super().adopt(sized if asked or not self._is_over(sized) else self._fitted(genotype))

    @staticmethod
    def checked(architecture: Values) -> Architecture:
        if any(map(nni_files.LABEL.fullmatch, architecture)):
            return Architecture(nni_files.genotype_from_nni(architecture)._asdict())
        allowed = (*Genotype._fields, *_SIZE)
        if unknown := [label for label in architecture if label not in allowed]:
            raise InputError(f"An architecture of cells has no {unknown[0]!r}. Its labels are {', '.join(allowed)}.")
        given = {"stem": "cifar", "channels": 16, "layers": 8, **architecture}
        networks.check_size(given["channels"], given["layers"], given["stem"])
        return Architecture(architecture) | Genotype.of(architecture)._asdict()

    @staticmethod
    def spelling(architecture: Values) -> dict[str, str]:
        return {"genotype": str(Genotype.of(architecture))}

    @staticmethod
    def describe(architecture: Values) -> list[tuple[str, str]]:
        genotype = Genotype.of(architecture)
        lines: list[tuple[str, str]] = []
        for cell in CELLS:
            gene, concat = genotype.cell(cell == "reduce")
            edges = [f"{name}(s{source})" for name, source in gene]
            rows = [
                f"s{node} = {first} + {second}" for node, (first, second) in enumerate(zip(edges[::2], edges[1::2]), 2)
            ]
            rows.append(f"output = {', '.join(f's{node}' for node in concat)}, joined")
            lines += zip([cell, *[""] * len(rows)], rows)
        size = "{layers} cells, {channels} channels at first, {stem} stem"
        return [*lines, ("network", size.format(**architecture))] if set(_SIZE) <= set(architecture) else lines
