"""Tells whether a module's `forward` is *transparent*: whether it only hands tensors to PyTorch and to other modules.

Such code cannot tell a `Deferred` from a tensor. Any other code might keep one, test its type, pass it to an autograd
function or change autograd's mode around it. In doubt, code is not transparent, which costs only speed.
"""

import builtins
import dis
import functools
import math
import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_TRUSTED = {
    *(nn.Sequential, nn.Identity, nn.Conv2d, nn.BatchNorm2d, nn.ZeroPad2d),
    *(nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish),
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d),
}
_PUBLIC_LIBRARIES = (torch, nn, F, math)
_LIBRARIES = (*_PUBLIC_LIBRARIES, torch._C, torch._C._nn)  # the code that torch.fx writes names these too
_BUILTINS = {
    "abs",
    "enumerate",
    "float",
    "int",
    "len",
    "list",
    "max",
    "min",
    "range",
    "reversed",
    "sum",
    "tuple",
    "zip",
}
_CONTAINER_METHODS = {"append", "children", "items", "values"}
_TELLTALES = {"is_tensor", "register_hook", "retain_grad"}  # they depend on what kind of object a tensor is
_WAYS_TO_CHANGE_WEIGHTS = {"data", "detach"}  # which work that was put off would read too late
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
_STORES = {"STORE_ATTR", "STORE_GLOBAL", "YIELD_VALUE"}


def is_transparent(module: nn.Module) -> bool:
    """Return whether a module's own `forward` is transparent, whatever its children do.

    netcarve's choices are, while they stand for a plain layer (`live`) or a row of layers (`live_layers`).
    """
    kind = type(module)
    if kind in _TRUSTED:
        return True
    if kind.__module__.startswith("torch.nn."):
        return False
    if hasattr(kind, "live") or hasattr(kind, "live_layers"):
        return kind.forward.__module__.startswith("netcarve.")
    return _is_harmless(kind.forward, module, set())


@functools.cache
def _names(code: types.CodeType) -> frozenset[str] | None:
    """Return the globals and attributes that some code names, or None if it can keep a value beyond its end."""
    is_expression = code.co_name == "<genexpr>"
    if not is_expression and any(instruction.opname in _STORES for instruction in dis.get_instructions(code)):
        return None
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return None if None in inner else frozenset(code.co_names).union(*inner)  # type: ignore[arg-type]


def _is_harmless(value: Any, module: nn.Module, seen: set[Any]) -> bool:
    """Return whether code that reaches this value stays transparent. `seen` has the functions being looked into."""
    if isinstance(value, (*_CONSTANTS, Tensor)):  # not a module, unless it is a child and so has a route
        return True
    if isinstance(value, tuple):
        return all(_is_harmless(item, module, seen) for item in value)
    if isinstance(value, types.ModuleType):
        return value in _LIBRARIES
    if isinstance(value, types.BuiltinFunctionType) or getattr(value, "__module__", None) == F.__name__:
        return any(vars(library).get(value.__name__) is value for library in _LIBRARIES)
    if not isinstance(value, types.FunctionType) or value.__closure__:
        return False
    if value in seen:
        return True
    seen.add(value)
    defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    if not _is_harmless(defaults, module, seen):
        return False
    names = _names(value.__code__)
    return names is not None and all(_is_harmless_name(name, value, module, seen) for name in names)


def _is_harmless_name(name: str, function: types.FunctionType, module: nn.Module, seen: set[Any]) -> bool:
    """Return whether a name is known, and harmless in each place where it might be looked up."""
    if name in _TELLTALES or name in _WAYS_TO_CHANGE_WEIGHTS:
        return False
    if name in _CONTAINER_METHODS:
        return True
    found = [function.__globals__[name]] if name in function.__globals__ else []
    is_known = name in _BUILTINS or hasattr(Tensor, name)
    for owner in (module, *module.children()):
        if name in owner._modules or name in owner._parameters or name in owner._buffers:
            is_known = True
        elif name in vars(owner) and name != "forward":
            found.append(vars(owner)[name])
        elif hasattr(type(owner), name) and (owner is module or not hasattr(nn.Module, name)):
            found.append(getattr(type(owner), name))
    if not (found or is_known):
        if hasattr(builtins, name):
            return False
        found = [vars(library)[name] for library in _PUBLIC_LIBRARIES if name in vars(library)]
        is_known = name == "_nn" or hasattr(torch._C._nn, name)
    return bool(found or is_known) and all(_is_harmless(value, module, seen) for value in found)
