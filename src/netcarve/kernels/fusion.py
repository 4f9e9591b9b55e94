"""Runs an ordinary model through the kernels, with no change to its structure.

A transparent module is given `Deferred` stand-ins for its inputs, and so is every transparent module inside it.
Any other module, and any hook, sees only real tensors.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.kernels.convolution import is_unsafe, safe_forward
from netcarve.kernels.deferred import Deferred, call_on_tensors, unwrapped, wrapped
from netcarve.kernels.layout import padded_average_pool
from netcarve.kernels.library import PLAIN, fixed, instruction_set, is_readable
from netcarve.kernels.transparency import is_transparent
from netcarve.kernels.units import has_hooks, square_size
from netcarve.kernels.views import lenient_forward
from netcarve.patching import patch_forward

_NOTHING_TO_GAIN_ALONE = (nn.Identity, nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.ZeroPad2d)


@contextmanager
def accelerated(model: nn.Module) -> Iterator[None]:
    """Run a model on netcarve's CPU kernels within a `with` block, forward and backward.

    Convolutions, batch norms, activations, pools, gates and shortcuts are found as the model calls them, and run
    together in cache. Results equal PyTorch's up to rounding, in float32 and under bfloat16 autocast. Feature maps
    come out channels-last. Whatever the kernels cannot do, and all work on a GPU, runs in PyTorch. Second derivatives
    are not supported.

    Args:
        model: Any module. Its layers, weights and state dict stay as they are.

    Example:
        >>> with accelerated(model):
        ...     loss_fn(model(x), y).backward()
    """
    if any(isinstance(module, nn.DataParallel) for module in model.modules()):
        yield  # its replicas would call the original's layers
        return
    routes: dict[nn.Module, Any] = {}
    _add_routes(model, routes)
    with patch_forward({module: route for module, route in routes.items() if route}), fixed():
        yield


def with_kernels(function: Callable[[Any], Any], x: Tensor) -> Tensor:
    """Return `function(x)`, through the kernels where they apply. The function must be transparent."""
    return unwrapped(function(wrapped(x))) if _suits_kernels((x,)) else function(x)


def _add_routes(module: nn.Module, routes: dict[nn.Module, Any]) -> None:
    """Give a module and those inside it their `_Route`, or None if they need none, or False if they can have none."""
    if module in routes:
        return
    routes[module] = None
    if isinstance(module, torch.jit.ScriptModule):
        routes[module] = False
    elif isinstance(vars(module).get("forward"), _Route):  # this block is inside another
        routes[module] = vars(module)["forward"]
    elif type(module) not in _NOTHING_TO_GAIN_ALONE:
        route = routes[module] = _Route(module)
        for child in () if hasattr(type(module), "live") else module.children():  # that runs a copy of its child
            _add_routes(child, routes)
            route.inside += [(child, routes[child]), *(routes[child].inside if routes[child] else ())]


def _plain_forward(module: nn.Module) -> Callable[..., Any]:
    """Return a module's `forward` for real tensors, which may be channels-last."""
    if type(module) is nn.Conv2d and is_unsafe(module):
        return partial(safe_forward, module)
    if type(module) is nn.AvgPool2d and square_size(module.padding) != 0:
        return partial(padded_average_pool, module.forward)
    return lenient_forward(module)


def _suits_kernels(inputs: tuple) -> bool:
    """Return whether the first input is pictures that the kernels can read, and there are only tensors and numbers."""
    return (
        bool(inputs)
        and isinstance(inputs[0], Tensor)
        and is_readable(inputs[0])
        and all(x is None or isinstance(x, Tensor | int | float) for x in inputs)
        and instruction_set() != PLAIN
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
    )


def _holds_deferred(values: Any) -> bool:
    return any(
        type(value) is Deferred
        or (isinstance(value, tuple | list) and _holds_deferred(value))
        or (isinstance(value, dict) and _holds_deferred(value.values()))
        for value in values
    )


class _Route:
    """A module's `forward` within `accelerated`.

    Attributes:
        inside: The modules inside it, to any of which it may hand a stand-in, each with its own route.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        self.is_transparent = is_transparent(module)
        self.is_choice = hasattr(type(module), "live_layers")
        self.plain_forward = _plain_forward(module)
        self.own_forward = self.plain_forward if type(module) is nn.Conv2d else module.forward
        self.children = list(module._modules.values())
        self.inside: list[tuple[nn.Module, Any]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        takes_deferred = self.is_transparent and not (self.is_choice and self.module.live_layers() is None)
        if (args and type(args[0]) is Deferred) or _holds_deferred((args, kwargs)):
            if takes_deferred:
                return self.own_forward(*args, **kwargs)
            return call_on_tensors(self.plain_forward, args, kwargs, may_change_them=True)
        if takes_deferred and not kwargs and _suits_kernels(args) and self._is_undisturbed():
            return unwrapped(self.own_forward(*map(wrapped, args)))
        return self.plain_forward(*args, **kwargs)

    def _is_undisturbed(self) -> bool:
        """Return whether no hook, other patch or new module would be given a stand-in. They may come at any time."""
        if nn.modules.module._has_any_global_hook() or self._has_other_children():
            return False
        return not any(
            has_hooks(module) or vars(module).get("forward") is not route or (route and route._has_other_children())
            for module, route in self.inside
        )

    def _has_other_children(self) -> bool:
        return list(self.module._modules.values()) != self.children
