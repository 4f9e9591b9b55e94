"""The model folder."""

import logging
import runpy
import traceback
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from netcarve import storage
from netcarve.errors import InputError, NetcarveError
from netcarve.export import graph as graphs
from netcarve.export import program
from netcarve.export.source import write_source
from netcarve.files import reading, write_bytes
from netcarve.outputs import class_scores
from netcarve.storage.schemas import GRAPH, MODEL

log = logging.getLogger(__name__)


class _Normalised(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return class_scores(self.network((x - self.mean) / self.std))


def _prepared(network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> nn.Module:
    model = _Normalised(network.cpu(), mean, std).eval()
    for parameter in model.parameters():  # the layout that the copies will have, so that they round alike
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    return model


def as_shipped(network: nn.Module, channels: int) -> nn.Module:
    """With a normalisation, for measuring."""
    return _prepared(network, [0.5] * channels, [0.25] * channels)


def _difference(copy: nn.Module, model: nn.Module, examples: Tensor) -> float:
    """Zero if it is within rounding."""
    with torch.no_grad():
        for batch in (examples, examples[:1]):
            if not torch.allclose(
                found := copy(batch),
                expected := model(batch.clone(memory_format=torch.contiguous_format)),
                rtol=1e-3,
                atol=1e-4,
            ):
                return float((found - expected).abs().max())
    return 0.0


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".")


def _as_graph(model: nn.Module, examples: Tensor) -> tuple[graphs.Graph, dict[str, Tensor]]:
    try:
        graph, tensors = graphs.describe(model)
        if _difference(_built(graph, tensors), model, examples):
            raise graphs.Inexpressible("a trace of its code gives other outputs")
    except graphs.Inexpressible:
        raise
    except Exception as error:  # tracing runs the user's code on stand-ins, which fails in many ways
        inner = [
            f
            for f in traceback.extract_tb(error.__traceback__)
            if f.name == "forward" and "torch" not in Path(f.filename).parts
        ]
        where = f"{Path(inner[-1].filename).name}, line {inner[-1].lineno}" if inner else "it"
        raise graphs.Inexpressible(f"{where} cannot be traced: {_first_line(error)}") from error
    return graph, tensors


def _as_program(model: nn.Module, examples: Tensor, reason: Exception) -> bytes:
    try:
        return program.record(model, examples)
    except Exception as error:
        raise InputError(
            f"The network can be exported neither as code ({reason}) nor by torch.export ({_first_line(error)}). "
            "Keep its forward from branching on the values of tensors."
        ) from error


def require_exportable(network: nn.Module, examples: Tensor) -> None:
    model = _prepared(network, [0.0], [1.0])
    try:
        _as_graph(model, examples)
    except graphs.Inexpressible as reason:
        _as_program(model, examples, reason)


def export(
    folder: Path,
    network: nn.Module,
    mean: Sequence[float],
    std: Sequence[float],
    classes: Sequence[str],
    examples: Tensor,
    more: Mapping[str, Any] | None = None,
) -> None:
    """Write `network`, which moves to the CPU, and check what was written on `examples` (floats in 0..1).

    `more` goes into model.json.
    """
    model, shape = _prepared(network, mean, std), list(examples.shape[1:])
    about = {
        "classes": classes,
        "input_shape": shape,
        "resize": {"mode": "stretch"},
        "scores": "logits",
        "pretrained": None,
        **(more or {}),
        "form": "code",
    }
    try:
        graph, tensors = _as_graph(model, examples)
        write_bytes(
            folder / "model.safetensors", safetensors.torch.save(tensors, {"netcarve_format": str(MODEL.format)})
        )
        storage.write(folder / "graph.json", GRAPH, graph)
        source = write_source(graph, shape, len(classes))
    except graphs.Inexpressible as reason:
        write_bytes(folder / "model.pt2", _as_program(model, examples, reason))
        log.warning("The model is a torch.export program, not standalone code, because %s.", reason)
        source, about["form"] = (
            program.SOURCE.format(shape=" x ".join(map(str, shape)), classes=len(classes)),
            "program",
        )
    write_bytes(folder / "model.py", source.encode())
    storage.write(folder / "model.json", MODEL, about)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        copies = {folder / "model.py": runpy.run_path(str(folder / "model.py"))["load"](), folder: load_model(folder)}
    for place, copy in copies.items():
        if difference := _difference(copy, model, examples):
            raise NetcarveError(
                f"The exported {place} differs from the trained network by {difference:.2g}. Do not use it. "
                "The checkpoints are intact."
            )


def _built(graph: graphs.Graph, tensors: dict[str, Tensor] | None = None) -> nn.Module:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        model = graphs.GraphNetwork(graph).float().eval()
    if tensors is not None:
        model.load_state_dict(tensors)
    return model


def load_model(folder: Path) -> nn.Module:
    """The trained network in eval mode. It takes N x C x H x W floats in 0..1."""
    if storage.read(folder / "model.json", MODEL)["form"] == "program":
        return program.Program(folder / "model.pt2").eval()
    graph, weights = storage.read(folder / "graph.json", GRAPH), folder / "model.safetensors"
    with reading(folder / "graph.json"):
        model = _built(graph)
    try:
        model.load_state_dict(safetensors.torch.load(weights.read_bytes()))
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"{weights} cannot be loaded ({_first_line(error)}). Restore it from a copy.") from error
    return model
