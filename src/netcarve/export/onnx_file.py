"""The model as one ONNX file, with the script that runs it."""

import io
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.errors import InputError, NetcarveError
from netcarve.files import write_bytes
from netcarve.outputs import class_scores
from netcarve.storage.schemas import MODEL

OPSET = 17  # ONNX Runtime has read it since 1.13
INPUT, OUTPUT = "pictures", "scores"
_TOLERANCE = 1e-3  # of the largest score


class _Scores(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return class_scores(self.network(x))


def to_onnx(network: nn.Module, input_shape: Sequence[int]) -> bytes:
    """For any batch size. It leaves the network in eval mode."""
    file, axes = io.BytesIO(), {name: {0: "batch"} for name in (INPUT, OUTPUT)}
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            # The tracing exporter takes milliseconds where the newer one takes seconds, and a profile needs hundreds.
            torch.onnx.export(
                *(_Scores(network).eval(), (torch.zeros(2, *input_shape),), file),  # type: ignore[arg-type]
                dynamo=False,
                opset_version=OPSET,
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_axes=axes,
            )
    except Exception as error:  # it runs the user's code, and fails in many ways
        reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise InputError(f"The network has no ONNX form ({reason}). Replace that layer, or deploy model.py.") from error
    return _mended(file.getvalue())


def _mended(model: bytes) -> bytes:
    """The exporter passes on the negative axes of `movedim`, which ONNX does not allow."""
    import onnx  # slow to import

    proto = onnx.load_from_string(model)
    for order in (a.ints for node in proto.graph.node for a in node.attribute if a.name == "perm"):
        order[:] = [axis % len(order) for axis in order]
    return proto.SerializeToString()


def with_metadata(model: bytes, about: Mapping[str, Any]) -> bytes:
    """Each value is JSON."""
    import onnx

    proto = onnx.load_from_string(model)
    onnx.helper.set_model_props(
        proto, {key: json.dumps(value) for key, value in {**about, "format": MODEL.format}.items()}
    )
    return proto.SerializeToString()


def scores_of(model: bytes, threads: int = 1) -> Any:
    """A function from an array of pictures to one of scores."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = threads, 4, False
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {INPUT: np.ascontiguousarray(x)})[0]


@torch.no_grad()
def difference(model: bytes, network: nn.Module, examples: Tensor) -> float:
    """The largest, at the batch sizes one and three, as a share of the largest score."""
    try:
        run = scores_of(model)
        pairs = [
            (run(x.numpy()), network(x).numpy()) for x in (examples[:1], examples[torch.arange(3) % len(examples)])
        ]
        return max(float(np.abs(found - wanted).max() / max(np.abs(wanted).max(), 1)) for found, wanted in pairs)
    except Exception as error:  # ONNX Runtime's errors share no class
        reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise InputError(f"ONNX Runtime cannot run the network ({reason}). Deploy model.py instead.") from error


def export_onnx(folder: Path, network: nn.Module, examples: Tensor, about: Mapping[str, Any]) -> dict[str, Any]:
    """Writes model.onnx and predict.py, unless the file would give other scores than `network` does."""
    model = with_metadata(to_onnx(network, examples.shape[1:]), about)
    if not (found := difference(model, network, examples)) <= _TOLERANCE:
        raise NetcarveError(
            f"As ONNX, the network's scores differ from PyTorch's by {found:.2g}, so no file was written. "
            "Deploy model.py instead."
        )
    write_bytes(folder / "model.onnx", model)
    write_bytes(folder / "predict.py", Path(__file__).with_name("predict.py").read_bytes())
    return {"file": "model.onnx", "bytes": len(model), "difference": float(f"{found:.2g}")}
