"""What a run needs of a search space: its networks, and its entry in the catalogue."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from netcarve.errors import InputError
from netcarve.limits import Limits, Meter
from netcarve.space import Architecture, Cost, counting, extract, paths, sample
from netcarve.space.blocks import Block, traced
from netcarve.space.checking import check_space

Values = Mapping[str, Any]
_BASELINE_SAMPLES = 16
_MOST_VALUES_TRIED = 64  # of one choice, in the descent to a baseline


class Shapes(NamedTuple):
    """The (channels, height, width) of a network's input, and the number of its outputs."""

    input_shape: tuple[int, int, int]
    classes: int

    @property
    def side(self) -> float:
        """The side of a square picture with as many pixels."""
        return math.sqrt(self.input_shape[1] * self.input_shape[2])


def total_cost(parts: Iterable[Cost]) -> Cost:
    params, macs = zip(*parts)
    return Cost(sum(params), sum(macs))


def _list_values(architecture: Values) -> list[tuple[str, str]]:
    return [(label, str(value)) for label, value in architecture.items()]


@dataclass(frozen=True)
class SpaceInfo:
    """A space's entry in the catalogue: what is known of it without data. Only the name is required.

    A class outside the catalogue goes without `method`, `scores`, `describe`, `spelling` and the last three fields,
    which a run looks up by the space's name.

    Args:
        name: What `--space` calls it.
        defaults: The options that it takes from `--set`, with their defaults.
        for_search: Those options that shape only the supernet, and mean nothing to a given network.
        scales: Whether it sizes its networks to the limits. If so, a run without a limit gets a default one.
        sizes_picks: Whether it sizes the network of each set of choices on its own, so that any of them fits.
        published_for: The `input_shape` and `classes` of its published networks.
        standardised: Whether its networks take pictures of mean 0 and deviation 1, or else in 0..1.
        scores: What its networks return: "logits", or "lengths", which are probabilities as they stand.
        method: The search method that suits it, for a run that names none.
        progressive_start: The options of the first stage of P-DARTS, which later stages deepen.
        regular_steps: Whether the kernels ask for the same few blocks of memory at every step.
        validate: Checks an architecture that a user gave, and returns it in its usual form.
        spelling: Returns the ways in which the space's papers write an architecture, by name.
        describe: Returns a (part, text) row for each part of an architecture's network.
        recognises: Returns whether an architecture's labels are this space's, so that `--space` can be left out.
        from_code: Reads an architecture from its short text, and returns None for any other text.
        named: Its published architectures, by the names that `--arch` takes.
    """

    name: str
    defaults: Values = field(default_factory=dict)
    for_search: tuple[str, ...] = ()
    scales: bool = True
    sizes_picks: bool = False
    published_for: Values = field(default_factory=dict)
    standardised: bool = True
    scores: str = "logits"
    method: str = "spos"
    progressive_start: Values = field(default_factory=dict)
    regular_steps: bool = False
    validate: Callable[[Values], Architecture] = Architecture
    spelling: Callable[[Values], dict[str, str]] = lambda architecture: {}
    describe: Callable[[Values], list[tuple[str, str]]] = _list_values
    recognises: Callable[[Values], bool] = lambda architecture: False
    from_code: Callable[[str], Architecture | None] = lambda text: None
    named: Mapping[str, Values] = field(default_factory=dict)


