"""The sandwich rule with in-place distillation (Yu and Huang, 2019).

Each step trains the largest path on the labels. The smallest and some random ones learn from what it answered.
"""

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from torch import Tensor

from netcarve.batch_parts import with_labels
from netcarve.data.batches import Batch
from netcarve.methods.oneshot.several_paths import SeveralPaths
from netcarve.models.hooks import heaviest_choices
from netcarve.models.space import Values
from netcarve.outputs import class_scores
from netcarve.space import Architecture, LayerChoice, Zero
from netcarve.space.layers import Elastic
from netcarve.space.paths import live_modules, select
from netcarve.training.trainer import has_own_loss

_MOST_VALUES = 16  # of one choice, that are tried for the largest and the smallest path


class Sandwich(SeveralPaths):
    default_space = "elastic"
    defaults: ClassVar[Values] = {"random_paths": 2}

    @classmethod
    def passes(cls, options: Values) -> float:
        return 2 + options["random_paths"]

    def _count_weights(self, path: Values) -> int:
        select(self._choice_modules, path)
        layers: set[Any] = set(live_modules(self.model))
        sliced = [layer.live().weight for layer in layers if isinstance(layer, Elastic)]
        whole = [parameter for layer in layers for parameter in layer.parameters(recurse=False)]
        return sum(weight.numel() for weight in sliced + whole if isinstance(weight, Tensor))

    def _extreme_path(self, best: Callable[..., Architecture]) -> Architecture:
        """Find the path with the `max` or `min` number of weights, one choice at a time. No edge of it is cut."""
        cuts = set()
        for label, choice in self._choice_modules:
            if isinstance(choice, LayerChoice):
                cuts |= {
                    (label, value) for value, layer in zip(choice.values, choice.candidates) if isinstance(layer, Zero)
                }
        path = heaviest_choices(self.space)
        for _, (label, values) in itertools.product(range(2), self.choices.items()):
            neighbours = [path | {label: value} for value in values[:_MOST_VALUES] if (label, value) not in cuts]
            path = best([path, *neighbours], key=self._count_weights)
        return path

    @functools.cached_property
    def _largest_and_smallest(self) -> tuple[Architecture, Architecture]:
        return self._extreme_path(max), self._extreme_path(min)

    def _engine_options(self) -> dict[str, Any]:
        return super()._engine_options() | {"output_transform": self._keep_outputs}

    def _keep_outputs(self, x: Tensor, y: Tensor, outputs: Any, loss: Tensor) -> Tensor:
        self._outputs = class_scores(outputs)
        return loss

    def paths_of_step(self, batch: Batch, rng: random.Random) -> Iterator[tuple[Values, Batch]]:
        largest, smallest = self._largest_and_smallest
        yield largest, batch
        if not has_own_loss(self.model):  # which may need the true labels
            batch = with_labels(batch, self.context.task.probabilities(self._outputs.float()))
        yield smallest, batch
        for _ in range(self.options["random_paths"]):
            yield self.path(rng), batch
