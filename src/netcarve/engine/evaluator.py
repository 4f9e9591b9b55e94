"""The supervised evaluation step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from netcarve.engine import nested
from netcarve.engine.devices import Device
from netcarve.engine.forward import Forward
from netcarve.engine.loop import Engine
from netcarve.engine.metrics import attach
from netcarve.engine.placement import Placement, mode
from netcarve.engine.recovery import Recovery


def create_supervised_evaluator(
    model: nn.Module,
    metrics: Mapping[str, Any] | None = None,
    device: Device = None,
    non_blocking: bool = False,
    prepare_batch: Callable[..., Any] | None = None,
    model_transform: Callable[[Any], Any] | None = None,
    output_transform: Callable[[Any, Any, Any], Any] | None = None,
    amp_mode: str | None = None,
    model_fn: Callable[[nn.Module, Any], Any] | None = None,
    *,
    micro_batch: int | None = None,
) -> Engine:
    """An engine whose output is `(predictions, targets)`, and whose `state.metrics` holds the results.

    A metric is anything with `reset()`, `update(output)` and `compute()`. The model's mode is restored.
    """
    metrics = metrics or {}
    forward = Forward(model, non_blocking, prepare_batch, model_transform, amp_mode, model_fn)
    placement = Placement(model, device, tuple(getattr(m, "loss_fn", m) for m in metrics.values()))
    engine = Engine(_Step(forward, placement, Recovery(model, False, micro_batch, False), output_transform))
    for name, metric in metrics.items():
        attach(metric, engine, name)
    return engine


class _Step:
    def __init__(
        self, forward: Forward, placement: Placement, recovery: Recovery, transform: Callable[..., Any] | None
    ) -> None:
        self.forward, self.placement, self.recovery, self.transform = forward, placement, recovery, transform

    @contextmanager
    def running(self, engine: Engine) -> Iterator[None]:
        self.placement.start()
        with mode(self.forward.model, training=False):
            yield

    def __call__(self, engine: Engine, batch: Any) -> Any:
        self.placement.hold()
        if self.forward.model.training:
            self.forward.model.eval()
        device = self.placement.device
        return self.recovery.run(
            lambda: self._predict(batch, device), lambda: None, lambda: nested.batch_size(batch), device
        )

    @torch.no_grad()
    def _predict(self, batch: Any, device: torch.device) -> Any:
        x, y = self.forward.prepare(batch, device)
        pieces = self.recovery.pieces(nested.batch_size(x)) if self.recovery.micro_batch else 1
        with self.forward.precision(device):
            y_pred = self.forward(x) if pieces == 1 else nested.join([*map(self.forward, nested.split(x, pieces))])
        return self.transform(x, y, y_pred) if self.transform else (y_pred, y)
