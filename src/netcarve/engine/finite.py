"""Keeps an update that is not finite away from the model, without waiting for the device."""

import ctypes
import logging
from typing import Any

import torch
from torch import Tensor

from netcarve.engine.snapshots import Snapshot
from netcarve.errors import Diverged

log = logging.getLogger(__name__)
PATIENCE = 25  # non-finite updates in a row that end a run
CHECK_EVERY = 100  # iterations between looks at a device's counts
_CHECKED_TOGETHER = (torch.float32, torch.float16)
_READ_BY_HOST = ("cpu", "mps")  # MPS shares the host's memory, and not all of its optimizers can skip by themselves


def skips_by_itself(optimizer: Any) -> bool:
    """Return whether an optimizer leaves everything as it is when its `found_inf` is set, as the fused ones do."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def copies_for_skipping(device: torch.device, optimizer: Any) -> bool:
    """Return whether the guard must copy the weights and the optimizer's state in each step, to undo it if need be."""
    return device.type not in _READ_BY_HOST and not skips_by_itself(optimizer)


class FiniteGuard:
    """Skips updates that are not finite. On a card, its flag and its counts stay on the device."""

    def __init__(self) -> None:
        self._counts: Any = [0, 0]  # updates skipped in a row, and in all
        self._reported = self._unseen = 0
        self._flag = self._one = torch.zeros((), device="cpu")
        self._is_read_by_host = True
        self._was_raised = False  # what the host has read, since the last update
        self._in_transit: tuple[Tensor, torch.cuda.Event] | None = None

    def start(self, device: torch.device) -> None:
        if self._flag.device == device and isinstance(self._counts, Tensor):
            return
        counts = self._read_counts()
        self._flag = torch.full((), 0, dtype=torch.float32, device=device)
        self._one = torch.full((), 1, dtype=torch.float32, device=device)
        self._is_read_by_host, self._was_raised = device.type in _READ_BY_HOST, False
        self._counts = counts if self._is_read_by_host else torch.stack([self._one * count for count in counts])

    def inspect(self, loss: Tensor, gradients: list[Tensor], buffers: Snapshot | None) -> None:
        """Raise the flag if anything is not finite, and then undo what forward did to the buffers."""
        checked = [loss.float()]
        for gradient in gradients:
            if gradient.dtype in _CHECKED_TOGETHER and not gradient.is_sparse:
                checked.append(gradient)
            else:
                values = gradient._values() if gradient.is_sparse else gradient
                checked.append(self._one / values.isfinite().all())  # infinite if any value is not finite
        if loss.is_cpu or loss.is_cuda:
            torch._amp_foreach_non_finite_check_and_unscale_(checked, self._flag, self._one)
        else:
            total = torch.stack(torch._foreach_norm(checked, 1, torch.float32)).sum()
            self._flag.masked_fill_(~(total < torch.inf), 1)
        if self._is_read_by_host:
            # On the CPU, the flag's own memory is read, which an audit does not take for a wait.
            value = ctypes.c_float.from_address(self._flag.data_ptr()).value if self._flag.is_cpu else self._flag.item()
            self._was_raised = value > 0
            if buffers and self._was_raised:
                buffers.restore()
        elif buffers:
            buffers.restore_if(self._flag > 0)

    def step(self, optimizer: Any) -> None:
        """Step the optimizer unless the flag is up, and lower the flag."""
        if not self._is_read_by_host:
            self._step_on_device(optimizer)
        elif self._was_raised:
            self._counts = [count + 1 for count in self._counts]
            self._flag.zero_()
            optimizer._opt_called = True  # or a scheduler would warn of being stepped first
            self._report(*self._counts)
        else:
            self._counts[0] = 0
            optimizer.step()

    def _step_on_device(self, optimizer: Any) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        fresh = [parameter for parameter in parameters if not optimizer.state.get(parameter)]
        # The skipped first step of a fused SGD would leave junk as its momentum.
        if skips_by_itself(optimizer) and not (fresh and optimizer.defaults.get("momentum")):
            optimizer.found_inf, optimizer.grad_scale = self._flag, None
            try:
                optimizer.step()
            finally:
                del optimizer.found_inf, optimizer.grad_scale
        else:
            bad = self._flag > 0
            for parameter in fresh:
                if not parameter.grad.is_sparse:
                    parameter.grad.masked_fill_(bad, 0)  # state that this step creates has no copy
            states = (x for p in parameters for x in optimizer.state.get(p, {}).values() if isinstance(x, Tensor))
            before = Snapshot([*parameters, *states])
            optimizer.step()
            before.restore_if(bad)
        self._counts += self._flag  # a branch on the flag would wait for the device
        self._counts[0].mul_(self._flag)
        self._flag.zero_()
        self._unseen += 1

    def poll(self) -> None:
        """Look at a device's counts. A card sends them in the background, and they are read next time."""
        if not self._flag.is_cuda:
            self.flush()
            return
        if self._in_transit and self._in_transit[1].query():
            in_a_row, total = map(int, self._in_transit[0].tolist())
            self._in_transit = None
            self._report(in_a_row, total)
        if self._in_transit is None:
            counts = self._counts.to("cpu", non_blocking=True)
            self._in_transit = counts, torch.cuda.current_stream(self._flag.device).record_event()

    def flush(self) -> None:
        """Wait for a device's counts, if enough updates have passed for a run to have diverged."""
        if self._unseen >= PATIENCE:
            self._unseen, self._in_transit = 0, None
            self._report(*self._read_counts())

    def _read_counts(self) -> list[int]:
        counts = self._counts.cpu().tolist() if isinstance(self._counts, Tensor) else self._counts
        return [int(count) for count in counts]

    def _report(self, in_a_row: int, total: int) -> None:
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
        return {"counts": self._read_counts()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._counts = list(saved["counts"])
        self._reported = self._counts[1]
