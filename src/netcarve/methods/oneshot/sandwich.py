"""The sandwich rule with in-place distillation (Yu and Huang, 2019).

Each step trains the largest path on the labels. The smallest and some random ones learn from what it answered.
"""

import functools
import random
from collections.abc import Iterator
from typing import Any, ClassVar

from torch import Tensor

from netcarve.data.batches import Batch
from netcarve.methods.oneshot.several_paths import SeveralPaths
from netcarve.methods.training import loss_for
from netcarve.models import hooks
from netcarve.models.space import Values
from netcarve.outputs import class_scores
from netcarve.space import Architecture, LayerChoice, Zero
from netcarve.space.layers import Elastic
from netcarve.space.paths import live_modules, select


class Sandwich(SeveralPaths):
    default_space = "elastic"
    defaults: ClassVar[Values] = {"random_paths": 2}

    @classmethod
    def passes(cls, options: Values) -> float:
        return 2 + options["random_paths"]

    def _weights_on(self, path: Values) -> int:
        select(self._found, path)
        layers: set[Any] = set(live_modules(self.model))
        sliced = (layer.live().weight for layer in layers if isinstance(layer, Elastic))
        whole = (parameter for layer in layers for parameter in layer.parameters(recurse=False))
        return sum(weight.numel() for weight in (*sliced, *whole) if isinstance(weight, Tensor))

    @functools.cached_property
    def _ends(self) -> list[Architecture]:
        """The uncut paths with the most and the fewest weights, as changing one choice at a time finds them."""
        ends, layers = [], ((label, c) for label, c in self._found if isinstance(c, LayerChoice))
        absent = {
            (label, v) for label, c in layers for v, layer in zip(c.values, c.candidates) if isinstance(layer, Zero)
        }
        for best in (max, min):
            path = hooks.heaviest_choices(self.space)
            for label, values in [*self.choices.items()] * 2:
                path = best(
                    [path, *(path | {label: value} for value in values[:16] if (label, value) not in absent)],
                    key=self._weights_on,
                )
            ends.append(path)
        return ends

    def _trainer_options(self) -> dict[str, Any]:
        return super()._trainer_options() | {"output_transform": self._listen}

    def _listen(self, x: Tensor, y: Tensor, outputs: Any, loss: Tensor) -> Tensor:
        self._answers = class_scores(outputs)
        return loss

    def passes_over(self, batch: Batch, dice: random.Random) -> Iterator[tuple[Values, Batch]]:
        """A model with a loss of its own may need labels, so all its paths get those."""
        largest, smallest = self._ends
        yield largest, batch
        lesson = (batch[0], self._answers.float().softmax(1)) if loss_for(self.model) else batch
        yield smallest, lesson
        for _ in range(self.options["random_paths"]):
            yield self.path(dice), lesson
