"""The space of capsule networks."""

import functools
import math
from typing import Any

from torch import nn

from netcarve.errors import InputError
from netcarve.models.capsules.network import CapsNet, Geometry
from netcarve.models.space import Space, Values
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
_SHRINKINGS = (1, 1.5, 2, 3, 4, 6, 8, 16, 32)


class CapsuleSpace(Space):
    name, standardised, scores = "capsnet", False, "lengths"
    published_for: Values = {"input_shape": [1, 28, 28], "classes": 10}

    @functools.cached_property
    def _geometry(self) -> Geometry:
        return Geometry.of(self.task.input_shape)

    def _values(self, shrinking: float) -> dict[str, list[int]]:
        def shrunk(*counts: int) -> list[int]:
            return sorted({math.ceil(count / shrinking) for count in counts})

        kernels = list(range(self._geometry.kernel, 0, -2))[2::-1]
        return dict(
            zip(PUBLISHED, (shrunk(128, 192, 256), kernels, shrunk(16, 24, 32), [4, 6, 8], [8, 12, 16], [1, 2, 3]))
        )

    @staticmethod
    def _middle(values: Values) -> Architecture:
        return Architecture({label: options[len(options) // 2] for label, options in values.items()})

    @functools.cached_property
    def _fitted(self) -> dict[str, list[int]]:
        """The largest space whose middle network is within the limits."""
        spaces = [*map(self._values, _SHRINKINGS)]
        return next((values for values in spaces if self.feasible(self._middle(values))), spaces[-1])

    def _build(self, sizes: Values) -> CapsNet:
        return CapsNet(self.task.input_shape, self.task.classes, **{_KEYWORDS[label]: sizes[label] for label in sizes})

    def supernet(self, **changes: Any) -> nn.Module:
        return self._build({label: ValueChoice(values, label) for label, values in self._fitted.items()})

    def network(self, architecture: Values) -> nn.Module:
        return self._build(architecture)

    def cost(self, architecture: Values) -> Cost:
        """Without the decoder, which is not shipped."""
        width, kernel, kinds, size, outputs, rounds = (architecture[label] for label in PUBLISHED)
        (channels, *sides), geometry = self.task.input_shape, self._geometry
        maps, places = (math.prod(extent(side, kernel) for side in sides) for extent in (geometry.stem, geometry.grid))
        stem, primary = width * channels * kernel**2, kinds * size * width * geometry.kernel**2
        routed = places * kinds * size * outputs * self.task.classes
        return Cost(
            stem + width + primary + kinds * size + routed, stem * maps + primary * places + routed * (2 * rounds - 1)
        )

    def typical(self) -> Architecture:
        least = Architecture({label: values[0] for label, values in self._fitted.items()})
        least |= {"stem.kernel": self._geometry.kernel}  # which leaves the fewest capsules
        if found := next(filter(self.feasible, (self._middle(self._fitted), least)), None):
            return found
        raise InputError(
            f"No capsule network fits within {self.limits}. On this data the least has {self.needs(least)}. "
            "Raise the limit, or lower --image-size."
        )

    def heaviest_pick(self) -> Architecture:
        return Architecture({label: v[0 if label == "stem.kernel" else -1] for label, v in self._fitted.items()})

    def adopt(self, architecture: Values) -> Architecture:
        kernel = min(architecture["stem.kernel"], self._geometry.kernel)
        return super().adopt({**architecture, "stem.kernel": kernel})

    @staticmethod
    def checked(architecture: Values) -> Architecture:
        check({label: range(1, most + 1) for label, most in _LARGEST.items()}, architecture)
        return Architecture({label: int(architecture[label]) for label in PUBLISHED})

    @staticmethod
    def describe(architecture: Values) -> list[tuple[str, str]]:
        width, kernel, kinds, size, outputs, rounds = (architecture[label] for label in PUBLISHED)
        return [
            ("stem", f"{kernel}x{kernel}, {width} channels"),
            ("primary", f"{kinds} kinds of capsule, of {size} values"),
            ("classes", f"capsules of {outputs} values, by {rounds} round{'s' * (rounds > 1)} of routing"),
            ("decoder", "trains with it, and is neither shipped nor counted"),
        ]
