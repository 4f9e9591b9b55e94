"""Keeps an update that is not finite away from the model, without waiting for the device."""

import logging
from typing import Any

import torch
from torch import Tensor

from netcarve.engine.snapshots import Snapshot
from netcarve.errors import Diverged

log = logging.getLogger(__name__)
PATIENCE = 25  # non-finite updates in a row that end a run
CHECK_EVERY = 100  # iterations between reads of a device's counters; a read waits for the device
_CHECKED_TOGETHER = (torch.float32, torch.float16)


class FiniteGuard:
    def __init__(self) -> None:
        self._counts: Any = [0, 0]  # skipped in a row, and in all; a tensor while on a device
        self._reported = 0
        self._flag = self._one = torch.zeros((), device="cpu")
        self._raised: Any = None  # on the CPU, a view of the flag's memory

    def start(self, device: torch.device) -> None:
        self._flag, self._one = (
            make((), dtype=torch.float32, device=device) for make in (torch.zeros, torch.ones)
        )
        self._raised = self._flag.numpy() if device.type == "cpu" else None
        counts = self.state_dict()["counts"]
        self._counts = (
            counts if device.type == "cpu" else torch.tensor(counts, dtype=torch.float32, device=device)
        )

    def inspect(self, loss: Tensor, gradients: list[Tensor], buffers: Snapshot | None) -> None:
        """Raise the flag if anything is not finite, and then undo what forward did to the buffers."""
        together = [loss.float()]
        for gradient in gradients:
            if gradient.dtype in _CHECKED_TOGETHER and not gradient.is_sparse:
                together.append(gradient)
            else:
                values = gradient._values() if gradient.is_sparse else gradient
                together.append(torch.where(values.isfinite().all(), self._one, torch.nan))
        if loss.device.type in ("cpu", "cuda"):
            torch._amp_foreach_non_finite_check_and_unscale_(together, self._flag, self._one)
        else:
            self._flag.masked_fill_(~torch.stack([x.isfinite().all() for x in together]).all(), 1)
        if buffers and self._raised is None:
            buffers.restore(self._flag > 0)
        elif buffers and self._raised:
            buffers.restore()

    def step(self, optimizer: Any) -> None:
        """Step the optimizer unless the flag is up, and lower the flag."""
        if self._raised is None:
            self._step_on_device(optimizer)
        elif self._raised:
            self._counts = [self._counts[0] + 1, self._counts[1] + 1]
            self._raised[()] = 0
            optimizer._opt_called = True  # or a scheduler would warn of being stepped first
            self.check()
        else:
            self._counts[0] = 0
            optimizer.step()

    def _step_on_device(self, optimizer: Any) -> None:
        if getattr(optimizer, "_step_supports_amp_scaling", False) and "momentum" not in optimizer.defaults:
            # A fused optimizer skips by itself. Not SGD, whose skipped first step leaves junk as momentum.
            optimizer.found_inf, optimizer.grad_scale = self._flag, None
            try:
                optimizer.step()
            finally:
                del optimizer.found_inf, optimizer.grad_scale
        else:
            bad = self._flag > 0
            moving = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
            for parameter in moving:
                if not optimizer.state.get(parameter) and not parameter.grad.is_sparse:
                    parameter.grad.masked_fill_(bad, 0)  # state that this step creates has no copy
            states = (x for p in moving for x in optimizer.state.get(p, {}).values() if isinstance(x, Tensor))
            before = Snapshot([*moving, *states])
            optimizer.step()
            before.restore(bad)
        self._counts += self._flag
        self._counts[0].mul_(self._flag)
        self._flag.zero_()

    def check(self) -> None:
        in_a_row, total = self.state_dict()["counts"]
        if in_a_row >= PATIENCE:
            raise Diverged(
                f"The loss or its gradients were not finite for {in_a_row} updates in a row. None of those "
                "was applied. Look for NaN or infinite values in the data, lower the learning rate, or "
                "train in float32."
            )
        if total > 2 * self._reported:
            log.warning("Updates skipped so far because they were not finite: %d.", total)
            self._reported = total

    def state_dict(self) -> dict[str, Any]:
        counts = self._counts.cpu().tolist() if isinstance(self._counts, Tensor) else self._counts
        return {"counts": [int(count) for count in counts]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._counts, self._reported = list(saved["counts"]), saved["counts"][1]
