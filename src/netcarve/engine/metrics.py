"""Metrics. They add up on the device, and are read once, by `compute`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from netcarve.engine.events import Events
from netcarve.engine.loop import Engine
from netcarve.engine.nested import batch_size
from netcarve.errors import InputError
from netcarve.outputs import class_scores

Transform = Callable[[Any], Any] | None


def attach(metric: Any, engine: Engine, name: str) -> None:
    """Publish a metric of each epoch as `engine.state.metrics[name]`."""
    if missing := [verb for verb in ("reset", "update", "compute") if not hasattr(metric, verb)]:
        raise InputError(f"The metric {name!r} needs the methods reset, update and compute. It lacks {missing[0]}.")
    transform = getattr(metric, "_output_transform", None) or (lambda output: output)

    def update() -> None:
        outputs = [engine.state.output] if engine.state.parts is None else engine.state.parts
        for output in outputs:
            metric.update(transform(output))

    engine.add_event_handler(Events.EPOCH_STARTED, lambda: metric.reset())
    engine.add_event_handler(Events.ITERATION_COMPLETED, update)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: engine.state.metrics.update({name: metric.compute()}))


class Metric:
    """The base of the metrics: a mean over samples, unless a subclass overrides `reset`, `update` and `compute`.

    Args:
        output_transform: Turns an engine's output into the `(predictions, targets)` that `update` takes.
    """

    def __init__(self, output_transform: Transform = None) -> None:
        self._output_transform = output_transform
        self.reset()

    def attach(self, engine: Engine, name: str) -> None:
        """Publish this metric after each epoch of `engine`, as `engine.state.metrics[name]`."""
        attach(self, engine, name)

    def reset(self) -> None:
        """Forget the samples seen so far."""
        self._total: Any = 0
        self._count = 0

    def update(self, output: Any) -> None:
        """Add a batch. `output` is `(predictions, targets)`, or a mapping with the keys "y_pred" and "y"."""
        parts = (output["y_pred"], output["y"]) if isinstance(output, Mapping) else output
        with torch.no_grad():
            total, count = self._measure(*parts)
        self._total = self._total + total
        self._count += count

    def _measure(self, y_pred: Any, y: Any, *more: Any) -> tuple[Tensor, int]:
        raise NotImplementedError

    def compute(self) -> Any:
        """Return the value over the samples seen since `reset`."""
        return self._sum().item() / self._count

    def _sum(self) -> Tensor:
        if not self._count:
            raise InputError(f"{type(self).__name__} has seen no sample. Give it some data first.")
        return self._total.cpu()


def _class_indices(y: Tensor, scores: Tensor) -> Tensor:
    """Return the targets as class indices, whether they come as those, as a column, or one-hot."""
    if y.ndim == scores.ndim:
        y = y.squeeze(1) if y.shape[1] == 1 else y.argmax(1)
    if y.shape != scores.shape[:1] + scores.shape[2:]:
        raise InputError(f"Scores of shape {tuple(scores.shape)} do not go with targets of {tuple(y.shape)}.")
    return y


class Accuracy(Metric):
    """The share of right predictions, from class scores or from one probability or 0/1 value per sample.

    Args:
        output_transform: As for `Metric`.
    """

    def _measure(self, y_pred: Any, y: Any, *more: Any) -> tuple[Tensor, int]:
        scores = class_scores(y_pred)
        if scores.numel() == y.numel() and (scores.ndim == 1 or scores.shape[1] == 1):
            return (scores.flatten().float().round() == y.flatten()).sum(), y.numel()
        y = _class_indices(y, scores)
        return (scores.argmax(1) == y).sum(), y.numel()


class TopKCategoricalAccuracy(Metric):
    """The share of samples whose class is among the highest scores.

    Args:
        k: How many of the highest scores count.
        output_transform: As for `Metric`.
    """

    def __init__(self, k: int = 5, output_transform: Transform = None) -> None:
        self.k = k
        super().__init__(output_transform)

    def _measure(self, y_pred: Any, y: Any, *more: Any) -> tuple[Tensor, int]:
        scores = class_scores(y_pred)
        y = _class_indices(y, scores)
        return (scores.topk(min(self.k, scores.shape[1]), 1).indices == y.unsqueeze(1)).sum(), y.numel()


class Loss(Metric):
    """The mean loss per sample.

    Args:
        loss_fn: Gives the mean loss of `(predictions, targets)`, or their sum if its `reduction` is "sum".
        output_transform: As for `Metric`. A third item of its result holds keyword arguments for `loss_fn`.
    """

    def __init__(self, loss_fn: Callable[..., Tensor], output_transform: Transform = None) -> None:
        self.loss_fn = loss_fn
        super().__init__(output_transform)

    def _measure(self, y_pred: Any, y: Any, *more: Any) -> tuple[Tensor, int]:
        if isinstance(y_pred, Tensor) and y_pred.dtype == torch.bfloat16:
            y_pred = y_pred.float()
        options = more[0] if more else {}
        loss = self.loss_fn(y_pred, y, **options)
        count = batch_size(y)
        total = loss if getattr(self.loss_fn, "reduction", None) == "sum" else loss * count
        return total, count


class ConfusionMatrix(Metric):
    """A table of counts, with a row for each true class and a column for each predicted one.

    Args:
        num_classes: The number of classes. Targets outside them are left out.
        average: Divides by the number of "samples", by the rows ("recall") or by the columns ("precision").
        output_transform: As for `Metric`.
    """

    def __init__(self, num_classes: int, average: str | None = None, output_transform: Transform = None) -> None:
        if average not in (None, "samples", "recall", "precision"):
            raise InputError(f"average must be None, 'samples', 'recall' or 'precision', not {average!r}.")
        self.num_classes, self.average = num_classes, average
        super().__init__(output_transform)

    def _measure(self, y_pred: Any, y: Any, *more: Any) -> tuple[Tensor, int]:
        scores = class_scores(y_pred)
        classes = self.num_classes
        if scores.shape[1] != classes:
            raise InputError(f"The confusion matrix has {classes} classes, but the scores have {scores.shape[1]}.")
        y = _class_indices(y, scores).flatten().long()
        known = ((y >= 0) & (y < classes)).long()
        cells = (y * classes + scores.argmax(1).flatten()) * known
        # bincount would wait for the device, to learn the size of its result.
        return y.new_zeros(classes * classes).scatter_add_(0, cells, known).view(classes, classes), len(y)

    def compute(self) -> Tensor:
        counts = self._sum()
        if self.average is None:
            return counts
        if self.average == "samples":
            return counts / counts.sum()
        return counts / counts.sum(1 if self.average == "recall" else 0, keepdim=True).clamp(min=1)
