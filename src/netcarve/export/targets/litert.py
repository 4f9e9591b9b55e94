"""The model as a .tflite file, for LiteRT on phones and on microcontrollers."""

import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from netcarve.errors import InputError
from netcarve.export.litert import interpreters, simulation
from netcarve.export.litert.conversion import trace
from netcarve.export.litert.equalising import equalised
from netcarve.export.litert.folding import fold
from netcarve.export.litert.interpreters import Interpreter
from netcarve.export.litert.operations import Model
from netcarve.export.litert.quantising import QuantisedModel
from netcarve.export.targets.base import ModelFunction, Target, TimedCall, random_pictures
from netcarve.outputs import class_scores
from netcarve.safe_text import printable

log = logging.getLogger(__name__)
_MOST_STEPS_APART = 32  # of the output's 256. The two interpreters round differently, and that adds up over the layers.


class LiteRt(Target):
    name = "litert"
    file = "model.tflite"
    title = "a LiteRT file"
    runtime = "LiteRT"
    for_micro = False

    @classmethod
    def require_installed(cls) -> None:
        interpreters.require_installed(cls.for_micro)

    def write(self, network: nn.Module, input_shape: Sequence[int]) -> bytes:
        from netcarve.export.litert import flatbuffer  # it imports the extra

        return flatbuffer.to_bytes(self._convert(network, input_shape))

    @torch.no_grad()
    def _convert(self, network: nn.Module, input_shape: Sequence[int]) -> Model:
        """Return the network's operations. They are checked here, since rounding to int8 would hide a fault."""
        model = fold(trace(network, input_shape), self.for_micro)
        picture = random_pictures(1, input_shape)
        expected = class_scores(network(picture)).flatten(1)
        difference = (simulation.run(model, picture) - expected).abs().max() / expected.abs().max().clamp(min=1)
        if not difference <= self.tolerance:
            raise InputError(
                f"In LiteRT's operations, the network's scores differ from PyTorch's by {difference:.2g}. Deploy "
                "model.onnx instead."
            )
        return model

    def load(self, content: bytes, threads: int) -> ModelFunction:
        return Interpreter(content, threads)

    def timed_file(self, content: bytes, input_shape: Sequence[int], threads: int) -> TimedCall:
        interpreter = Interpreter(content, threads)
        return functools.partial(interpreter.invoke, interpreter.as_inputs(random_pictures(1, input_shape))[0])

    def describe(self, content: bytes) -> dict[str, Any]:
        from netcarve.export.litert import flatbuffer

        return flatbuffer.describe(content) | {"precision": "int8" if self.quantised else "fp32"}

    def companions(self, content: bytes, entry: Mapping[str, Any], folder: Path) -> dict[str, bytes]:
        return {"labels.txt": "".join(f"{printable(name)}\n" for name in self.metadata["classes"]).encode()}


class LiteRtInt8(LiteRt):
    """In 8-bit integers from its input to its output. Without a calibration it is good only for measuring.

    Attributes:
        twin: After `write`, a module that computes as the file does.
    """

    quantised = True
    twin: QuantisedModel

    def write(self, network: nn.Module, input_shape: Sequence[int]) -> bytes:
        from netcarve.export.litert import flatbuffer

        model = self._convert(network, input_shape)
        batches = self.calibration.batches if self.calibration else [random_pictures(1, input_shape)]
        if self.calibration:
            model = equalised(model, batches)
        self.twin = QuantisedModel(model, batches)
        if self.calibration:
            self.calibration.train(self.twin, network)
        return flatbuffer.to_bytes(model, self.twin)


class Micro(LiteRtInt8):
    """The same, checked in LiteRT for Microcontrollers. Accuracy is measured in LiteRT, which is far quicker."""

    for_micro = True

    def describe(self, content: bytes) -> dict[str, Any]:
        about = super().describe(content)
        _, height, width, channels = about["input"]["shape"]
        interpreter = Interpreter(content, 1)
        picture = self.calibration.batches[0][:1] if self.calibration else random_pictures(1, (channels, height, width))
        (x,) = interpreter.as_inputs(picture)
        arena_bytes, output = interpreters.run_on_micro(content, x)
        apart = int(np.abs(np.array(output) - interpreter.invoke(x).ravel()).max())
        if self.calibration and apart > _MOST_STEPS_APART:
            log.warning(
                "On a microcontroller the scores differ from LiteRT's by up to %d steps of 256. Test it there.", apart
            )
        return about | {"arena_bytes": arena_bytes}
