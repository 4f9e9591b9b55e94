"""The supervised evaluation step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.engine import nested
from netcarve.engine.devices import Device
from netcarve.engine.forward import Forward
from netcarve.engine.loop import Engine
from netcarve.engine.metrics import attach
from netcarve.engine.placement import Placement, mode
from netcarve.engine.recovery import Recovery, has_batch_norm
from netcarve.engine.sharing import NO_BATCH, Sharing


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
        self.sharing = Sharing(forward.model)
        self._seen = (0, 0)  # the epoch, and this process's samples in it

    @contextmanager
    def running(self, engine: Engine) -> Iterator[None]:
        self.placement.start()
        self._seen, engine.state.parts = (0, 0), None
        with (
            mode(self.forward.model, training=False),
            self.sharing.running(self.placement.device, engine.state.dataloader),
        ):
            yield

    @torch.no_grad()
    def __call__(self, engine: Engine, batch: Any) -> Any:
        self.placement.hold()
        if self.forward.model.training:
            self.forward.model.eval()
        if self.sharing.team.size > 1:
            return self._shared(engine, batch)
        return self._recovering(lambda: self._output(*self._predict(batch)), nested.batch_size(batch))

    def _recovering(self, work: Callable[[], Any], size: int) -> Any:
        return self.recovery.run(work, lambda: None, lambda: size, self.placement.device)

    def _output(self, x: Any, y: Any, y_pred: Any) -> Any:
        return self.transform(x, y, y_pred) if self.transform else (y_pred, y)

    def _predict(self, batch: Any) -> tuple[Any, Any, Any]:
        x, y = self.forward.prepare(batch, self.placement.device)
        return x, y, self._forward(x)

    def _forward(self, x: Any) -> Any:
        pieces = self.recovery.pieces(nested.batch_size(x)) if self.recovery.micro_batch else 1
        with self.forward.precision(self.placement.device):
            return self.forward(x) if pieces == 1 else nested.join([*map(self.forward, nested.split(x, pieces))])

    def _shared(self, engine: Engine, batch: Any) -> Any:
        """Each process predicts its samples, and every metric sees those of them all, once."""
        sharing, device = self.sharing, self.placement.device
        sharing.decide(batch)
        x = y = sent = failure = None
        try:
            if batch is not NO_BATCH:
                x, y = self._recovering(lambda: self.forward.prepare(batch, device), nested.batch_size(batch))
                rows = self._rows(engine.state.epoch, nested.batch_size(x))
                if count := rows.stop - rows.start:
                    own = nested.rows((x, y), rows)
                    y_pred = self._recovering(lambda: self._forward(own[0]), count)
                    sent = (y_pred,) if sharing.same else (own[0] if self.transform else None, own[1], y_pred)
        except Exception as error:
            failure = error
        if sharing.agree([failure is not None])[0]:
            sharing.team.raise_together(failure)
        parts = nested.to_device(sharing.team.gather(nested.map_tensors(Tensor.cpu, sent)), device)
        if sharing.same:
            return self._output(x, y, *nested.join([*filter(None, parts)]))
        outputs = {rank: self._output(*part) for rank, part in enumerate(parts) if part}  # their shapes may differ
        engine.state.parts = [*outputs.values()]
        return outputs.get(sharing.team.rank, engine.state.parts[0])

    def _rows(self, epoch: int, size: int) -> slice:
        if self.sharing.same:
            rows, counts = self.sharing.part(size, 2 if has_batch_norm(self.forward.model) else 1)
            return rows if counts else slice(0, 0)
        before = self._seen[1] if self._seen[0] == epoch else 0
        self._seen, genuine = (epoch, before + size), self.sharing.genuine()
        return slice(0, size if genuine is None else max(0, min(size, genuine - before)))
