"""Keeps code that works in place from spoiling a tensor that is needed again.

Such code gets a copy. What the layers of `torch.nn` and of netcarve do is known. Any other code may write to its input.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map_only

# These never return their input or a view of it, so the layers after them cannot reach it.
_MAKES_NEW_TENSOR = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, nn.BatchNorm2d, nn.MaxPool2d, nn.AvgPool2d)


def is_foreign(function: Any) -> bool:
    """Return whether a function or a class comes from neither `torch.nn` nor netcarve. None is not foreign."""
    if function is None:
        return False
    function = getattr(function, "func", function)  # a partial
    return not str(getattr(function, "__module__", "")).startswith(("torch.nn.", "netcarve."))


def may_overwrite(layers: Iterable[nn.Module], *, as_selected: bool = False) -> bool:
    """Return whether a row of layers may change its input in place.

    Args:
        layers: The modules, each of which takes the output of the one before.
        as_selected: Whether only the selected candidate of a choice counts, and not every one.
    """
    for layer in _unnested(layers):
        if _runs_foreign_code(layer) or vars(layer).get("inplace"):
            return True
        if type(layer) in _MAKES_NEW_TENSOR:
            return False
        parts = _selected_parts(layer) if as_selected else layer.children()
        if any(may_overwrite([part], as_selected=as_selected) for part in parts):
            return True
    return False


def run_sparing_inputs(layer: nn.Module, /, *inputs: Any, **options: Any) -> Any:
    """Call a layer, on copies of the tensors in its arguments if it may change them."""
    if may_overwrite([layer], as_selected=True):
        inputs, options = cloned((inputs, options))
    return layer(*inputs, **options)


def spare_input(module: nn.Module) -> None:
    """Turn `inplace` off in the plain layers at the start of a module. What they return stays the same."""
    for layer in _unnested([module]):
        if is_foreign(type(layer)) or type(layer) in _MAKES_NEW_TENSOR:
            return
        if getattr(layer, "inplace", False):
            vars(layer)["inplace"] = False


def versions(value: Any) -> list[int]:
    """Return how often each tensor in `value` has been changed in place."""
    return [x._version for x in tree_leaves(value) if isinstance(x, Tensor) and not x.is_inference()]


def cloned(value: Any) -> Any:
    """Return a copy of a tensor, or of the tensors in tuples, lists and dicts. Gradients flow through it."""
    return tree_map_only((Tensor, fx.Proxy), lambda x: x.clone(), value)  # an export traces with proxies


def _unnested(layers: Iterable[nn.Module]) -> Iterator[nn.Module]:
    for layer in layers:
        if type(layer) is nn.Sequential and not _runs_foreign_code(layer):
            yield from _unnested(layer)
        else:
            yield layer


def _selected_parts(layer: Any) -> Iterable[nn.Module]:
    selected = layer.live_layers() if hasattr(type(layer), "live_layers") else None
    return layer.children() if selected is None else selected


def _runs_foreign_code(layer: nn.Module) -> bool:
    hooks = (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())
    return any(map(is_foreign, (type(layer), vars(layer).get("forward"), *hooks)))
