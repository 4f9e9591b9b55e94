"""A stand-in for a tensor, on which convolutions, batch norms and the like are put off until they can run together."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from netcarve.kernels.library import is_readable
from netcarve.kernels.nodes import Known, Node
from netcarve.kernels.operations import OPERATIONS
from netcarve.kernels.views import call_with_copying_views, strict_views

_OPERATORS = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHER_SPECIAL_METHODS = "neg pos abs invert lt le gt ge eq ne getitem setitem bool int float index iter contains"
_thread = threading.local()


class Deferred:
    """Behaves as its tensor does under PyTorch's functions, a tensor's methods and Python's operators.

    It is no `Tensor`, so it is only for code that does nothing else with it. transparency.py tells such code.
    """

    __slots__ = ("__weakref__", "node")

    def __init__(self, node: Node) -> None:
        self.stand_for(node)

    def stand_for(self, node: Node) -> None:
        self.node = node
        if node.value is None:
            _pending()[id(self)] = self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return _call(function, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(Tensor, name)
        if callable(attribute):
            return functools.partial(_call, attribute, self)
        return wrapped(getattr(unwrapped(self), name))

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.node.shape) if self.node.value is None else self.node.value.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __hash__(self) -> int:
        return id(self)


def _add_special_methods() -> None:
    names = [f"{prefix}{name}" for name in _OPERATORS.split() for prefix in ("", "r", "i")]
    for name in (f"__{name}__" for name in (*names, *_OTHER_SPECIAL_METHODS.split())):
        if hasattr(Tensor, name):
            setattr(Deferred, name, functools.partialmethod(functools.partial(_call, getattr(Tensor, name))))


def _pending() -> "weakref.WeakValueDictionary[int, Deferred]":
    """Return this thread's stand-ins that are still in use, and were not computed when they were made."""
    if not hasattr(_thread, "pending"):
        _thread.pending = weakref.WeakValueDictionary()
    return _thread.pending


def wrapped(value: Any) -> Any:
    """Return a value with a stand-in for each tensor, also inside tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return Deferred(Known(value))
    return tree_map_only(Tensor, wrapped, value) if isinstance(value, tuple | list | dict) else value


def unwrapped(value: Any) -> Any:
    """Return a value with the tensor of each stand-in, which is computed now."""
    if type(value) is Deferred:
        value.node.is_exposed = True
        with strict_views():
            return value.node.tensor()
    return tree_map_only(Deferred, unwrapped, value) if isinstance(value, tuple | list | dict) else value


def call_on_tensors(function: Callable[..., Any], args: tuple, kwargs: dict, may_change_them: bool) -> Any:
    """Call a function with real tensors in place of the stand-ins, and return stand-ins for its results."""
    args, kwargs = tuple(map(unwrapped, args)), {key: unwrapped(value) for key, value in kwargs.items()}
    if may_change_them and _pending():
        _compute_readers([x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)])
    return wrapped(function(*args, **kwargs))


def _compute_readers(tensors: list[Tensor]) -> None:
    """Compute whatever was put off and reads the memory of these tensors."""
    storages = {id(x.untyped_storage()) for x in tensors if x.layout == torch.strided}
    for deferred in list(_pending().values()):
        if any(x is not None and id(x.untyped_storage()) in storages for x in deferred.node.reads()):
            unwrapped(deferred)


@functools.cache
def _meaning(function: Any) -> tuple[Callable[..., Node | None] | None, bool]:
    """Return the kernels' form of a function, if they have one, and whether its name says that it works in place."""
    name = getattr(function, "__name__", "")
    plain = name.strip("_")
    is_in_place = name.endswith("_") and not name.endswith("__")
    if name.startswith("__") and plain[:1] in "ir" and plain[1:] in _OPERATORS.split():
        is_in_place, plain = plain[0] == "i", plain[1:]
    # This one takes its arguments in another order than its namesake in `torch.nn.functional`.
    operation = None if function is torch.batch_norm else OPERATIONS.get(plain)
    return operation, is_in_place or plain == "setitem"


@functools.cache
def _accepts(operation: Callable[..., Any], count: int, keys: tuple[str, ...]) -> bool:
    try:
        inspect.signature(operation).bind(*range(count), **dict.fromkeys(keys))
    except TypeError:
        return False
    return True


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    operation, is_in_place = _meaning(function)
    is_in_place = is_in_place or kwargs.get("inplace") or "out" in kwargs
    x = args[0] if args else None
    with strict_views():
        # A tensor that other code has seen may have other names, so it must really change.
        if operation and type(x) is Deferred and not (is_in_place and x.node.is_exposed):
            node = _put_off(operation, args, kwargs)
            if node is not None and not is_in_place:
                return Deferred(node)
            if node is not None and node.shape == x.node.shape:
                x.stand_for(node)
                return x
        return call_on_tensors(functools.partial(call_with_copying_views, function), args, kwargs, bool(is_in_place))


def _put_off(operation: Callable[..., Node | None], args: tuple, kwargs: dict) -> Node | None:
    nodes = [arg.node if type(arg) is Deferred else arg for arg in args]
    for node in nodes:
        value = node.value if isinstance(node, Node) else None
        if value is not None and not (is_readable(value) and value.shape == node.shape):  # it may change in place
            return None
    if Deferred in map(type, kwargs.values()) or not _accepts(operation, len(args), tuple(kwargs)):
        return None
    return operation(*nodes, **kwargs)


_add_special_methods()
