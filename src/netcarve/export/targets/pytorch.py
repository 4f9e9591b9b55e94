"""PyTorch as the runtime that a model is deployed in."""

import functools
import io
from collections.abc import Sequence

from torch import nn

from netcarve.export import program
from netcarve.export.targets.base import ModelFunction, Target, TimedCall, random_pictures


class PyTorch(Target):
    name = "torch"
    file = "model.torch.pt2"  # model.pt2 belongs to model.py, where that cannot be standalone code
    title = "a torch.export program"
    runtime = "PyTorch"

    def write(self, network: nn.Module, input_shape: Sequence[int]) -> bytes:
        return program.record(network, random_pictures(2, input_shape))

    def load(self, content: bytes, threads: int) -> ModelFunction:
        return program.Program(io.BytesIO(content))

    def timed_network(self, network: nn.Module, input_shape: Sequence[int], threads: int) -> TimedCall:
        """Time the module as it is, since that is how model.py runs it."""
        return functools.partial(network.eval(), random_pictures(1, input_shape))
