"""The built-in export formats by name."""

import inspect
from typing import Any

from netcarve import own_code
from netcarve.errors import InputError
from netcarve.export.targets.base import Target
from netcarve.export.targets.c_source import CSource
from netcarve.export.targets.int8 import Int8
from netcarve.export.targets.litert import LiteRt, LiteRtInt8, Micro
from netcarve.export.targets.onnx import Onnx
from netcarve.export.targets.pytorch import PyTorch
from netcarve.export.targets.web import Web

TARGETS: dict[str, type[Target]] = {
    "onnx": Onnx,
    "int8": Int8,
    "torch": PyTorch,
    "litert": LiteRt,
    "c": CSource,
    "web": Web,
}
# By the value of --runtime.
RUNTIME_TARGETS: dict[str, type[Target]] = {"onnxruntime": Onnx, "torch": PyTorch, "litert": LiteRt}

_TAKEN_NAMES = ("format", "classes", "input_shape", "resize", "scores", "pretrained", "form", "weights_sha256")
_TAKEN_FILES = ("model.json", "model.py", "model.pt2", "model.safetensors", "graph.json", "predict.py")


def device_target(name: str, int8: bool) -> type[LiteRt]:
    """Return the format that a run with this --target ships."""
    if name == "micro":
        return Micro
    return LiteRtInt8 if int8 else LiteRt


def find_target(format: Any) -> type[Target]:
    """Return the class that a catalogue name, FILE.py:CLASS or a class stands for. None stands for ONNX."""
    if format is None:
        return Onnx
    if isinstance(format, type):
        return _checked(format, format.__name__)
    name = str(format)
    if own_code.is_reference(name):
        return _checked(own_code.load(own_code.reference_to(name, "Target"), "format"), name)
    if name.lower() not in TARGETS:
        raise InputError(f"There is no format {name!r}. Give one of {', '.join(TARGETS)}, or your own as FILE.py:NAME.")
    return TARGETS[name.lower()]


def _checked(target: Any, label: str) -> type[Target]:
    if not (isinstance(target, type) and issubclass(target, Target)):
        raise InputError(f"The format {label} must be a class that derives from netcarve.export.Target.")
    if inspect.isabstract(target) or not (hasattr(target, "name") and hasattr(target, "file")):
        raise InputError(f"The format {label} must set `name` and `file`, and define `write` and `load`.")
    is_impostor = target.name in ("litert", "c", "web") and not issubclass(target, TARGETS[target.name])
    if is_impostor or target.name in _TAKEN_NAMES or target.file in _TAKEN_FILES:
        raise InputError(f"The model folder has its own use for the `name` or `file` of {label}. Choose another.")
    return target
