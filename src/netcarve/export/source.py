"""Writes a graph as Python. No text of the user's goes into it: class names stay in model.json."""

from collections.abc import Sequence

from netcarve.export.graph import FUNCTIONS, Graph

_TEMPLATE = '''"""An image classifier found and trained by netcarve. It needs only torch and safetensors.

    from model import load
    scores = load()(pictures)  # N x {shape} floats in 0..1  ->  N x {classes} class scores

model.json has the class names, in order, and says how to resize a picture.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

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
    layers = [f'self.register_buffer("{name}", torch.zeros({shape}))' for name, shape in graph["tensors"].items()]
    for name, layer in graph["layers"].items():
        arguments = ", ".join(f"{key}={value!r}" for key, value in layer["arguments"].items())
        layers.append(f"self.{name} = nn.{layer['type']}({arguments})")

    # A variable is used again once its value is dead, so a plain chain reads as x = layer(x).
    last_use = {name: step["result"] for step in graph["steps"] for name in step["inputs"]}
    variables, steps = {"input": "x"}, []
    for step in graph["steps"]:
        inputs = [variables.get(name, f"self.{name}") for name in step["inputs"]]
        variables = {name: v for name, v in variables.items() if last_use.get(name) != step["result"]}
        names = ("x", "y", *(f"y{index}" for index in range(2, len(variables) + 1)))
        variables[step["result"]] = result = next(name for name in names if name not in variables.values())
        call = f"self.{step['layer']}({', '.join(inputs)})" if "layer" in step else None
        steps.append(f"{result} = {call or FUNCTIONS[step['function']][1].format(*inputs)}")
    steps.append(f"return {variables[graph['output']]}")

    bodies = {"layers": layers, "steps": steps}
    return _TEMPLATE.format(
        shape=" x ".join(map(str, input_shape)),
        classes=classes,
        **{key: "\n".join(8 * " " + line for line in lines) for key, lines in bodies.items()},
    )
