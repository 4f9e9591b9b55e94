"""The other way to ship a network, for one whose code a graph cannot hold: a `torch.export` program."""

import io
import warnings
import zipfile
from pathlib import Path

import torch
from torch import Tensor, nn

from netcarve.errors import InputError, short_cause

SOURCE = '''"""An image classifier found and trained by netcarve. It needs only torch.

    from model import load
    scores = load()(pictures)  # N x {shape} floats in 0..1  ->  N x {classes} class scores

The network is the torch.export program model.pt2. model.json has the class names, in order, and says how to
resize a picture.
"""

from pathlib import Path

import torch
from torch.export.passes import move_to_device_pass

FORMAT = 1


class Network(torch.nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program.module()

    def train(self, mode=True):
        self.training = False  # the program was recorded in eval mode, and has no other
        return self

    def forward(self, x):
        return self.program(x.contiguous())


def load(device="cpu"):
    """The trained network, in eval mode."""
    return Network(move_to_device_pass(torch.export.load(Path(__file__).with_name("model.pt2")), device)).eval()
'''


def record(model: nn.Module, examples: Tensor) -> bytes:
    """Return a saved program that works for any batch size."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.export.export(model, (examples.contiguous(),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        program.example_inputs = None  # they are the user's pictures
        torch.export.save(program, file)
    return file.getvalue()


class Program(nn.Module):
    """A saved program as a module."""

    def __init__(self, path: Path | io.BytesIO) -> None:
        super().__init__()
        try:
            with zipfile.ZipFile(path) as archive:  # PyTorch does not look at the checksums
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"the checksum of {damaged} is wrong")
            if isinstance(path, io.BytesIO):
                path.seek(0)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.program = torch.export.load(path).module()
        except Exception as error:  # its reader fails in many ways
            raise InputError(f"{path} cannot be loaded ({short_cause(error)}). Restore it from a copy.") from error

    def train(self, mode: bool = True) -> "Program":
        self.training = False  # it was recorded in eval mode, and has no other
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self.program(x.contiguous())
