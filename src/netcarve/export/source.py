"""Writes a graph as Python. No text of the user's goes into it: class names stay in model.json."""

from collections.abc import Iterator, Sequence
from typing import Any

from netcarve.export.functions import FUNCTIONS
from netcarve.export.graph import Graph, last_uses

_INDENT = 8 * " "
_TEMPLATE = '''"""An image model found and trained by netcarve. It needs only torch and safetensors.

    from model import load
    scores = load()(pictures)  # N x {shape} floats in 0..1  ->  N x {classes} scores

model.json names the scores, in order, and says how to resize a picture.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
{functional}
FORMAT = 1


class Network(nn.Module):
    def __init__(self):
        super().__init__()
{layers}

    def forward(self, x):
{steps}


def load(device="cpu"):
    """The trained network, in eval mode."""
    network = Network()
    network.load_state_dict(load_file(Path(__file__).with_name("model.safetensors")))
    return network.to(device).eval()
'''


def write_source(graph: Graph, input_shape: Sequence[int], classes: int) -> str:
    """Return the text of model.py."""
    steps = _forward_lines(graph)
    uses_functional = any("= F." in step for step in steps)
    return _TEMPLATE.format(
        shape=" x ".join(map(str, input_shape)),
        classes=classes,
        functional="from torch.nn import functional as F\n" if uses_functional else "",
        layers="\n".join(_INDENT + line for line in _init_lines(graph)),
        steps="\n".join(_INDENT + line for line in steps),
    )


def _init_lines(graph: Graph) -> Iterator[str]:
    for name, tensor in graph["tensors"].items():
        dtype = "" if tensor["type"] == "float32" else f", dtype=torch.{tensor['type']}"
        zeros = f"torch.zeros({tensor['shape']}{dtype})"
        yield f"self.{name} = nn.Parameter({zeros})" if tensor["learnt"] else f'self.register_buffer("{name}", {zeros})'
    for name, layer in graph["layers"].items():
        arguments = ", ".join(f"{key}={value!r}" for key, value in layer["arguments"].items())
        yield f"self.{name} = nn.{layer['type']}({arguments})"


def _forward_lines(graph: Graph) -> list[str]:
    """Return the body of `forward`. Dead values give up their variables, so a plain chain reads as x = layer(x)."""
    last_use = last_uses(graph)
    variables = {"input": "x"}  # of the values that are live
    lines = []
    for step in graph["steps"]:
        call = _format_call(step, variables)
        variables = {value: name for value, name in variables.items() if last_use.get(value) != step["result"]}
        names = ("x", "y", *(f"y{index}" for index in range(2, len(variables) + 1)))
        free_name = next(name for name in names if name not in variables.values())
        variables[step["result"]] = free_name
        lines.append(f"{free_name} = {call}")
    return [*lines, f"return {variables[graph['output']]}"]


def _format_call(step: dict[str, Any], variables: dict[str, str]) -> str:
    is_index = step.get("function") == "getitem"
    parts = [_format_argument(argument, variables, is_index) for argument in step["arguments"]]
    parts += [f"{key}={_format_argument(value, variables)}" for key, value in step.get("options", {}).items()]
    template = f"self.{step['layer']}({{all}})" if "layer" in step else FUNCTIONS[step["function"]].template
    return template.format(*parts[:1], rest=", ".join(parts[1:]), all=", ".join(parts))


def _format_argument(argument: Any, variables: dict[str, str], is_index: bool = False) -> str:
    """Write an argument as Python. An index stands between square brackets, so its tuple needs no round ones."""
    if isinstance(argument, list):
        return f"[{', '.join(_format_argument(part, variables) for part in argument)}]"
    if not isinstance(argument, dict):
        return repr(argument)
    if "value" in argument:
        return variables.get(argument["value"], f"self.{argument['value']}")
    if "tuple" in argument:
        items = ", ".join(_format_argument(part, variables, is_index) for part in argument["tuple"])
        if len(argument["tuple"]) == 1:
            items += ","
        return items if is_index and items else f"({items})"
    if "slice" in argument:
        bounds = ("" if part is None else _format_argument(part, variables) for part in argument["slice"])
        return ":".join(bounds).removesuffix(":")
    return "..."
