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
from netcarve.engine.recovery import Recovery, smallest_batch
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
    """Return an engine that evaluates `model` on `(inputs, targets)` batches, and then restores its mode.

    Its output is `(predictions, targets)`, and its `state.metrics` holds the results.

    Args:
        model: The network to evaluate.
        metrics: The metrics by name. A metric is anything with `reset()`, `update(output)` and `compute()`.
        device: Where the model and the batches are moved. None and "auto" mean where the model is.
        non_blocking: Whether batches are copied to the device asynchronously.
        prepare_batch: Turns `(batch, device=, non_blocking=)` into `(inputs, targets)`.
        model_transform: Is applied to the model's output.
        output_transform: Turns `(inputs, targets, predictions)` into the engine's output.
        amp_mode: "amp" computes in bfloat16 where the hardware has it, and "bf16" everywhere.
        model_fn: Is called as `model_fn(model, inputs)` in place of the model.
        micro_batch: The most samples in one pass. Running out of memory lowers it.
    """
    metrics = metrics or {}
    forward = Forward(model, non_blocking, prepare_batch, model_transform, amp_mode, model_fn)
    placement = Placement(model, device, tuple(getattr(m, "loss_fn", m) for m in metrics.values()))
    recovery = Recovery(model, training=False, micro_batch=micro_batch, recompute=False)
    engine = Engine(_EvaluationStep(forward, placement, recovery, output_transform))
    for name, metric in metrics.items():
        attach(metric, engine, name)
    return engine


class _EvaluationStep:
    def __init__(
        self, forward: Forward, placement: Placement, recovery: Recovery, transform: Callable[..., Any] | None
    ) -> None:
        self.forward = forward
        self.placement = placement
        self.recovery = recovery
        self.transform = transform
        self.sharing = Sharing(forward.model)
        self._epoch = self._seen = 0  # the epoch, and this process's samples in it so far

    @contextmanager
    def running(self, engine: Engine) -> Iterator[None]:
        self.placement.start()
        self.forward.start(self.transform)
        self._epoch = self._seen = 0
        engine.state.parts = None
        with (
            mode(self.forward.model, training=False),
            self.sharing.running(self.placement.device, engine.state.dataloader),
        ):
            yield

    @torch.no_grad()
    def __call__(self, engine: Engine, batch: Any) -> Any:
        self.placement.reclaim()
        if self.forward.model.training:
            self.forward.model.eval()
        if self.sharing.team.size > 1:
            return self._evaluate_together(engine, batch)
        return self._retry(lambda: self._evaluate(batch), nested.batch_size(batch))

    def _retry(self, work: Callable[[], Any], size: int) -> Any:
        return self.recovery.run(work, lambda: None, lambda: size, self.placement.device)

    def _output(self, x: Any, y: Any, y_pred: Any) -> Any:
        return self.transform(x, y, y_pred) if self.transform else (y_pred, y)

    def _evaluate(self, batch: Any) -> Any:
        x, y = self.forward.prepare(batch, self.placement.device)
        return self._output(x, y, self._predict(x))

    def _predict(self, x: Any) -> Any:
        pieces = self.recovery.pieces(nested.batch_size(x)) if self.recovery.micro_batch else 1
        with self.forward.precision(self.placement.device):
            if pieces == 1:
                return self.forward(x)
            return nested.join([self.forward(piece) for piece in nested.split(x, pieces)])

    def _evaluate_together(self, engine: Engine, batch: Any) -> Any:
        """Predict this process's samples, and let every metric see those of all the processes, once."""
        sharing, device = self.sharing, self.placement.device
        sharing.detect_same_data(batch)
        x = y = message = failure = None
        try:
            if batch is not NO_BATCH:
                x, y = self._retry(lambda: self.forward.prepare(batch, device), nested.batch_size(batch))
                message = self._predict_rows(x, y, self._local_rows(engine.state.epoch, nested.batch_size(x)))
        except Exception as error:
            failure = error
        if sharing.agree([failure is not None])[0]:
            sharing.team.raise_together(failure)
        parts = nested.to_device(sharing.team.gather(nested.map_tensors(Tensor.cpu, message)), device)
        if sharing.same_data:
            return self._output(x, y, nested.join([part[2] for part in parts if part]))
        outputs = {rank: self._output(*part) for rank, part in enumerate(parts) if part}  # their shapes may differ
        engine.state.parts = list(outputs.values())
        return outputs.get(sharing.team.rank, engine.state.parts[0])

    def _predict_rows(self, x: Any, y: Any, rows: slice) -> tuple[Any, Any, Any] | None:
        """Return the inputs, targets and predictions of some rows, less what the other processes do not need."""
        if rows.start == rows.stop:
            return None
        x, y = nested.rows((x, y), rows)
        y_pred = self._retry(lambda: self._predict(self.forward.for_one_pass(x)), rows.stop - rows.start)
        if self.sharing.same_data:
            return None, None, y_pred
        return x if self.transform else None, y, y_pred

    def _local_rows(self, epoch: int, size: int) -> slice:
        if self.sharing.same_data:
            rows, counted = self.sharing.local_rows(size, smallest_batch(self.forward.model))
            return rows if counted else slice(0, 0)
        before = self._seen if self._epoch == epoch else 0
        self._epoch, self._seen = epoch, before + size
        unpadded = self.sharing.unpadded_length()
        return slice(0, size if unpadded is None else max(0, min(size, unpadded - before)))
