"""A network as data: its layers and the steps that join them.

Both the standalone source and netcarve's own reader work from this, so a stored model is opened without
running any of its files, and without the code of the space that it came from.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from netcarve.errors import InputError

FORMAT = 1
# What a step may call, and how the source spells it.
FUNCTIONS: dict[str, tuple[Callable[..., Any], str]] = {
    "add": (operator.add, "{} + {}"),
    "subtract": (operator.sub, "{} - {}"),
    "divide": (operator.truediv, "{} / {}"),
}
Graph = dict[str, Any]


def describe(model: nn.Module) -> tuple[Graph, dict[str, Tensor]]:
    """A model's graph, and its tensors under the graph's names."""
    graph: Graph = {"format": FORMAT, "layers": {}, "tensors": {}, "steps": []}
    tensors: dict[str, Tensor] = {}
    results: dict[Any, str] = {}
    functions = {function: name for name, (function, _) in FUNCTIONS.items()}
    for node in fx.Tracer().trace(model).nodes:
        name = str(node.target).removeprefix("network.").replace(".", "_")
        inputs = [results.get(argument, "") for argument in node.args]
        if node.op == "placeholder":
            results[node] = "input"
        elif node.op == "output":
            graph["output"] = inputs[0]
        elif node.op == "get_attr":
            tensors[name] = operator.attrgetter(node.target)(model)
            graph["tensors"][name], results[node] = list(tensors[name].shape), name
        elif node.op == "call_module" and isinstance(model.get_submodule(node.target), nn.Identity):
            results[node] = inputs[0]
        else:
            results[node] = f"step{len(graph['steps'])}"
            if node.op == "call_module":
                layer = model.get_submodule(node.target)
                graph["layers"][name] = {"type": type(layer).__name__, "arguments": _arguments(layer)}
                tensors |= {f"{name}.{key}": value for key, value in layer.state_dict().items()}
                graph["steps"].append({"result": results[node], "layer": name, "inputs": inputs})
            elif node.target in functions and all(inputs):
                graph["steps"].append({"result": results[node], "function": functions[node.target], "inputs": inputs})
            else:
                raise InputError(f"The network uses {node.target}, which cannot be exported.")
    return graph, {name: x.detach().cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}


def _arguments(layer: nn.Module) -> dict[str, Any]:
    """What to pass to a layer's class to make it again. Defaults are left out."""
    arguments = {}
    for name, parameter in inspect.signature(type(layer)).parameters.items():
        if name in ("device", "dtype") or not hasattr(layer, name):
            continue
        value = getattr(layer, name)
        if name == "bias":
            value = value is not None
        if isinstance(value, tuple) and len(set(value)) == 1 and isinstance(layer, nn.Conv2d):
            value = value[0]
        if value != parameter.default:
            arguments[name] = value
    return arguments


class GraphNetwork(nn.Module):
    """Runs a graph. It has the same layers and tensor names as the standalone source."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.steps, self.output = graph["steps"], graph["output"]
        for name, shape in graph["tensors"].items():
            self.register_buffer(name, torch.zeros(shape))
        for name, layer in graph["layers"].items():
            if not issubclass(kind := getattr(nn, layer["type"]), nn.Module):
                raise TypeError(f"{layer['type']} is not a layer")
            self.add_module(name, kind(**layer["arguments"]))
        self._last_use = {name: step["result"] for step in self.steps for name in step["inputs"]}

    def forward(self, x: Tensor) -> Tensor:
        values: dict[str, Any] = {"input": x, **self._buffers}
        for step in self.steps:
            call = self.get_submodule(step["layer"]) if "layer" in step else FUNCTIONS[step["function"]][0]
            values[step["result"]] = call(*(values[name] for name in step["inputs"]))
            for name in step["inputs"]:
                if self._last_use[name] == step["result"]:
                    values.pop(name, None)
        return values[self.output]
