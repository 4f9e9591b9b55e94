"""A network as data: its layers and the steps that join them.

Both the standalone source and netcarve's own reader work from this, so a stored model is opened without
running any of its files, and without the code of the space that it came from.

An argument is a plain value, a list of arguments, or {"value": NAME}, {"tuple": [...]}, {"slice": [...]} or
{"ellipsis": true}.
"""

import inspect
import keyword
import math
import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from netcarve.export.functions import FUNCTIONS

Graph = dict[str, Any]
_ANY_LAYOUT = {"view": "reshape", "view_as": "reshape_as"}
_NAMES = {function.call: name for name, function in FUNCTIONS.items()}


class Inexpressible(Exception):
    """The network does something that a graph cannot hold."""


def describe(model: nn.Module) -> tuple[Graph, dict[str, Tensor]]:
    """A model's graph, and its tensors under the graph's names."""
    writer = _Writer(model)
    for node in _needed(fx.Tracer().trace(model), model):
        writer.add(node)
    tensors = writer.tensors.items()
    return writer.graph, {name: x.detach().cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors}


def _needed(graph: fx.Graph, model: nn.Module) -> list[fx.Node]:
    """Without the steps that lead nowhere, such as an edge that no node chose."""
    kept: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        layer = model.get_submodule(node.target) if node.op == "call_module" else None
        in_place = getattr(layer, "inplace", False) or node.kwargs.get("inplace") or str(node.target).endswith("_")
        alters = in_place and len(node.all_input_nodes[0].users) > 1
        if node.op in ("placeholder", "output") or alters or kept.intersection(node.users):
            kept.add(node)
    return [node for node in graph.nodes if node in kept]


