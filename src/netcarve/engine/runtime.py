"""The process-wide settings that a run depends on, applied for its length only."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from netcarve import kernels
from netcarve.engine.forward import autocast
from netcarve.engine.snapshots import scratch_random
from netcarve.kernels import layout
from netcarve.kernels.operations import leaving_products_to_pytorch


@dataclass(frozen=True)
class Runtime:
    """Where and how a run computes."""

    device: str
    precision: str  # "fp32" or "bf16"
    threads: int
    kernels: str
    deterministic: bool
    processes: int = 1
    contiguous: bool = False  # whether to do without channels-last, and without the fused form of a cell
    pytorch_products: bool = False  # whether the kernels leave wide dense convolutions to PyTorch, as suits AMX

    @property
    def amp_mode(self) -> str | None:
        return "bf16" if self.precision == "bf16" else None

    def in_plain_form(self) -> "Runtime":
        """Return this runtime with nothing but PyTorch's own operations, in their usual layout."""
        return replace(self, kernels="plain", contiguous=True, pytorch_products=False)

    def in_float32(self) -> "Runtime":
        return replace(self, precision="fp32", pytorch_products=False)

    def share(self, batch_size: int) -> int:
        """Return the most samples that one process takes of a batch."""
        return max(min(batch_size, 2), math.ceil(batch_size / self.processes))

    def products(self) -> AbstractContextManager:
        """Apply `pytorch_products` alone within a block. It may be chosen after the other settings were applied."""
        return leaving_products_to_pytorch(self.pytorch_products)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Compute in this precision within a block, for a forward pass that no engine runs."""
        with self.products(), autocast(self.amp_mode, torch.device(self.device)):
            yield

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Apply these settings within a block. The caller's threads, dtype, autograd mode and random state return."""
        device = torch.device(self.device)
        with ExitStack() as stack:

            def change(owner: Any, name: str, value: Any) -> None:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.threads)
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
                change(torch.backends.cudnn, "benchmark", False)  # a supernet has too many shapes to tune
                change(torch.backends.cudnn, "deterministic", self.deterministic)
                stack.enter_context(cudnn_tf32(self.precision != "fp32"))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            for device_type in {"cpu", device.type} & {"cpu", "cuda"}:
                stack.enter_context(torch.autocast(device_type, enabled=False))
            stack.enter_context(scratch_random(device))
            stack.enter_context(kernels.using(self.kernels))
            stack.enter_context(self.products())
            if self.contiguous:
                stack.enter_context(layout.contiguous())
            yield


@contextmanager
def cudnn_tf32(is_allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 in cuDNN within a block.

    PyTorch has an old setting for this and two new ones. Reading the old one raises unless all three agree, and
    PyTorch's own exporters read it. So all three are set.
    """
    cudnn: Any = torch.backends.cudnn
    was_allowed = True
    with suppress(RuntimeError):
        was_allowed = cudnn.allow_tf32
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.allow_tf32 = is_allowed
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32" if is_allowed else "ieee"
    try:
        yield
    finally:
        cudnn.allow_tf32 = was_allowed
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the host and one device. `torch.manual_seed` would also reseed the caller's other cards."""
    torch.default_generator.manual_seed(seed)
    if device.type in ("cuda", "mps", "xpu"):
        getattr(torch, device.type).manual_seed(seed)
