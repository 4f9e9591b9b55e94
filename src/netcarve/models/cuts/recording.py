"""Runs a network, and records each of PyTorch's operators that it calls.

This sees through any Python code, which symbolic tracing does not, and it takes no longer than the forward pass.
"""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary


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
    """One forward pass. It holds on to every tensor, so a tensor's `id` identifies it.

    Tensors that were computed from the input have stand-ins on the meta device, since their values would fill the
    memory and are of no use.
    """

    input: Tensor
    calls: list[Call]
    output: Tensor


class _Recorder(TorchDispatchMode):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._stand_ins = WeakIdKeyDictionary({x: x})

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recorded_args, recorded_kwargs = self.as_recorded((args, kwargs))
        sources = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        result = operator(*args, **kwargs)
        if any(source in self._stand_ins for source in sources):
            for y in tree_leaves(result):
                if isinstance(y, Tensor):
                    self._add_stand_in(y, is_source=any(y is source for source in sources))
        self.calls.append(Call(operator, recorded_args, recorded_kwargs, self.as_recorded(result)))
        return result

    def _add_stand_in(self, y: Tensor, is_source: bool) -> None:
        """A tensor that is changed in place stays what it was in the recording, unless its shape changes."""
        before = self._stand_ins.get(y, y)
        is_same = is_source and before.shape == y.shape
        self._stand_ins[y] = before if is_same else torch.empty(y.shape, dtype=y.dtype, device="meta")

    def as_recorded(self, values: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: self._stand_ins.get(tensor, tensor), values)


def record(network: nn.Module, x: Tensor) -> Recording:
    with ExitStack() as stack:  # the fast path would hide a whole transformer layer in one operator
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        # In inference mode, operators such as `linear` arrive whole, and not as the parts that autograd knows.
        with torch.inference_mode(), _Recorder(x) as recorder:
            output = network(x)
    return Recording(x, recorder.calls, recorder.as_recorded(output))
