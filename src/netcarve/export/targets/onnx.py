"""The model as one ONNX file, with the script that runs it."""

import functools
import io
import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.errors import InputError, short_cause
from netcarve.export.targets.base import ModelFunction, Target, TimedCall, random_pictures
from netcarve.outputs import class_scores
from netcarve.storage.schemas import MODEL

OPSET = 17  # ONNX Runtime has read it since 1.13
INPUT = "pictures"
OUTPUT = "scores"
FEATURES = "features"  # a second output, of a model that tells unknown pictures
_NEWER_OPSET = 18  # the lowest that the exporter based on torch.export writes
_NAMES: dict[str, Any] = {"input_names": [INPUT], "output_names": [OUTPUT]}


class Onnx(Target):
    name = "onnx"
    file = "model.onnx"
    title = "ONNX"
    runtime = "ONNX Runtime"
    scripts: ClassVar[tuple[Path, ...]] = (Path(__file__).parent.with_name("predict.py"),)

    def write(self, network: nn.Module, input_shape: Sequence[int]) -> bytes:
        content = to_onnx(network, input_shape)
        return with_metadata(content, self.metadata) if self.metadata else content

    def load(self, content: bytes, threads: int) -> ModelFunction:
        session = open_session(content, threads, keep_memory=False)
        return lambda x: torch.from_numpy(session.run(None, as_feed(x))[0])

    def timed_file(self, content: bytes, input_shape: Sequence[int], threads: int) -> TimedCall:
        """Leave out the conversions to and from tensors, which a deployed model does not pay for."""
        session = open_session(content, threads, keep_memory=True)
        feed = {INPUT: random_pictures(1, input_shape).numpy()}
        return lambda: session.run(None, feed)


def as_feed(x: Tensor) -> dict[str, np.ndarray]:
    """Return a batch of pictures as the input that an ONNX Runtime session takes."""
    return {INPUT: np.ascontiguousarray(x.numpy())}


def open_session(content: bytes, threads: int, keep_memory: bool) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4  # only what is fatal
    options.enable_cpu_mem_arena = keep_memory
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


class _Scores(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return class_scores(self.network(x))


def to_onnx(network: nn.Module, input_shape: Sequence[int]) -> bytes:
    """Convert a network for any batch size, and leave it in eval mode."""
    export = _by_tracing if _can_trace() else _by_torch_export
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            content = export(_Scores(network).eval(), torch.zeros(2, *input_shape))
    except Exception as error:  # it runs the user's code, and fails in many ways
        raise InputError(
            f"The network has no ONNX form ({short_cause(error)}). Replace that layer, or deploy model.py."
        ) from error
    return _without_negative_axes(content)


def _by_tracing(network: nn.Module, example: Tensor) -> bytes:
    """Use the deprecated exporter. It takes milliseconds where the newer takes seconds, and a run exports dozens."""
    file: Any = io.BytesIO()
    axes = {INPUT: {0: "batch"}, OUTPUT: {0: "batch"}}
    torch.onnx.export(network, (example,), file, dynamo=False, opset_version=OPSET, dynamic_axes=axes, **_NAMES)
    return file.getvalue()


@functools.cache
def _can_trace() -> bool:
    """Return whether this PyTorch still has the tracing exporter."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return bool(_by_tracing(nn.ReLU(), torch.zeros(2, 1)))
    except Exception:  # nobody knows yet how its absence will show
        return False


def _by_torch_export(network: nn.Module, example: Tensor) -> bytes:
    logger = logging.getLogger("torch.onnx")  # it lists every optional library that is absent
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        shapes = ({0: torch.export.Dim("batch")},)
        program: Any = torch.onnx.export(
            network, (example,), opset_version=_NEWER_OPSET, dynamic_shapes=shapes, verbose=False, **_NAMES
        )
    finally:
        logger.setLevel(level)
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # they hold stack traces, with this machine's paths
    return model.SerializeToString()


def _without_negative_axes(content: bytes) -> bytes:
    """Rewrite the negative axes of `movedim`, which the exporter passes on and ONNX does not allow."""
    import onnx  # slow to import

    proto = onnx.load_from_string(content)
    for node in proto.graph.node:
        for attribute in node.attribute:
            if attribute.name == "perm":
                attribute.ints[:] = [axis % len(attribute.ints) for axis in attribute.ints]
    return proto.SerializeToString()


def with_metadata(content: bytes, metadata: Mapping[str, Any]) -> bytes:
    """Store each value in the file as JSON, beside the format number."""
    import onnx

    proto = onnx.load_from_string(content)
    fields = {**metadata, "format": MODEL.format}
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in fields.items()})
    _set_features_output(proto.graph, is_wanted=bool((metadata.get("decision") or {}).get("unknown")))
    return proto.SerializeToString()


def with_features(content: bytes) -> bytes:
    """Give the file a second output: what its last linear layer reads."""
    import onnx

    proto = onnx.load_from_string(content)
    _set_features_output(proto.graph, is_wanted=True)
    return proto.SerializeToString()


def _set_features_output(graph: Any, is_wanted: bool) -> None:
    import onnx

    if graph.output[-1].name == FEATURES:
        del graph.output[-1], graph.node[-1]
    if is_wanted:
        heads = [node for node in graph.node if node.op_type == "Gemm"]
        if not heads:
            raise InputError("--unknown needs a network that ends in a linear layer, and this one does not.")
        graph.node.append(onnx.helper.make_node("Identity", [heads[-1].input[0]], [FEATURES]))
        graph.output.append(onnx.helper.make_tensor_value_info(FEATURES, onnx.TensorProto.FLOAT, ["batch", None]))
