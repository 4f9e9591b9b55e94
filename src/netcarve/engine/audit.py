"""Lists where each operation ran, each copy between host and device, and each forced wait."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from netcarve.engine import nested

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OPTIMIZERS = os.path.join(_TORCH, "optim")
_PLUMBING = (__file__, nested.__file__, contextlib.__file__)
# The host needs these operations' values, or the size of their result.
_READS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"}
_READS |= {"bincount", "_unique", "_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}


class Entry(NamedTuple):
    operation: str
    device: str  # for a copy, "source -> destination"
    source: str  # file and line


class Audit:
    """What `audit_transfers` recorded: `operations`, `copies` and `waits`, each a list of entries that give the
    operation, the device and the source line. `launches` are those operations that compute or copy, and
    do not just make a view or an empty tensor. Printing it gives a summary.
    """

    def __init__(self) -> None:
        self.operations: list[Entry] = []
        self.copies: list[Entry] = []
        self.launches: list[Entry] = []
        self._reads: list[Entry] = []

    @staticmethod
    def joined(audits: "list[Audit]") -> "Audit":
        """Return one audit with the entries of all of `audits`."""
        total = Audit()
        for audit in audits:
            total.operations += audit.operations
            total.launches += audit.launches
            total.copies += audit.copies
            total._reads += audit._reads
        return total

    @property
    def waits(self) -> list[Entry]:
        """The reads of a device's values. In a run on the CPU alone, these are the reads that would wait on one."""
        on_device = any(entry.device != "cpu" for entry in self.operations)
        return [entry for entry in self._reads if not on_device or entry.device != "cpu"]

    def __str__(self) -> str:
        lines = []
        for title, entries in (("Operations", self.operations), ("Copies", self.copies), ("Waits", self.waits)):
            lines.append(f"{title}: {len(entries)}")
            for entry, count in Counter(entries).most_common():
                lines.append(f"  {count:5} x {entry.operation:32} {entry.device:14} {entry.source}")
        return "\n".join(lines)

    def _record_read(self, operation: str, device: torch.device) -> None:
        source, by_optimizer = _caller()
        if not (by_optimizer and device.type == "cpu"):  # its step counts live on the host
            self._reads.append(Entry(operation, str(device), source))


def _caller() -> tuple[str, bool]:
    """Return the nearest line outside PyTorch, and whether one of PyTorch's optimizers lies between."""
    frame: Any = sys._getframe(1)
    by_optimizer = False
    while frame:
        name = frame.f_code.co_filename
        by_optimizer |= name.startswith(_OPTIMIZERS)
        if not name.startswith(_TORCH) and name not in _PLUMBING:
            return f"{name}:{frame.f_lineno}", by_optimizer
        frame = frame.f_back
    return "backward", by_optimizer  # autograd's own threads have no Python caller


class _Operations(TorchDispatchMode):
    def __init__(self, audit: Audit) -> None:
        super().__init__()
        self.audit = audit

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name = function.overloadpacket.__name__
        tensors = nested.tensors_in((result, args))
        if not tensors:
            return result
        device = next((x.device for x in tensors if x.device.type != "cpu"), tensors[0].device)
        source = _caller()[0]
        self.audit.operations.append(Entry(name, str(device), source))
        if not (function.is_view or name in _FREE):
            self.audit.launches.append(self.audit.operations[-1])

        indices = nested.tensors_in(args[1]) if name.startswith(("index", "_index_put")) else []
        non_blocking = kwargs.get("non_blocking") or (name == "copy_" and any(args[2:]))
        for origin, target in _copies(name, args, result, indices):
            self.audit.copies.append(Entry(name, f"{origin} -> {target}", source))
            if target.type == "cpu" and not non_blocking:
                self.audit._record_read(name, origin)
        masked = any(x.dtype == torch.bool for x in indices)
        unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
        if name in _READS or masked or unsized:
            self.audit._record_read(name, device)
        return result


def _copies(name: str, args: tuple, result: Any, indices: list[Tensor]) -> list[tuple[torch.device, torch.device]]:
    if name in ("_to_copy", "to"):
        pairs = [(args[0].device, result.device)]
    elif name == "copy_" and isinstance(args[1], Tensor):
        pairs = [(args[1].device, args[0].device)]
    elif name == "lift_fresh":  # torch.tensor(values, device=...)
        pairs = [(torch.device("cpu"), result.device)]
    else:
        pairs = [(index.device, args[0].device) for index in indices if index.ndim]
    return [(origin, target) for origin, target in pairs if origin != target]


class _Conversions(TorchFunctionMode):
    """Sees the reads of a CPU tensor that never reach the dispatcher."""

    def __init__(self, audit: Audit) -> None:
        super().__init__()
        self.audit = audit

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("tolist", "numpy", "cpu", "__array__") and args[0].is_cpu:
            self.audit._record_read(name, args[0].device)
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def audit_transfers() -> Iterator[Audit]:
    """Record the operations, copies and waits of a block of PyTorch code, in the `Audit` that this yields.

    The code runs many times slower meanwhile, so keep it to a few steps.
    """
    audit = Audit()
    synchronize = torch.cuda.synchronize

    def audited_synchronize(device: Any = None) -> None:
        audit._record_read("synchronize", torch.device("cuda"))
        synchronize(device)

    torch.cuda.synchronize = audited_synchronize  # no mode sees this call
    try:
        with _Conversions(audit), _Operations(audit):
            yield audit
    finally:
        torch.cuda.synchronize = synchronize
