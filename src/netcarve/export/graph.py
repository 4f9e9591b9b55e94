"""A network as data: its layers and the steps that join them.

Both the standalone source and netcarve's own reader work from this, so a stored model is opened without
running any of its files, and without the code of the space that it came from.

An argument is a plain value, a list of arguments, or {"value": NAME}, {"tuple": [...]}, {"slice": [...]} or
{"ellipsis": true}.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.export.functions import FUNCTIONS

Graph = dict[str, Any]


def _names_in(argument: Any) -> Iterator[str]:
    """Yield the names of the values that an argument, or a whole step, reads."""
    if isinstance(argument, dict) and isinstance(argument.get("value"), str):
        yield argument["value"]
    elif isinstance(argument, dict):
        yield from _names_in(list(argument.values()))
    elif isinstance(argument, list):
        for part in argument:
            yield from _names_in(part)


def last_uses(graph: Graph) -> dict[str, str]:
    """Map each value but the output to the step after which it is dead."""
    return {name: step["result"] for step in graph["steps"] for name in _names_in(step) if name != graph["output"]}


def _evaluate(argument: Any, values: dict[str, Any]) -> Any:
    if isinstance(argument, list):
        return [_evaluate(part, values) for part in argument]
    if not isinstance(argument, dict):
        return argument
    if "value" in argument:
        return values[argument["value"]]
    if "tuple" in argument:
        return tuple(_evaluate(argument["tuple"], values))
    if "slice" in argument:
        return slice(*_evaluate(argument["slice"], values))
    return Ellipsis


class GraphNetwork(nn.Module):
    """Runs a graph. It has the same layers and tensor names as the standalone source."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._steps = graph["steps"]
        self._output = graph["output"]
        for name, entry in graph["tensors"].items():
            tensor = torch.zeros(entry["shape"], dtype=getattr(torch, entry["type"]))
            if entry["learnt"]:
                self.register_parameter(name, nn.Parameter(tensor))
            else:
                self.register_buffer(name, tensor)
        for name, layer in graph["layers"].items():
            layer_class = getattr(nn, layer["type"])
            if not issubclass(layer_class, nn.Module):
                raise TypeError(f"{layer['type']} is not a layer")
            arguments = {key: tuple(x) if isinstance(x, list) else x for key, x in layer["arguments"].items()}
            self.add_module(name, layer_class(**arguments))
        self._freed_after: dict[str, list[str]] = {}
        for name, result in last_uses(graph).items():
            self._freed_after.setdefault(result, []).append(name)

    def forward(self, x: Tensor) -> Tensor:
        values: dict[str, Any] = {"input": x, **self._buffers, **self._parameters}
        for step in self._steps:
            call: Any = self._modules[step["layer"]] if "layer" in step else FUNCTIONS[step["function"]].call
            options = {key: _evaluate(value, values) for key, value in step.get("options", {}).items()}
            values[step["result"]] = call(*_evaluate(step["arguments"], values), **options)
            for name in self._freed_after.get(step["result"], ()):
                del values[name]
        return values[self._output]
