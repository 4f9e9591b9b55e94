"""Traces a model into a graph, the form that graph.py describes."""

import inspect
import keyword
import math
import operator
import re
from typing import Any

import torch
from torch import Tensor, fx, nn

from netcarve.export.functions import FUNCTIONS
from netcarve.export.graph import Graph

_ANY_LAYOUT = {"view": "reshape", "view_as": "reshape_as"}  # a view fails in some memory layouts
_FUNCTION_NAMES = {function.call: name for name, function in FUNCTIONS.items()}
_MODULE_ATTRIBUTES = frozenset(dir(nn.Module()))


class Inexpressible(Exception):
    """The network does something that a graph cannot hold."""


def trace_graph(model: nn.Module) -> tuple[Graph, dict[str, Tensor]]:
    """Return a model's graph, and its tensors under the graph's names."""
    writer = _written(model)
    tensors = writer.tensors.items()
    return writer.graph, {name: x.detach().cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors}


def tensors_by_graph_name(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's own tensors, not copies, under the names that its export gives them."""
    return _written(model).tensors


def _written(model: nn.Module) -> "_Writer":
    writer = _Writer(model)
    for node in _live_nodes(fx.Tracer().trace(model), model):
        writer.add(node)
    return writer


def _live_nodes(graph: fx.Graph, model: nn.Module) -> list[fx.Node]:
    """Leave out the steps that lead nowhere, such as an edge of a cell that was not chosen."""
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        layer = model.get_submodule(node.target) if node.op == "call_module" else None
        in_place = getattr(layer, "inplace", False) or node.kwargs.get("inplace") or str(node.target).endswith("_")
        alters_shared_input = in_place and len(node.all_input_nodes[0].users) > 1
        if node.op in ("placeholder", "output") or alters_shared_input or live.intersection(node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live]


class _Writer:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.graph: Graph = {"layers": {}, "tensors": {}, "steps": []}
        self.tensors: dict[str, Tensor] = {}
        self.results: dict[fx.Node, Any] = {}
        self.names: dict[str, str] = {}

    def _name(self, path: str) -> str:
        """Give each module or tensor path an identifier of its own, whatever text the path holds."""
        if path not in self.names:
            name = re.sub(r"[^A-Za-z0-9]+", "_", path.removeprefix("network.")).strip("_")
            is_reserved = keyword.iskeyword(name) or name in _MODULE_ATTRIBUTES or re.match("input$|step", name)
            if is_reserved or not name[:1].isalpha():
                name = f"layer_{name}"
            while name in self.names.values():
                name += "_"
            self.names[path] = name
        return self.names[path]

    def _argument(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return self.results[value]
        if isinstance(value, tuple):
            return {"tuple": self._argument(list(value))}
        if isinstance(value, slice):
            return {"slice": self._argument([value.start, value.stop, value.step])}
        if isinstance(value, list):
            return [self._argument(part) for part in value]
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if value is Ellipsis:
            return {"ellipsis": True}
        raise Inexpressible(f"it passes {value!r} as an argument")

    def add(self, node: Any) -> None:
        if node.op == "placeholder":
            self.results[node] = {"value": "input"}
        elif node.op == "output":
            self.graph["output"] = self.results[node.args[0]]["value"]
        elif node.op == "get_attr":
            self._add_tensor(node)
        elif node.op == "call_module" and type(self.model.get_submodule(node.target)) is nn.Identity:
            self.results[node] = self._argument(node.args[0])
        else:
            self._add_step(node)

    def _add_tensor(self, node: Any) -> None:
        name = self._name(node.target)
        tensor = operator.attrgetter(node.target)(self.model)
        self.results[node] = {"value": name}
        self.tensors[name] = tensor
        self.graph["tensors"][name] = {
            "shape": list(tensor.shape),
            "type": str(tensor.dtype).removeprefix("torch."),
            "learnt": isinstance(tensor, nn.Parameter),
        }

    def _add_step(self, node: Any) -> None:
        step: dict[str, Any] = {"result": f"step{len(self.graph['steps'])}"}
        arguments = list(node.args)
        if node.op == "call_module":
            step["layer"] = self._add_layer(node.target)
        elif node.target is getattr and arguments[1] == "shape":
            step["function"] = "shape"
            arguments = arguments[:1]
        else:
            step["function"] = _function_name(node)
        step["arguments"] = self._argument(arguments)
        if node.kwargs:
            step["options"] = {key: self._argument(value) for key, value in node.kwargs.items()}
        self.results[node] = {"value": step["result"]}
        self.graph["steps"].append(step)

    def _add_layer(self, path: str) -> str:
        layer = self.model.get_submodule(path)
        class_name = type(layer).__name__
        if getattr(nn, class_name, None) is not type(layer):
            raise Inexpressible(f"it has a layer of type {class_name}")
        name = self._name(path)
        self.graph["layers"][name] = {"type": class_name, "arguments": _layer_arguments(layer)}
        self.tensors |= {f"{name}.{key}": value for key, value in layer.state_dict().items()}
        return name


def _function_name(node: Any) -> str:
    if node.op == "call_method":
        name = f"Tensor.{_ANY_LAYOUT.get(node.target, node.target)}"
    else:
        name = _FUNCTION_NAMES.get(node.target, "")
    if name not in FUNCTIONS:
        raise Inexpressible(f"it calls {getattr(node.target, '__name__', node.target)}")
    return name


def _layer_arguments(layer: nn.Module) -> dict[str, Any]:
    """Return what to pass to a layer's class to make it again. Defaults are left out."""
    arguments = {}
    for name, parameter in inspect.signature(type(layer)).parameters.items():
        if name in ("device", "dtype") or not hasattr(layer, name):
            continue
        value = getattr(layer, name)
        if name == "bias":
            value = value is not None or not getattr(layer, "affine", True)
        if isinstance(value, tuple) and len(set(value)) == 1 and isinstance(layer, nn.Conv2d):
            value = value[0]
        parts = value if isinstance(value, tuple | list) else [value]
        if not all(isinstance(part, int | float | str | None) for part in parts):
            raise Inexpressible(f"its {type(layer).__name__} is made from more than plain values")
        if value != parameter.default:
            arguments[name] = tuple(value) if isinstance(value, tuple) else value
    return arguments
