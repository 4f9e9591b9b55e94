"""The space of capsule networks."""

import functools
import math
from typing import Any

from torch import nn

from netcarve.errors import InputError
from netcarve.models.capsules.network import CapsNet, Geometry
from netcarve.models.space import Space, SpaceInfo, Values
from netcarve.space import Architecture, Cost, ValueChoice
from netcarve.space.paths import check

PUBLISHED = {
    "stem.width": 256,
    "stem.kernel": 9,
    "primary.kinds": 32,
    "primary.size": 8,
    "class.size": 16,
    "routing.rounds": 3,
}
_KEYWORDS = {label: label.removeprefix("routing.").replace(".", "_") for label in PUBLISHED}
_LARGEST = dict(zip(PUBLISHED, (1024, 9, 128, 64, 64, 10)))
_DIVISORS = (1, 1.5, 2, 3, 4, 6, 8, 16, 32)  # of the widths, to try in turn


def _validate(architecture: Values) -> Architecture:
    check({label: range(1, most + 1) for label, most in _LARGEST.items()}, architecture)
    return Architecture({label: int(architecture[label]) for label in PUBLISHED})


def _describe(architecture: Values) -> list[tuple[str, str]]:
    width, kernel, kinds, size, outputs, rounds = (architecture[label] for label in PUBLISHED)
    return [
        ("stem", f"{kernel}x{kernel}, {width} channels"),
        ("primary", f"{kinds} kinds of capsule, of {size} values"),
        ("classes", f"capsules of {outputs} values, by {rounds} {'rounds' if rounds > 1 else 'round'} of routing"),
        ("decoder", "trains with it, and is neither shipped nor counted"),
    ]


def _middle(options: Values) -> Architecture:
    return Architecture({label: values[len(values) // 2] for label, values in options.items()})


class CapsuleSpace(Space):
    info = SpaceInfo(
        "capsnet",
        published_for={"input_shape": [1, 28, 28], "classes": 10},
        standardised=False,
        scores="lengths",
        validate=_validate,
        describe=_describe,
        recognises=lambda architecture: "primary.kinds" in architecture or "routing.rounds" in architecture,
        named={"CapsNet": PUBLISHED},
    )

    @functools.cached_property
    def _geometry(self) -> Geometry:
        return Geometry.of(self.shapes.input_shape)

    @functools.cached_property
    def _values(self) -> dict[str, list[int]]:
        """Each label's values, in the largest space whose middle network is within the limits."""
        for divisor in _DIVISORS:
            values = {
                "stem.width": sorted({math.ceil(width / divisor) for width in (128, 192, 256)}),
                "stem.kernel": sorted(range(self._geometry.kernel, 0, -2)[:3]),
                "primary.kinds": sorted({math.ceil(kinds / divisor) for kinds in (16, 24, 32)}),
                "primary.size": [4, 6, 8],
                "class.size": [8, 12, 16],
                "routing.rounds": [1, 2, 3],
            }
            if self.meter.fits(_middle(values)):
                break
        return values

    def _build(self, sizes: Values) -> CapsNet:
        return CapsNet(*self.shapes, **{_KEYWORDS[label]: size for label, size in sizes.items()})

    def supernet(self, **options: Any) -> nn.Module:
        return self._build({label: ValueChoice(values, label) for label, values in self._values.items()})

    def network(self, architecture: Values) -> nn.Module:
        return self._build(architecture)

    def cost(self, architecture: Values) -> Cost:
        """Count all but the decoder, which is not shipped."""
        width, kernel, kinds, size, outputs, rounds = (architecture[label] for label in PUBLISHED)
        channels, *sides = self.shapes.input_shape
        stem_pixels = math.prod(self._geometry.stem(side, kernel) for side in sides)
        grid_pixels = math.prod(self._geometry.grid(side, kernel) for side in sides)
        stem_weights = width * channels * kernel**2
        primary_weights = kinds * size * width * self._geometry.kernel**2
        routed_weights = grid_pixels * kinds * size * outputs * self.shapes.classes
        biases = width + kinds * size
        macs = stem_weights * stem_pixels + primary_weights * grid_pixels + routed_weights * (2 * rounds - 1)
        return Cost(stem_weights + primary_weights + routed_weights + biases, macs)

    def canonical(self, choices: Values) -> Architecture:
        return Architecture(choices)

    def baseline(self) -> Architecture:
        least = Architecture({label: values[0] for label, values in self._values.items()})
        least |= {"stem.kernel": self._geometry.kernel}  # which leaves the fewest capsules
        for architecture in (_middle(self._values), least):
            if self.meter.fits(architecture):
                return architecture
        raise InputError(
            f"No capsule network fits within {self.limits}. On this data the least has {self.meter.needs(least)}. "
            "Raise the limit, or lower --image-size."
        )

    def adopt(self, architecture: Values) -> Architecture:
        kernel = min(architecture["stem.kernel"], self._geometry.kernel)
        return self.meter.require_fit({**architecture, "stem.kernel": kernel})

    def heaviest_choices(self) -> Architecture:
        largest = Architecture({label: values[-1] for label, values in self._values.items()})
        return largest | {"stem.kernel": self._values["stem.kernel"][0]}  # which leaves the most capsules
