"""A device named "sim" that computes on the CPU, but refuses to mix with host tensors as a card does.

Importing this registers it for the whole process, before any backward pass, so its tests run in their own.
"""

import functools

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
torch.sim.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
aten, DEVICE = torch.ops.aten, torch.device("sim:0")
FAULTS = []  # each takes an operator, its arguments and its right result, and returns the result to give


def tree_map(function, value):
    """PyTorch's own is several times slower, and this runs for every operation."""
    if isinstance(value, list | tuple):
        return type(value)([tree_map(function, item) for item in value])
    if isinstance(value, dict):
        return {key: tree_map(function, item) for key, item in value.items()}
    return function(value)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        wrapper.held = held
        return wrapper

    def __repr__(self):
        return f"sim({self.held})"

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["held"])

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        to_host = function is aten._to_copy.default and kwargs.get("device", DEVICE).type == "cpu"

        def unwrap(x):
            if isinstance(x, OnDevice):
                return x.held
            if isinstance(x, torch.Tensor) and x.ndim and function not in (aten.copy_.default, aten.index.Tensor):
                raise RuntimeError(f"Expected all tensors to be on the same device, but {function} got sim and cpu")
            return torch.device("cpu") if isinstance(x, torch.device) else x

        held = tree_map(unwrap, args)
        result = function(*held, **tree_map(unwrap, kwargs))
        for fault in FAULTS:
            result = fault(function, held, result)
        if to_host or result is None:
            return result
        if function is aten.copy_.default:
            return args[0]
        wrapped = tree_map(lambda x: OnDevice(x) if isinstance(x, torch.Tensor) else x, result)
        return return_and_correct_aliasing(function, args, kwargs, wrapped)


def _copy_from(source, target, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


def _empty(size, dtype=None, memory_format=None, **_):
    return OnDevice(torch.empty(size, dtype=dtype, memory_format=memory_format))


def _empty_strided(size, stride, dtype=None, **_):
    return OnDevice(torch.empty_strided(size, stride, dtype=dtype))


library = torch.library.Library("aten", "IMPL")
for name, kernel in {"empty.memory_format": _empty, "empty_strided": _empty_strided, "_copy_from": _copy_from}.items():
    library.impl(name, kernel, "PrivateUse1")


def _in_bfloat16(function, *args):
    with torch.autocast("sim", enabled=False):
        return function(*(x.bfloat16() if isinstance(x, torch.Tensor) else x for x in args))


# Its autocast casts only what goes into a convolution or a linear layer.
for name in ("conv2d", "linear"):
    library.impl(name, functools.partial(_in_bfloat16, getattr(torch.nn.functional, name)), "AutocastPrivateUse1")
other_operators = torch.library.Library("_", "IMPL")
other_operators.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