class _Writer:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.graph: Graph = {"layers": {}, "tensors": {}, "steps": []}
        self.tensors: dict[str, Tensor] = {}
        self.results: dict[fx.Node, Any] = {}
        self.names: dict[str, str] = {}

    def _name(self, path: str) -> str:
        """An identifier of its own for each path, whatever text the path holds."""
        if path not in self.names:
            name = re.sub(r"[^A-Za-z0-9]+", "_", path.removeprefix("network.")).strip("_")
            if (
                not name[:1].isalpha()
                or keyword.iskeyword(name)
                or hasattr(_RESERVED, name)
                or re.match("input$|step", name)
            ):
                name = f"layer_{name}"
            while name in self.names.values():
                name += "_"
            self.names[path] = name
        return self.names[path]

    def _argument(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return self.results[value]
        if isinstance(value, tuple | slice):
            parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
            return {"slice" if isinstance(value, slice) else "tuple": [*map(self._argument, parts)]}
        if isinstance(value, list):
            return [*map(self._argument, value)]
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
            self.results[node] = {"value": (name := self._name(node.target))}
            tensor = self.tensors[name] = operator.attrgetter(node.target)(self.model)
            kind = str(tensor.dtype).removeprefix("torch.")
            self.graph["tensors"][name] = {
                "shape": list(tensor.shape),
                "type": kind,
                "learnt": isinstance(tensor, nn.Parameter),
            }
        elif node.op == "call_module" and type(self.model.get_submodule(node.target)) is nn.Identity:
            self.results[node] = self._argument(node.args[0])
        else:
            is_shape = node.target is getattr and node.args[1] == "shape"
            step: dict[str, Any] = {"function": "shape"} if is_shape else self._callee(node)
            step |= {"arguments": self._argument(list(node.args[:1] if is_shape else node.args))}
            if node.kwargs:
                step["options"] = {key: self._argument(value) for key, value in node.kwargs.items()}
            self.results[node] = {"value": f"step{len(self.graph['steps'])}"}
            self.graph["steps"].append({"result": self.results[node]["value"], **step})

    def _callee(self, node: Any) -> dict[str, Any]:
        if node.op != "call_module":
            if (
                name := f"Tensor.{_ANY_LAYOUT.get(node.target, node.target)}"
                if node.op == "call_method"
                else _NAMES.get(node.target)
            ) not in FUNCTIONS:
                raise Inexpressible(f"it calls {getattr(node.target, '__name__', node.target)}")
            return {"function": name}
        layer, name = self.model.get_submodule(node.target), self._name(node.target)
        if getattr(nn, type(layer).__name__, None) is not type(layer):
            raise Inexpressible(f"it has a layer of type {type(layer).__name__}")
        self.graph["layers"][name] = {"type": type(layer).__name__, "arguments": _layer_arguments(layer)}
        self.tensors |= {f"{name}.{key}": value for key, value in layer.state_dict().items()}
        return {"layer": name}


def _layer_arguments(layer: nn.Module) -> dict[str, Any]:
    """What to pass to a layer's class to make it again. Defaults are left out."""
    arguments = {}
    for name, parameter in inspect.signature(type(layer)).parameters.items():
        if name in ("device", "dtype") or not hasattr(layer, name):
            continue
        value = getattr(layer, name)
        if name == "bias":
            value = value is not None or not getattr(layer, "affine", True)
        if isinstance(value, tuple) and len(set(value)) == 1 and isinstance(layer, nn.Conv2d):
            value = value[0]
        if not all(
            x is None or isinstance(x, int | float | str)
            for x in (value if isinstance(value, tuple | list) else [value])
        ):
            raise Inexpressible(f"its {type(layer).__name__} is made from more than plain values")
        if value != parameter.default:
            arguments[name] = tuple(value) if isinstance(value, tuple) else value
    return arguments


def names_in(argument: Any) -> Iterator[str]:
    """The values that an argument, or a whole step, reads."""
    if isinstance(argument, dict) and isinstance(argument.get("value"), str):
        yield argument["value"]
    elif isinstance(argument, dict | list):
        for part in argument.values() if isinstance(argument, dict) else argument:
            yield from names_in(part)


def last_uses(graph: Graph) -> dict[str, str]:
    """For each value but the output, the step after which it is dead."""
    return {name: step["result"] for step in graph["steps"] for name in names_in(step) if name != graph["output"]}


def _evaluated(argument: Any, values: dict[str, Any]) -> Any:
    if isinstance(argument, list):
        return [_evaluated(part, values) for part in argument]
    if not isinstance(argument, dict):
        return argument
    ((kind, content),) = argument.items()
    if kind in ("tuple", "slice"):
        return tuple(_evaluated(content, values)) if kind == "tuple" else slice(*_evaluated(content, values))
    return values[content] if kind == "value" else Ellipsis


class GraphNetwork(nn.Module):
    """Runs a graph. It has the same layers and tensor names as the standalone source."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._steps, self._output = graph["steps"], graph["output"]
        for name, about in graph["tensors"].items():
            tensor = torch.zeros(about["shape"], dtype=getattr(torch, about["type"]))
            self.register_parameter(name, nn.Parameter(tensor)) if about["learnt"] else self.register_buffer(
                name, tensor
            )
        for name, layer in graph["layers"].items():
            if not issubclass(kind := getattr(nn, layer["type"]), nn.Module):
                raise TypeError(f"{layer['type']} is not a layer")
            arguments = {key: tuple(x) if isinstance(x, list) else x for key, x in layer["arguments"].items()}
            self.add_module(name, kind(**arguments))
        self._dying: dict[str, list[str]] = {}
        for name, result in last_uses(graph).items():
            self._dying.setdefault(result, []).append(name)

    def forward(self, x: Tensor) -> Tensor:
        values: dict[str, Any] = {"input": x, **self._buffers, **self._parameters}
        for step in self._steps:
            call: Any = self._modules[step["layer"]] if "layer" in step else FUNCTIONS[step["function"]].call
            options = {key: _evaluated(value, values) for key, value in step.get("options", {}).items()}
            values[step["result"]] = call(*_evaluated(step["arguments"], values), **options)
            for name in self._dying.get(step["result"], ()):
                del values[name]
        return values[self._output]


_RESERVED = nn.Module()
