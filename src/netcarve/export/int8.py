"""An ONNX model in 8-bit integers, calibrated on real pictures."""

import logging
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from netcarve.errors import InputError
from netcarve.export.onnx_file import INPUT

# Sums, pools and activations are included so that the values stay integers from one convolution to the next.
_QUANTISED = ["Conv", "Gemm", "Add", "Mul", "Sigmoid", "Relu", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat"]


def quantised(model: bytes, batches: Iterable[np.ndarray], convolutions_only: bool = False) -> bytes:
    from onnxruntime import quantization  # slow to import

    class Reader(quantization.CalibrationDataReader):
        feeds = ({INPUT: np.ascontiguousarray(x)} for x in batches)

        def get_next(self) -> Any:
            return next(self.feeds, None)

    silenced = logging.root.manager.disable
    handlers = list(logging.root.handlers)
    logging.disable(logging.WARNING)  # it advises through the root logger, and gives that a handler
    try:
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            (source := Path(scratch, "float.onnx")).write_bytes(model)
            quantization.quantize_static(
                *(source, target := Path(scratch, "int8.onnx"), Reader()),
                op_types_to_quantize=_QUANTISED[: 1 if convolutions_only else None],
                per_channel=True,
                reduce_range=True,  # without VNNI, an x86 processor's sums of full 8-bit products saturate
                activation_type=quantization.QuantType.QUInt8,
            )
            return target.read_bytes()
    except Exception as error:  # its errors share no class
        reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise InputError(f"ONNX Runtime cannot quantise this network ({reason}). Deploy model.onnx instead.") from error
    finally:
        logging.disable(silenced)
        logging.root.handlers[:] = handlers
