"""The interface of an export format."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

ModelFunction = Callable[[Tensor], Tensor]
TimedCall = Callable[[], object]


class Calibration(NamedTuple):
    """What a quantised format gets from the run's data.

    Args:
        batches: Training pictures, as inputs of the model.
        accuracy: Gives a loaded model's accuracy on validation pictures.
        train: Trains its first argument, a quantised form of the model, to give the scores of its second.
    """

    batches: list[Tensor]
    accuracy: Callable[[ModelFunction], float]
    train: Callable[[nn.Module, nn.Module], None] = lambda student, teacher: None


class Target(ABC):
    """A format to deploy a model in. A subclass sets `name` and `file`, and defines `write` and `load`.

    Args:
        metadata: The model's classes, input shape, resizing, kind of scores and pretrained weights, as in model.json.
        calibration: Given if the format is `quantised`.
    """

    name: ClassVar[str]  # for --format, and the file's key in model.json
    file: ClassVar[str]  # in the model folder
    title: ClassVar[str] = "that format"  # in messages, as is `runtime`
    runtime: ClassVar[str] = "its runtime"
    scripts: ClassVar[tuple[Path, ...]] = ()  # copied into the model folder
    tolerance: ClassVar[float] = 1e-3  # how far the scores may be from PyTorch's, as a share of the largest
    quantised: ClassVar[bool] = False  # if so, no tolerance applies, and the file's own accuracy is reported

    def __init__(self, metadata: Mapping[str, Any] | None = None, calibration: Calibration | None = None) -> None:
        self.metadata = dict(metadata or {})
        self.calibration = calibration

    @classmethod
    def require_installed(cls) -> None:
        """Raise InputError if a package is missing. It is called before any work is done."""
        return

    @abstractmethod
    def write(self, network: nn.Module, input_shape: Sequence[int]) -> bytes:
        """Return the content of the file.

        Args:
            network: The model, on the CPU and in eval mode. It takes N x C x H x W floats in 0..1.
            input_shape: C, H and W.
        """

    @abstractmethod
    def load(self, content: bytes, threads: int) -> ModelFunction:
        """Return a function from a batch of pictures to its scores.

        Args:
            content: What `write` returned.
            threads: How many CPU threads the runtime may use. PyTorch's own are set by the caller.
        """

    def describe(self, content: bytes) -> dict[str, Any]:
        """Return further facts for the file's entry in model.json."""
        return {}

    def companions(self, content: bytes, entry: Mapping[str, Any], folder: Path) -> dict[str, bytes]:
        """Return the files that go with this one, by their paths in the model `folder`. `entry` is for model.json."""
        return {script.name: script.read_bytes() for script in self.scripts}

    def timed_file(self, content: bytes, input_shape: Sequence[int], threads: int) -> TimedCall:
        """Return the call whose duration is a file's latency: it runs the file on one picture."""
        return functools.partial(self.load(content, threads), random_pictures(1, input_shape))

    def timed_network(self, network: nn.Module, input_shape: Sequence[int], threads: int) -> TimedCall:
        """Return the call whose duration is the latency that a network will have in this format."""
        return self.timed_file(self.write(network, input_shape), input_shape, threads)


def random_pictures(count: int, input_shape: Sequence[int]) -> Tensor:
    """Return the same inputs every time, without drawing from the global generator."""
    return torch.rand(count, *input_shape, generator=torch.Generator().manual_seed(0))
