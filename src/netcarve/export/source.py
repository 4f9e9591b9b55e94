"""Writes a graph as Python. No text of the user's goes into it: class names stay in model.json."""

from collections.abc import Sequence
from typing import Any

from netcarve.export.functions import FUNCTIONS
from netcarve.export.graph import Graph, last_uses

_TEMPLATE = '''"""An image classifier found and trained by netcarve. It needs only torch and safetensors.

    from model import load
    scores = load()(pictures)  # N x {shape} floats in 0..1  ->  N x {classes} class scores

model.json has the class names, in order, and says how to resize a picture.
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


def _spelled(argument: Any, variables: dict[str, str], index: bool = False) -> str:
    """With `index`, as it stands between square brackets."""
    if isinstance(argument, list):
        return f"[{', '.join(_spelled(part, variables) for part in argument)}]"
    if not isinstance(argument, dict):
        return repr(argument)
    ((kind, content),) = argument.items()
    if kind == "tuple":
        items = ", ".join(_spelled(part, variables, index) for part in content) + "," * (len(content) == 1)
        return items if index and items else f"({items})"
    if kind == "slice":
        return ":".join("" if part is None else _spelled(part, variables) for part in content).removesuffix(":")
    return variables.get(content, f"self.{content}") if kind == "value" else "..."


def _call(step: dict[str, Any], variables: dict[str, str]) -> str:
    parts = [_spelled(argument, variables, step.get("function") == "getitem") for argument in step["arguments"]]
    parts += [f"{key}={_spelled(value, variables)}" for key, value in step.get("options", {}).items()]
    spelling = f"self.{step['layer']}({{all}})" if "layer" in step else FUNCTIONS[step["function"]].spelling
    return spelling.format(*parts[:1], rest=", ".join(parts[1:]), all=", ".join(parts))


def write_source(graph: Graph, input_shape: Sequence[int], classes: int) -> str:
    layers = []
    for name, about in graph["tensors"].items():
        blank = f"torch.zeros({about['shape']}" + f", dtype=torch.{about['type']}" * (about["type"] != "float32") + ")"
        layers.append(
            f"self.{name} = nn.Parameter({blank})" if about["learnt"] else f'self.register_buffer("{name}", {blank})'
        )
    for name, layer in graph["layers"].items():
        arguments = ", ".join(f"{key}={value!r}" for key, value in layer["arguments"].items())
        layers.append(f"self.{name} = nn.{layer['type']}({arguments})")

    # A variable is used again once its value is dead, so a plain chain reads as x = layer(x).
    last_use, variables, steps = last_uses(graph), {"input": "x"}, []
    for step in graph["steps"]:
        call = _call(step, variables)
        variables = {name: v for name, v in variables.items() if last_use.get(name) != step["result"]}
        names = ("x", "y", *(f"y{index}" for index in range(2, len(variables) + 1)))
        variables[step["result"]] = result = next(name for name in names if name not in variables.values())
        steps.append(f"{result} = {call}")
    steps.append(f"return {variables[graph['output']]}")

    bodies = {"layers": layers, "steps": steps}
    return _TEMPLATE.format(
        shape=" x ".join(map(str, input_shape)),
        classes=classes,
        functional="from torch.nn import functional as F\n" * any("= F." in step for step in steps),
        **{key: "\n".join(8 * " " + line for line in lines) for key, lines in bodies.items()},
    )
