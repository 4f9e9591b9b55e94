"""Runs a network, and records each of PyTorch's operators that it calls.

This sees through any Python code, which symbolic tracing does not, and it takes no longer than the forward pass.
"""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode


class Call(NamedTuple):
    operator: Any  # such as torch.ops.aten.conv2d.default
    args: tuple
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        """The operator's name, which is the same for its in-place form."""
        return self.operator.overloadpacket.__name__.removesuffix("_")

    @property
    def is_in_place(self) -> bool:
        return self.operator.overloadpacket.__name__.endswith("_")

    def by_name(self) -> dict[str, Any]:
        """Return every argument under its name in the operator's schema."""
        defaults = {argument.name: argument.default_value for argument in self.operator._schema.arguments}
        return defaults | dict(zip(defaults, self.args)) | self.kwargs


class Recording(NamedTuple):
    """One forward pass. It holds on to every tensor, so a tensor's `id` identifies it."""

    input: Tensor
    calls: list[Call]
    output: Tensor


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        self.calls.append(Call(operator, args, kwargs or {}, result))
        return result


def record(network: nn.Module, x: Tensor) -> Recording:
    with ExitStack() as stack:  # the fast path would hide a whole transformer layer in one operator
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        # In inference mode, operators such as `linear` arrive whole, and not as the parts that autograd knows.
        with torch.inference_mode(), _Recorder() as recorder:
            output = network(x)
    return Recording(x, recorder.calls, output)
