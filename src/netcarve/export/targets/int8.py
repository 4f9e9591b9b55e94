"""An ONNX model in 8-bit integers, calibrated on real pictures."""

import logging
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.errors import InputError, short_cause
from netcarve.export.targets.base import random_pictures
from netcarve.export.targets.onnx import Onnx, as_feed, to_onnx, with_metadata
from netcarve.export.targets.rounding import with_rounded_weights

# Sums, pools and activations are included so that the values stay integers from one convolution to the next.
_OPERATORS = ["Conv", "Gemm", "Add", "Mul", "Concat", "MaxPool", "AveragePool", "GlobalAveragePool"]
_OPERATORS += ["Relu", "Clip", "Sigmoid"]  # Clip is ReLU6
_BEARABLE_LOSS = 0.02  # of accuracy
_PICTURES_PER_RANGE = 2  # fewer clip too much, and more let outliers count
_EXTRA_OPTIONS = {
    # Despite its name, this takes the plain mean of a tensor's ranges. Their union would be mostly empty, for outliers.
    "CalibMovingAverage": True,
    # A mean range would clip the highest class scores, so a linear layer gives floats.
    "OpTypesToExcludeOutputQuantization": ["Gemm"],
}


class Int8(Onnx):
    name = "int8"
    file = "model.int8.onnx"
    quantised = True

    def write(self, network: nn.Module, input_shape: Sequence[int]) -> bytes:
        """Quantise all that can be. If that costs too much accuracy, try the convolutions alone."""
        assert self.calibration
        floats = to_onnx(network, input_shape)
        content = quantise(floats, self.calibration.batches)
        accuracy = self._accuracy(content)
        if accuracy < self._accuracy(floats) - _BEARABLE_LOSS:
            milder = quantise(floats, self.calibration.batches, ["Conv"])
            if self._accuracy(milder) > accuracy:
                content = milder
        return with_metadata(content, self.metadata)

    def _accuracy(self, content: bytes) -> float:
        assert self.calibration
        return self.calibration.accuracy(self.load(content, torch.get_num_threads()))


class Int8Model(Onnx):
    """model.onnx itself in 8-bit integers. All that can be is quantised, as when its latency was measured.

    Without a calibration it is good only for timing.
    """

    quantised = True

    def write(self, network: nn.Module, input_shape: Sequence[int]) -> bytes:
        batches = self.calibration.batches if self.calibration else [random_pictures(1, input_shape)]
        return with_metadata(quantise(to_onnx(network, input_shape), batches), self.metadata)

    def describe(self, content: bytes) -> dict[str, Any]:
        return {"precision": "int8"}


class Int8Twin(Int8Model):
    """The model.onnx of a run that ships an int8 .tflite file. Its network rounds as that does, but in floats.

    So whatever uses model.onnx gives nearly the device's answers, without LiteRT.
    """

    def write(self, network: nn.Module, input_shape: Sequence[int]) -> bytes:
        return Onnx.write(self, network, input_shape)


def quantise(content: bytes, batches: Iterable[Tensor], operators: Sequence[str] = _OPERATORS) -> bytes:
    from onnxruntime import quantization  # slow to import

    groups = [group for batch in batches for group in batch.split(_PICTURES_PER_RANGE)]

    class Reader(quantization.CalibrationDataReader):
        feeds = (as_feed(x) for x in groups)

        def get_next(self) -> Any:
            return next(self.feeds, None)

    try:
        with tempfile.TemporaryDirectory() as scratch, _silenced():
            source = Path(scratch, "float.onnx")
            destination = Path(scratch, "int8.onnx")
            source.write_bytes(with_rounded_weights(content, groups))
            quantization.quantize_static(
                source,
                destination,
                Reader(),
                op_types_to_quantize=list(operators),
                nodes_to_exclude=_other_source_of_scores(content, operators),
                per_channel=True,
                reduce_range=True,  # without VNNI, an x86 processor's sums of full 8-bit products saturate
                activation_type=quantization.QuantType.QUInt8,
                extra_options=_EXTRA_OPTIONS,
            )
            return destination.read_bytes()
    except Exception as error:  # its errors share no class
        raise InputError(
            f"ONNX Runtime cannot quantise this network ({short_cause(error)}). Deploy model.onnx instead."
        ) from error


def _other_source_of_scores(content: bytes, operators: Sequence[str]) -> list[str]:
    """Name the last node that would be quantised, unless it is a linear layer. It stays in floats, to clip no score."""
    import onnx

    nodes = [node for node in onnx.load_from_string(content).graph.node if node.op_type in operators]
    return [node.name for node in nodes[-1:] if node.op_type != "Gemm"]


@contextmanager
def _silenced() -> Iterator[None]:
    """Hide the advice that the quantiser logs, and remove the handler that it adds to the root logger."""
    level = logging.root.manager.disable
    handlers = list(logging.root.handlers)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
        logging.root.handlers[:] = handlers