class Space:
    """A family of networks, for one input, number of classes and set of limits.

    A subclass must write `supernet`, and may set `info`. The other methods work from the supernet, and are
    overridden where a formula is quicker, or where the network to train is not simply a path of the supernet.

    *Choices* give a value to each label of the supernet. An *architecture* is what a run stores: it defines a
    network to train from scratch, which need not be of the supernet's size. `resolve` turns the one into the other.

    Args:
        shapes: The `input_shape` and the number of `classes`.
        limits: What a network may cost. `self.meter` measures architectures against them.
        options: Those of `info.defaults` that the user has set.
    """

    info: ClassVar[SpaceInfo] = SpaceInfo("own", scales=False)
    only_for_searching: ClassVar[tuple[str, ...]] = ()  # values of choices that no architecture may have

    def __init__(self, shapes: Shapes, limits: Limits, options: Values | None = None) -> None:
        self.shapes = shapes
        self.limits = limits
        self.options = dict(options or {})
        self.meter = Meter(self)
        self._costs: dict[Architecture, Cost] = {}

    def supernet(self, **options: Any) -> nn.Module:
        """Build a fresh module with choices in it, which holds every network of the space.

        Args:
            **options: Values that a method puts in place of those in `self.options`, for this supernet only.
        """
        raise NotImplementedError("a Space must define supernet()")

    def network(self, architecture: Values) -> nn.Module:
        """Build the network of an architecture, freshly initialised, with nothing that only a search needs."""
        return extract(self.supernet(), architecture)

    def cost(self, architecture: Values) -> Cost:
        """Return the parameters and MACs of an architecture's network. By default they are counted on the supernet."""
        key = self.canonical(architecture)
        if key not in self._costs:
            with torch.random.fork_rng(devices=[]):
                self._costs[key] = counting.cost(self._prototype, self.shapes.input_shape, key)
        return self._costs[key]

    def blocks(self, architecture: Values) -> list[Block]:
        """Return the operations of an architecture's network, from which its latency is predicted."""
        with torch.random.fork_rng(devices=[]):
            return traced(self.network(architecture), self.shapes.input_shape)

    def canonical(self, choices: Values) -> Architecture:
        """Return the one spelling that is shared by all choices that give the same network."""
        # Pruning may have taken some labels away with the candidates that held them.
        firsts = {label: values[0] for label, values in paths.choices(self._prototype).items()}
        return paths.canonical(self._prototype, firsts | dict(choices))

    def resolve(self, choices: Values) -> Architecture:
        """Return the architecture that a search's choices stand for. It may be over the limits."""
        return self.canonical(choices)

    def baseline(self) -> Architecture:
        """Return an architecture within the limits, by which a run judges its speed. Raise InputError if none is."""
        samples = [self.canonical(sample(self._prototype, seed)) for seed in range(_BASELINE_SAMPLES)]
        for choices in samples:
            if self.meter.fits(choices):
                return self.resolve(choices)
        least = self.resolve(self._descend(min(samples, key=self._fraction_used)))
        if self.meter.fraction_used(least) > 1:
            raise InputError(
                f"No network of this space was found within {self.limits}. The least has {self.meter.needs(least)}. "
                "Raise the limit, or add smaller candidates."
            )
        return least

    def adopt(self, architecture: Values) -> Architecture:
        """Return an architecture that the user gave, as this run would train it. Raise InputError if it cannot."""
        return self.meter.require_fit(paths.canonical(self._prototype, architecture))

    def covering_architectures(self) -> list[Architecture]:
        """Return a few architectures that between them have each value of each choice, and so every kind of layer."""
        options = {
            label: [value for value in values if value not in self.only_for_searching]
            for label, values in paths.choices(self._prototype).items()
        }
        count = min(max(map(len, options.values()), default=1), _MOST_VALUES_TRIED)
        picks = ({label: values[k % len(values)] for label, values in options.items()} for k in range(count))
        return list(dict.fromkeys(self.resolve(self.canonical(choices)) for choices in picks))

    def _fraction_used(self, choices: Values) -> float:
        return self.meter.fraction_used(self.resolve(choices))

    def _descend(self, choices: Architecture) -> Architecture:
        """Give one label at a time its cheapest value, until the network fits or no change helps."""
        previous = None
        while choices != previous:
            previous = choices
            for label, values in paths.choices(self._prototype).items():
                neighbours = [self.canonical(choices | {label: value}) for value in values[:_MOST_VALUES_TRIED]]
                choices = min([choices, *neighbours], key=self._fraction_used)
                if self.meter.fits(choices):
                    return choices
        return choices

    @functools.cached_property
    def _prototype(self) -> nn.Module:
        """A checked supernet that is only measured, never trained."""
        with torch.random.fork_rng(devices=[]):  # a resumed run builds it at another moment
            model = self.supernet()
            if any(isinstance(p, nn.UninitializedParameter) for p in model.parameters()):
                raise InputError("The space has lazy layers, whose sizes are not known. Give those layers their sizes.")
            check_space(model, *self.shapes)
        return model
