"""Measures on the user's pictures how much each channel and block matters, and how channels vary together.

A channel's *effect* on a picture is the change in the logits, to first order, if the layers that read it saw its
mean instead. One backward pass gives the effects of all channels along one random direction of the logits. The mean
square over pictures then estimates the squared error in the logits, and needs no labels.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.data.dataset import CLASSES
from netcarve.engine import single_process
from netcarve.kernels import accelerated
from netcarve.methods.transfer.teacher import Teacher
from netcarve.models.cuts.building import Builder, Ranking
from netcarve.models.cuts.graph import Step
from netcarve.models.cuts.labels import DROP, KEEP
from netcarve.models.cuts.shrinking import Harms
from netcarve.models.cuts.trace import Trace
from netcarve.training.context import Context
from netcarve.training.evaluation import fixed_batches

_PICTURES = 64
_BATCH = 8  # a watched picture takes more memory than one in training, and fresh memory is slow to fill
_MOST_INPUTS = 4096  # the covariance of a flattened feature map would take gigabytes
_ROWS_PER_PICTURE = 48  # places in a feature map that go into the covariance


class Moments(NamedTuple):
    """The mean and the covariance of a layer's input channels, over `rows` places in the pictures."""

    mean: Tensor
    covariance: Tensor | None  # none for a layer with more than `_MOST_INPUTS`
    rows: int


class Statistics(NamedTuple):
    """The mean and the variance of what a batch norm receives from these pictures."""

    mean: Tensor
    variance: Tensor


@dataclass(frozen=True)
class Importance:
    ranking: Ranking
    harms: Harms
    moments: dict[str, Moments]  # by the layer's name
    statistics: dict[str, Statistics]  # by the batch norm's name


class _Reader:
    """Watches the input of one layer, and the gradient that the layer sends back to it."""

    def __init__(self, step: Step) -> None:
        self.dim = 1 if step.kind == "conv" else -1
        self.rows: list[Tensor] = []
        self.products: list[Tensor] = []  # of the gradient and the input, for each picture and channel
        self.gradients: list[Tensor] = []

    def watch(self, pictures: int, x: Tensor) -> Tensor:
        """Return an alias of `x`, whose gradient comes from this layer alone."""
        # Where the pictures are not the first dimension, these are mixtures of them, which serve as well.
        places = x.detach().movedim(self.dim, -1).reshape(pictures, -1, x.shape[self.dim])
        chosen = torch.randperm(places.shape[1], generator=torch.Generator().manual_seed(len(self.rows)))
        self.rows.append(places[:, chosen[:_ROWS_PER_PICTURE].to(x.device)].flatten(0, 1).cpu())
        alias = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()  # a learnt query needs none
        alias.register_hook(functools.partial(self._note_gradient, places))
        return alias

    def _note_gradient(self, places: Tensor, gradient: Tensor) -> None:
        gradient = gradient.movedim(self.dim, -1).reshape(places.shape)
        self.products.append((gradient * places).sum(1).cpu())
        self.gradients.append(gradient.sum(1).cpu())

    def conclude(self) -> tuple[Tensor, Moments]:
        """Return each channel's effect on each picture, and the moments."""
        rows = torch.cat(self.rows)
        self.rows.clear()
        mean = rows.mean(0)
        rows -= mean
        effects = torch.cat(self.products) - torch.cat(self.gradients) * mean
        covariance = rows.T @ rows / len(rows) if len(mean) <= _MOST_INPUTS else None
        return effects, Moments(mean, covariance, len(rows))


def covariance_bytes(trace: Trace) -> int:
    """Return the memory that the moments of all a network's layers take."""
    widths = [step.weights["weight"].shape[1] for step in trace.steps if step.reads_all_channels]
    return sum(4 * width**2 for width in widths if width <= _MOST_INPUTS)


def measure_importance(teacher: Teacher, context: Context) -> Importance:
    """Run the whole network forward and backward on some training pictures."""
    trace = teacher.builder.trace
    with _watching_batch_norms(teacher.builder) as batches:
        readers = _run(teacher, context)
    statistics = {name: _pooled(seen) for name, seen in batches.items()}
    effects = {}
    moments = {}
    for step, reader in readers.items():
        effects[step], moments[step.name] = reader.conclude()
    unit_effects = torch.zeros(len(effects[teacher.builder.head_step]), trace.unit_count)
    for step, effect in effects.items():
        axis = trace.axes.get(step.inputs[0])
        if axis and axis.dim == readers[step].dim % len(step.shape):
            unit_effects.index_add_(1, torch.from_numpy(axis.ids).long(), effect)
    unit_harms = unit_effects.square().mean(0).nan_to_num().double().numpy()

    ranking = {}
    harms: dict[str, Any] = {}
    for label, group in trace.groups.items():
        ranking[label] = np.argsort(-unit_harms[group.units], kind="stable")
        least_first = unit_harms[group.units][ranking[label]][::-1]
        harms[label] = [*least_first.cumsum()[::-1].tolist(), 0.0]
    for label, block in trace.residuals.items():
        # Without the input of its last layer, a block adds no more than a constant.
        if block.last_layer in effects:
            harm = float(effects[block.last_layer].sum(1).square().mean().nan_to_num())
        else:  # that layer is grouped, and was not watched
            harm = unit_harms.sum()
        harms[label] = {KEEP: 0.0, DROP: harm}
    return Importance(ranking, harms, moments, statistics)


@contextmanager
def _watching_batch_norms(builder: Builder) -> Iterator[dict[str, list[Statistics]]]:
    """Within this block, each batch norm lists the statistics of every batch that it receives."""
    batches: dict[str, list[Statistics]] = defaultdict(list)

    def note(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0].detach().movedim(1, -1).flatten(0, -2)
        mean = x.mean(0)
        batches[name].append(Statistics(mean.cpu(), (x - mean).square_().mean(0).cpu()))

    with ExitStack() as hooks:
        for step in builder.trace.path(builder.cut):
            if step.kind == "batch_norm":
                hook = functools.partial(note, step.name)
                hooks.enter_context(builder.layers[step.name].register_forward_pre_hook(hook))
        yield batches


def _pooled(batches: list[Statistics]) -> Statistics:
    """Return the statistics over batches of about equal size."""
    means, variances = (torch.stack(parts) for parts in zip(*batches))
    return Statistics(means.mean(0), variances.mean(0) + means.var(0, correction=0))


def _run(teacher: Teacher, context: Context) -> dict[Step, _Reader]:
    builder = teacher.builder
    layers = {
        step: builder.layers.get(step.name) for step in builder.trace.path(builder.cut) if step.reads_all_channels
    }
    layers[builder.head_step] = teacher.network[-1]
    readers = {step: _Reader(step) for step in layers}
    generator = torch.Generator().manual_seed(context.seed)
    with single_process(), accelerated(teacher.network), torch.enable_grad():
        for x, _ in fixed_batches(context.train, _PICTURES, min(_BATCH, context.memory.micro_batch)):
            with ExitStack() as hooks:
                for step, layer in layers.items():
                    assert layer is not None
                    watch = functools.partial(readers[step].watch, len(x))
                    hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs, watch=watch: watch(*inputs)))
                logits = teacher.network(x.requires_grad_())
            direction = torch.randn(logits.shape, generator=generator)
            if context.task.label_kind == CLASSES:  # what all logits share changes no answer
                direction -= direction.mean(1, keepdim=True)
            logits.backward(direction.to(logits.device))
    return readers
