"""The cell space within a run: it sizes the network of a genotype to the data and the limits."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from netcarve.errors import InputError
from netcarve.models.darts import networks, nni_files
from netcarve.models.darts.genotype import CELLS, Genotype
from netcarve.models.darts.operations import NONE, SKIP, STANDARD, kind_and_kernel, validate_operations
from netcarve.models.darts.published import PUBLISHED
from netcarve.models.elastic import shrunk
from netcarve.models.space import Space, SpaceInfo, Values, total_cost
from netcarve.space import Architecture, Cost, paths

_PUBLISHED_SIZE = {"cifar": (36, 20), "strided": (36, 20), "imagenet": (48, 14)}  # channels and layers
_CHANNELS = (*range(2, 12), *range(12, 257, 4))
_DEPTHS = (20, 14, 8, 5, 3)
_CHANNELS_PER_LAYER = 1.8  # as in the published CIFAR network
_WIDENING = 2.5  # how much wider than the costliest cell's network a cheap cell's may be
_MOST_MACS_PER_MS = 2e8  # no processor runs these thin layers faster
_SIZE = ("stem", "channels", "layers")


def _edge_cost(name: str, channels: int, stride: int, in_size: Sequence[int], out_size: Sequence[int]) -> Cost:
    kind, kernel = kind_and_kernel(name)
    pointwise = channels * channels
    separable = kernel * kernel * channels + pointwise
    weights, norms = {
        SKIP: (pointwise, 1) if stride > 1 else (0, 0),
        "sep_conv": (2 * separable, 2),
        "dil_conv": (separable, 1),
        "conv": (kernel * kernel * pointwise, 1),
        "flat_conv": (2 * kernel * pointwise, 1),
    }.get(kind, (0, 0))
    rows = (in_size[0] + out_size[0]) / 2 if kind == "flat_conv" else out_size[0]  # its first half keeps every row
    return Cost(weights + 2 * norms * channels, round(weights * rows * out_size[1]))


def _conv_cost(fan_in: int, outputs: int, size: Sequence[int], norms: int = 1) -> Cost:
    return Cost(fan_in * outputs + 2 * norms * outputs, fan_in * outputs * math.prod(size))


def _network_cost(architecture: Values, input_shape: Sequence[int], classes: int) -> Cost:
    """Count by arithmetic alone, without the auxiliary head."""
    genotype = Genotype.of(architecture)
    stem, channels, layers = (architecture[key] for key in _SIZE)
    size = input_shape[1:]
    parts = []
    widths = [channels // 2, channels, channels] if stem == "imagenet" else [3 * channels]
    for inputs, outputs in itertools.pairwise([input_shape[0], *widths]):
        size = shrunk(size, 1 if stem == "cifar" else 2)
        parts.append(_conv_cost(9 * inputs, outputs, size))
    for place in networks.places(stem, channels, layers, (len(genotype.normal_concat), len(genotype.reduce_concat))):
        parts.append(_conv_cost(place.older + place.newer, place.channels, size, norms=2))  # the cell's two inputs
        gene, concat = genotype.cell(place.reduces)
        out_size = shrunk(size, place.stride(0))
        for name, source in gene:
            stride = place.stride(source)
            parts.append(_edge_cost(name, place.channels, stride, size if stride > 1 else out_size, out_size))
        size = out_size
    features = len(concat) * place.channels
    return total_cost([*parts, Cost((features + 1) * classes, features * classes)])


def _recognises(architecture: Values) -> bool:
    return any(label in Genotype._fields or nni_files.LABEL.fullmatch(label) for label in architecture)


def _validate(architecture: Values) -> Architecture:
    if any(map(nni_files.LABEL.fullmatch, architecture)):
        return Architecture(nni_files.genotype_from_nni(architecture)._asdict())
    allowed = (*Genotype._fields, *_SIZE)
    if unknown := [label for label in architecture if label not in allowed]:
        raise InputError(f"An architecture of cells has no {unknown[0]!r}. Its labels are {', '.join(allowed)}.")
    size = {"stem": "cifar", "channels": 16, "layers": 8, **architecture}
    networks.check_size(size["channels"], size["layers"], size["stem"])
    return Architecture(architecture) | Genotype.of(architecture)._asdict()


def _describe(architecture: Values) -> list[tuple[str, str]]:
    genotype = Genotype.of(architecture)
    rows = []
    for cell in CELLS:
        gene, concat = genotype.cell(cell == "reduce")
        edges = [f"{name}(s{source})" for name, source in gene]
        for node, (first, second) in enumerate(zip(edges[::2], edges[1::2]), 2):
            rows.append((cell if node == 2 else "", f"s{node} = {first} + {second}"))
        rows.append(("", f"output = {', '.join(f's{node}' for node in concat)}, joined"))
    if set(_SIZE) <= set(architecture):
        rows.append(("network", "{layers} cells, {channels} channels at first, {stem} stem".format(**architecture)))
    return rows


class DartsSpace(Space):
    """The options `channels` and `layers` are the supernet's or, where a genotype is given, its network's."""

    only_for_searching = (NONE,)
    info = SpaceInfo(
        "darts",
        defaults={"channels": 16, "layers": 8, "operations": STANDARD, "nodes": 4, "partial": 1},
        for_search=("operations", "nodes", "partial"),
        sizes_picks=True,
        published_for={"input_shape": [3, 32, 32], "classes": 10},
        method="pdarts",
        progressive_start={"layers": 5},
        regular_steps=True,
        validate=_validate,
        spelling=lambda architecture: {"genotype": str(Genotype.of(architecture))},
        describe=_describe,
        recognises=_recognises,
        named={name: genotype._asdict() for name, genotype in PUBLISHED.items()},
    )

    def supernet(self, **options: Any) -> nn.Module:
        return networks.darts_supernet(*self.shapes, **self.options | options)

    def network(self, architecture: Values, auxiliary: bool = False) -> networks.CellNetwork:
        size = {key: architecture[key] for key in _SIZE}
        return networks.darts_network(Genotype.of(architecture), *self.shapes, auxiliary=auxiliary, **size)

    def cost(self, architecture: Values) -> Cost:
        return _network_cost(architecture, *self.shapes)

    def canonical(self, choices: Values) -> Architecture:
        """Give the first operation to each edge that its node does not choose."""
        first = next(name for name in self._option("operations") if name != NONE)
        values = dict(choices)
        for label in choices:
            node, _, source = label.rpartition(".")
            is_edge = label.count(".") == 2
            if is_edge and int(source) not in choices[node]:
                values[label] = first
        return Architecture(values)

    def resolve(self, choices: Values) -> Architecture:
        genotype = networks.genotype_of(choices)
        if not self.limits:
            return self._at_published_size(genotype)
        heaviest = self.heaviest_architecture()
        return self._widest(genotype, heaviest["layers"], heaviest["channels"]) or self._fit(genotype)

    def baseline(self) -> Architecture:
        return self._fit(self._costliest_genotype())

    def adopt(self, architecture: Values) -> Architecture:
        """Use the size in the options, else its own, else the published one. Only the last two shrink to a limit."""
        genotype = Genotype.of(architecture)
        requested = {key: self.options[key] for key in _SIZE if key in self.options}
        sized = _validate({**self._at_published_size(genotype), **architecture, **requested})
        if not requested and self._is_over(sized):
            sized = self._fit(genotype)
        return self.meter.require_fit(sized)

    def path_supernet(self) -> nn.Module:
        """Leave `none` out: a node drops its edges itself, and no genotype has it."""
        model = self.supernet()
        kept = {label: [value for value in values if value != NONE] for label, values in paths.choices(model).items()}
        paths.narrow(model, kept)
        return model

    def heaviest_choices(self) -> Architecture:
        name, _ = self._costliest_genotype().normal[0]
        options = paths.choices(self.supernet(layers=networks.FEWEST_LAYERS))
        return Architecture({label: name if name in values else values[0] for label, values in options.items()})

    def heaviest_architecture(self) -> Architecture:
        baseline = self.baseline()
        return baseline | {"channels": int(_WIDENING * baseline["channels"])}

    def lighter_options(self) -> dict[str, Any]:
        return {} if "channels" in self.options else {"channels": 8}

    def _option(self, name: str) -> Any:
        return self.options.get(name, self.info.defaults[name])

    def _at_size(self, genotype: Genotype, channels: int, layers: int) -> Architecture:
        stem = networks.stem_for(self.shapes.input_shape)
        return Architecture(genotype._asdict(), stem=stem, channels=channels, layers=layers)

    def _at_published_size(self, genotype: Genotype) -> Architecture:
        return self._at_size(genotype, *_PUBLISHED_SIZE[networks.stem_for(self.shapes.input_shape)])

    def _is_over(self, architecture: Architecture) -> bool:
        # A network whose arithmetic alone is far too slow is not built to have its blocks listed.
        cost = self.cost(architecture)
        at_best = {**cost._asdict(), "latency_ms": cost.macs / _MOST_MACS_PER_MS}
        return self.limits.fraction_used(at_best) > 1 or self.meter.fraction_used(architecture) > 1

    def _widest(self, genotype: Genotype, layers: int, most_channels: float = math.inf) -> Architecture | None:
        def is_over(channels: int) -> bool:
            return channels > most_channels or self._is_over(self._at_size(genotype, channels, layers))

        first_over = bisect.bisect_left(_CHANNELS, True, key=is_over)
        return self._at_size(genotype, _CHANNELS[first_over - 1], layers) if first_over else None

    def _fit(self, genotype: Genotype) -> Architecture:
        """Return the deepest network within the limits that is not too narrow for its depth."""
        for layers in _DEPTHS:
            least_channels = 0 if layers == _DEPTHS[-1] else min(_CHANNELS_PER_LAYER * layers, 36) - 1
            widest = self._widest(genotype, layers)
            if widest and widest["channels"] >= least_channels:
                return widest
        least = self.meter.needs(self._at_size(genotype, _CHANNELS[0], _DEPTHS[-1]))
        raise InputError(
            f"No network of cells is sure to fit within {self.limits}. On this data the least has "
            f"{least}. Raise the limit, or lower --image-size."
        )

    def _costliest_genotype(self) -> Genotype:
        names = [name for name in validate_operations(self._option("operations")) if name != NONE]
        name = max(names, key=lambda name: _edge_cost(name, 16, 2, (2, 2), (1, 1)))
        nodes = self._option("nodes")
        gene = ((name, 0), (name, 1)) * nodes
        concat = tuple(range(2, nodes + 2))
        return Genotype(gene, concat, gene, concat)
