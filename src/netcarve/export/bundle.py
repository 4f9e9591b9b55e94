"""Writes and reads the model folder: the weights, the graph, standalone source and model.json."""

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
from netcarve.errors import InputError, NetcarveError, short_cause
from netcarve.export import program
from netcarve.export.graph import Graph, GraphNetwork
from netcarve.export.source import write_source
from netcarve.export.tracing import Inexpressible, trace_graph
from netcarve.files import checksum, read_intact, reading, write_bytes
from netcarve.outputs import class_scores
from netcarve.storage.schemas import GRAPH, MODEL

log = logging.getLogger(__name__)
Units = tuple[Sequence[float], Sequence[float]]  # the mean and the deviation of a regression's numbers
_PLAIN_MODEL = {"resize": {"mode": "stretch"}, "scores": "logits", "pretrained": None}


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


class _InOwnUnits(_Normalised):
    """For a network that has learnt its numbers standardised."""

    divisor: Tensor
    offset: Tensor

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float], units: Units) -> None:
        super().__init__(network, mean, std)
        self.register_buffer("divisor", 1 / torch.tensor(units[1]))
        self.register_buffer("offset", -torch.tensor(units[0]))

    def forward(self, x: Tensor) -> Tensor:
        # Unlike a product and a sum, these two operations stay in floats when the model is quantised.
        return super().forward(x) / self.divisor - self.offset


def with_normalisation(
    network: nn.Module, mean: Sequence[float], std: Sequence[float], units: Units | None = None
) -> nn.Module:
    """Move a network to the CPU, and return a model in eval mode that takes pictures in 0..1."""
    model = _InOwnUnits(network.cpu(), mean, std, units) if units else _Normalised(network.cpu(), mean, std)
    model.eval()
    for parameter in model.parameters():  # give it the exported copies' layout, so that it rounds as they do
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    return model


def as_shipped(network: nn.Module, channels: int) -> nn.Module:
    """Put a stand-in normalisation before the network, so that it takes as long as its export will."""
    return with_normalisation(network, [0.5] * channels, [0.25] * channels)


@torch.no_grad()
def _difference(copy: nn.Module, model: nn.Module, examples: Tensor) -> float:
    """Return the largest difference between the outputs, or zero if that is within rounding."""
    for batch in (examples, examples[:1]):
        actual = copy(batch)
        expected = model(batch.clone(memory_format=torch.contiguous_format))
        if not torch.allclose(actual, expected, rtol=1e-3, atol=1e-4):
            return float((actual - expected).abs().max())
    return 0.0


def _as_graph(model: nn.Module, examples: Tensor) -> tuple[Graph, dict[str, Tensor]]:
    try:
        graph, tensors = trace_graph(model)
        copy = _build(graph)
        copy.load_state_dict(tensors)
        if _difference(copy, model, examples):
            raise Inexpressible("a trace of its code gives other outputs")
    except Inexpressible:
        raise
    except Exception as error:  # tracing runs the user's code on stand-ins, which fails in many ways
        raise Inexpressible(f"{_failing_line(error)} cannot be traced: {short_cause(error)}") from error
    return graph, tensors


def _failing_line(error: Exception) -> str:
    """Name the innermost line of a `forward` that is not PyTorch's own."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if frame.name == "forward" and "torch" not in path.parts:
            return f"{path.name}, line {frame.lineno}"
    return "it"


def _as_program(model: nn.Module, examples: Tensor, reason: Exception) -> bytes:
    try:
        return program.record(model, examples)
    except Exception as error:
        raise InputError(
            f"The network can be exported neither as code ({reason}) nor by torch.export ({short_cause(error)}). "
            "Keep its forward from branching on the values of tensors."
        ) from error


def require_exportable(network: nn.Module, examples: Tensor) -> None:
    """Raise InputError if `export` would fail on this network."""
    model = with_normalisation(network, [0.0], [1.0])
    try:
        _as_graph(model, examples)
    except Inexpressible as reason:
        _as_program(model, examples, reason)


def export(
    folder: Path,
    network: nn.Module,
    mean: Sequence[float],
    std: Sequence[float],
    classes: Sequence[str],
    examples: Tensor,
    more: Mapping[str, Any] | None = None,
    units: Units | None = None,
) -> None:
    """Write `network`, which moves to the CPU, and check what was written on `examples` (floats in 0..1).

    `more` goes into model.json.
    """
    model = with_normalisation(network, mean, std, units)
    shape = list(examples.shape[1:])
    try:
        graph, tensors = _as_graph(model, examples)
        weights = safetensors.torch.save(tensors, {"netcarve_format": str(MODEL.format)})
        write_bytes(folder / "model.safetensors", weights)
        storage.write(folder / "graph.json", GRAPH, graph)
        form = "code"
        source = write_source(graph, shape, len(classes))
    except Inexpressible as reason:
        weights = _as_program(model, examples, reason)
        write_bytes(folder / "model.pt2", weights)
        log.warning("The model is a torch.export program, not standalone code, because %s.", reason)
        form = "program"
        source = program.SOURCE.format(shape=" x ".join(map(str, shape)), classes=len(classes))
    write_bytes(folder / "model.py", source.encode())
    description = {"classes": classes, "input_shape": shape, **_PLAIN_MODEL, **(more or {}), "form": form}
    storage.write(folder / "model.json", MODEL, description | {"weights_sha256": checksum(weights)})
    _check_copies(folder, model, examples)


def _check_copies(folder: Path, model: nn.Module, examples: Tensor) -> None:
    """Load the folder as its user will and as netcarve does, and compare both with the trained model."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        copies = {folder / "model.py": runpy.run_path(str(folder / "model.py"))["load"](), folder: load_model(folder)}
    for place, copy in copies.items():
        if difference := _difference(copy, model, examples):
            raise NetcarveError(
                f"The exported {place} differs from the trained network by {difference:.2g}. Do not use it. "
                "The checkpoints are intact."
            )


def _build(graph: Graph) -> nn.Module:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        return GraphNetwork(graph).float().eval()


def load_model(folder: Path) -> nn.Module:
    """Return the trained network in eval mode. It takes N x C x H x W floats in 0..1."""
    description = storage.read(folder / "model.json", MODEL)
    expected = description.get("weights_sha256")
    is_program = description["form"] == "program"
    path = folder / ("model.pt2" if is_program else "model.safetensors")
    content = read_intact(path, expected)
    model = program.Program(path).eval() if is_program else _load_graph(folder / "graph.json", path, content)
    if expected is None:
        _require_finite(model, path)
    return model


def _load_graph(graph_path: Path, weights_path: Path, weights: bytes) -> nn.Module:
    graph = storage.read(graph_path, GRAPH)
    try:
        with reading(graph_path):
            model = _build(graph)
    except RuntimeError as error:  # as PyTorch refuses a layer's size
        raise InputError(f"{graph_path} is damaged ({short_cause(error)}). Restore it from a copy.") from error
    try:
        model.load_state_dict(safetensors.torch.load(weights))
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"{weights_path} cannot be loaded ({short_cause(error)}). Restore it from a copy.") from error
    return model


def _require_finite(model: nn.Module, path: Path) -> None:
    """Refuse NaN anywhere, and infinity in what was learnt. A constant, such as a mask, may be infinite."""
    parameters = dict(model.named_parameters())
    for name, tensor in model.state_dict().items():
        is_learnt = name in parameters or "running_" in name
        if tensor.isnan().any() or (is_learnt and tensor.isinf().any()):
            raise InputError(f"{path} is damaged: its tensor {name} is not finite. Restore it from a copy.")
