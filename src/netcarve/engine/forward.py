"""What a training step and an evaluation step share: from a batch to the model's output."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from netcarve.engine.devices import has_bfloat16
from netcarve.engine.nested import copied, to_device
from netcarve.errors import InputError
from netcarve.kernels.in_place import is_foreign, may_overwrite


def autocast(amp_mode: str | None, device: torch.device) -> AbstractContextManager:
    """Return a block that computes as `amp_mode` says."""
    if amp_mode == "bf16" or (amp_mode and has_bfloat16(device)):
        # Inside a caller's own autocast block the cache is never emptied, and would serve stale weights.
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
    return nullcontext()


@dataclass
class Forward:
    model: nn.Module
    non_blocking: bool = False
    prepare_batch: Callable[..., Any] | None = None
    model_transform: Callable[[Any], Any] | None = None
    amp_mode: str | None = None
    model_fn: Callable[[nn.Module, Any], Any] | None = None
    copies: bool = field(default=False, init=False)  # whether each pass works on its own copy of the batch

    def __post_init__(self) -> None:
        if self.amp_mode not in (None, "amp", "bf16"):
            raise InputError(f"amp_mode must be None, 'amp' or 'bf16', not {self.amp_mode!r}.")

    def start(self, *readers: Any) -> None:
        """Decide whether passes need copies. `readers` are the step's other functions that are given the batch.

        A batch is read again after running out of memory, and by each further path of a supernet.
        """
        functions = (self.model_fn, self.model_transform, *readers)
        self.copies = any(map(is_foreign, functions)) or may_overwrite([self.model])

    def for_one_pass(self, prepared: Any) -> Any:
        """Return some prepared tensors, or a copy if a pass may change them."""
        return copied(prepared) if self.copies else prepared

    def prepare(self, batch: Any, device: torch.device) -> tuple[Any, Any]:
        """Return the inputs and the targets on the device. A pass over them leaves `batch` as it is."""
        if self.prepare_batch:
            if is_foreign(self.prepare_batch):
                batch = copied(batch)
            batch = self.prepare_batch(batch, device=device, non_blocking=self.non_blocking)
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise InputError(
                f"A batch must be a pair (inputs, targets), but is a {type(batch).__name__}. "
                "Pass prepare_batch to turn it into one."
            )
        x, y = to_device(batch, device, self.non_blocking, always_copy=self.copies)
        return x, y

    def precision(self, device: torch.device) -> AbstractContextManager:
        return autocast(self.amp_mode, device)

    def __call__(self, x: Any) -> Any:
        output = self.model_fn(self.model, x) if self.model_fn else self.model(x)
        return self.model_transform(output) if self.model_transform else output
