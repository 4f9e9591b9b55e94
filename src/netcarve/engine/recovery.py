"""Out of memory: recognise it, free what the failed step held, and ask for less."""

import logging
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from netcarve.engine import host
from netcarve.engine.devices import free_memory
from netcarve.engine.recompute import can_recompute
from netcarve.errors import InputError, OutOfMemory, first_line
from netcarve.units import counted, format_bytes

log = logging.getLogger(__name__)
Result = TypeVar("Result")

_ONEDNN = "could not create a primitive"
_ONE_SAMPLE = "Expected more than 1 value per channel"
_SIGNS = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "std::bad_alloc",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_NOT_SUPPORTED",  # cuDNN says this when no algorithm fits its workspace
    "unable to find an engine",  # and so does PyTorch, of cuDNN
    "Unable to find a valid cuDNN algorithm",
    _ONEDNN,
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


def smallest_batch(model: nn.Module) -> int:
    """Return 2 if a batch norm takes its statistics from the batch, since one sample has no variance. Else 1."""
    norms = (m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    return 2 if any(norm.training or norm.running_mean is None for norm in norms) else 1


class Recovery:
    """Retries one engine's steps with recomputation and then with smaller micro-batches. These never grow back."""

    def __init__(self, model: nn.Module, training: bool, micro_batch: int | None, recompute: bool) -> None:
        self.model, self.micro_batch = model, micro_batch
        self.recompute = recompute and can_recompute(model)
        self._may_recompute = training and not recompute
        self._on_trial = False  # recomputation is ours, and has yet to get through a step
        self._avoid_onednn = self._warned = False

    def pieces(self, size: int) -> int:
        """Return the number of pieces to cut a batch of `size` into."""
        if self.micro_batch is None or size <= self.micro_batch:
            return 1
        pieces = math.ceil(size / self.micro_batch)
        if pieces > size // 2 or not self._warned:
            if smallest_batch(self.model) == 2:
                pieces = max(1, min(pieces, size // 2))
                if not self._warned:
                    log.warning("Batch-norm statistics are now per piece of %d samples.", math.ceil(size / pieces))
            self._warned = True
        return pieces

    def run(
        self, work: Callable[[], Result], undo: Callable[[], None], size: Callable[[], int], device: torch.device
    ) -> Result:
        """Call `work` until it fits, with `undo` and a leaner setting after each failure."""
        while True:
            try:
                result = self._without_onednn(work) if self._avoid_onednn else work()
                self._on_trial = False
                return result
            except Exception as error:
                if isinstance(error, ValueError) and _ONE_SAMPLE in str(error):
                    undo()
                    raise InputError(
                        f"Batch norm cannot take statistics from a single sample ({first_line(error)}). Give the "
                        "DataLoader drop_last=True, or choose a batch size and micro_batch that leave no sample alone."
                    ) from error
                lacked_memory = is_out_of_memory(error)
                if not lacked_memory and not self._on_trial:
                    raise
                # The traceback holds the failed step's tensors, so only the text may leave this block.
                cause = first_line(error)
            undo()
            _free(device)
            if not lacked_memory:
                self.recompute = self._on_trial = False
                log.warning("This model cannot recompute its activations (%s).", cause)
            # After one such failure oneDNN goes on failing, however much memory is free.
            self._avoid_onednn |= _ONEDNN in cause
            change = self._economise(size(), device, cause)
            log.warning("Out of memory on %s: retrying %s.", device, change)

    def _economise(self, size: int, device: torch.device, cause: str) -> str:
        """Move to the next leaner setting and describe it, or raise if there is none."""
        if self._may_recompute:
            self._may_recompute = False
            if can_recompute(self.model):
                self.recompute = self._on_trial = True
                return "with activations recomputed"
        smallest = smallest_batch(self.model)
        pieces = self.pieces(size)
        piece = math.ceil(size / pieces)
        if pieces >= size // smallest:
            raise OutOfMemory(
                f"Out of memory on {device}, which has {format_bytes(free_memory(device))} free, even with "
                f"{counted(piece, 'sample')} at a time ({cause[:200]}). Free the device or choose "
                "another, or use a smaller input size or network."
            )
        self.micro_batch = max(smallest, math.ceil(piece / 2))
        return f"the same batch of {size} in pieces of {self.micro_batch}"

    @staticmethod
    def _without_onednn(work: Callable[[], Result]) -> Result:
        before = torch._C._get_mkldnn_enabled()
        torch._C._set_mkldnn_enabled(False)
        try:
            return work()
        finally:
            torch._C._set_mkldnn_enabled(before)

    def state_dict(self) -> dict[str, Any]:
        return {"micro_batch": self.micro_batch, "recompute": self.recompute}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Take the leaner of the saved setting and this one."""
        self.micro_batch = min(filter(None, (self.micro_batch, saved["micro_batch"])), default=None)
        if saved["recompute"]:
            self.recompute, self._may_recompute = True, False


def _free(device: torch.device) -> None:
    host.release_memory()
    if device.type in ("cuda", "mps", "xpu"):
        getattr(torch, device.type).empty_cache()
