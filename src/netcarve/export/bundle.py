"""The model folder."""

import runpy
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from netcarve.data.pictures import RESIZE
from netcarve.errors import InputError, NetcarveError
from netcarve.export import graph as graphs
from netcarve.export.source import write_source
from netcarve.files import read_json, reading, write_bytes, write_json

FORMAT = 1


class _Normalised(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.network((x - self.mean) / self.std)
        return outputs[0] if isinstance(outputs, tuple | list) else outputs


def export(
    folder: Path,
    network: nn.Module,
    mean: Sequence[float],
    std: Sequence[float],
    classes: Sequence[str],
    examples: Tensor,
) -> None:
    """Write `network`, which moves to the CPU, and check what was written on `examples` (floats in 0..1)."""
    model = _Normalised(network.cpu(), mean, std).eval()
    for parameter in model.parameters():  # the layout that the copies will have, so that they round alike
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    graph, tensors = graphs.describe(model)
    shape = list(examples.shape[1:])
    write_bytes(folder / "model.safetensors", safetensors.torch.save(tensors, {"netcarve_format": str(FORMAT)}))
    write_bytes(folder / "model.py", write_source(graph, shape, len(classes)).encode())
    write_json(folder / "graph.json", graph)
    write_json(folder / "model.json", {"format": FORMAT, "classes": classes, "input_shape": shape, "resize": RESIZE})

    copies = {"model.py": runpy.run_path(str(folder / "model.py"))["load"](), "graph.json": load_model(folder)}
    with torch.no_grad():
        for name, copy in copies.items():
            for batch in (examples, examples[:1]):
                if not torch.allclose(found := copy(batch), expected := model(batch), rtol=1e-3, atol=1e-4):
                    raise NetcarveError(
                        f"The exported {folder / name} differs from the trained network by "
                        f"{(found - expected).abs().max():.2g}. Do not use it. The checkpoints are intact."
                    )


def load_model(folder: Path) -> nn.Module:
    """The trained network in eval mode. It takes N x C x H x W floats in 0..1."""
    graph, weights = read_json(folder / "graph.json", graphs.FORMAT), folder / "model.safetensors"
    with reading(folder / "graph.json"), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        model = graphs.GraphNetwork(graph).float()
    try:
        model.load_state_dict(safetensors.torch.load(weights.read_bytes()))
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{weights} cannot be loaded ({reason}). Restore it from a copy.") from error
    return model.eval()
