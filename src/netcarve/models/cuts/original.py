"""The trained network that cuts are taken from, traced at each size that is asked for."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from netcarve.errors import InputError
from netcarve.models.cuts.building import Builder
from netcarve.models.cuts.graph import Untraceable
from netcarve.models.cuts.trace import Trace, noise
from netcarve.models.pretrained import Pretrained
from netcarve.own_code import blamed

Size = tuple[int, int]
_TOLERANCE = 1e-3  # as a share of the largest output


class Original:
    """A trained network and its traces. A run's spaces share one, since a trace costs several forward passes."""

    def __init__(self, pretrained: Pretrained) -> None:
        self.pretrained = pretrained
        self._traces: dict[tuple[Size, tuple[str, ...]], Trace] = {}
        self._checked: dict[Size, Trace] = {}

    def checked_trace(self, size: Size) -> Trace:
        """Return the trace at this height and width, once it is known to give the network's own outputs."""
        if size not in self._checked:
            trace = self._trace(size, None)
            self._require_same_outputs(trace, size)
            self._checked[size] = trace
            self._traces[size, trace.ends] = trace
        return self._checked[size]

    @torch.no_grad()
    def logits(self, x: Tensor) -> Tensor:
        """Run the network on the CPU, without any softmax that it ends in."""
        trace = self.checked_trace((x.shape[2], x.shape[3]))
        outputs = self.pretrained.module(x).flatten(1)
        return outputs.log() if trace.gives_probabilities else outputs

    def runs_at(self, size: Size) -> bool:
        try:
            self.checked_trace(size)
        except InputError:
            return False
        return True

    def trace_like(self, other: Trace, size: Size) -> Trace:
        """Return the trace at another size. Raise InputError if the network is not the same there."""
        if (size, other.ends) not in self._traces:
            trace = self._trace(size, other.ends)
            if trace.whole != other.whole or trace.weight_shapes != other.weight_shapes:
                raise InputError(f"{self.pretrained.source} has other layers at {size[0]}x{size[1]} pixels.")
            self._traces[size, other.ends] = trace
        return self._traces[size, other.ends]

    def _trace(self, size: Size, ends: Sequence[str] | None) -> Trace:
        shape = (self.pretrained.channels, *size)
        with blamed(f"Running the network on pictures of {'x'.join(map(str, shape))} (see --image-size)"):
            try:
                return Trace(self.pretrained.module, shape, ends)
            except Untraceable as reason:
                raise self._refusal(str(reason)) from reason

    @torch.no_grad()
    def _require_same_outputs(self, trace: Trace, size: Size) -> None:
        x = noise(1, (self.pretrained.channels, *size))
        with blamed("Running the trace of the network"):
            builder = Builder(trace, trace.whole)
            head = builder.head_step.weights
            logits = F.linear(builder.body.eval()(x), head["weight"], head.get("bias"))
            expected = self.pretrained.module(x).reshape(logits.shape)
        if not any(_are_close(outputs, expected) for outputs in (logits, logits.softmax(1), logits.log_softmax(1))):
            raise self._refusal(
                "its trace gives other outputs, as happens if it draws random numbers, computes in NumPy, "
                "or writes into a tensor by index"
            )

    def _refusal(self, reason: str) -> InputError:
        return InputError(
            f"{self.pretrained.source} cannot be cut, because {reason}. In eval mode its forward must run the same "
            "PyTorch operations for any pictures, and return a row of class scores for each."
        )


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() <= _TOLERANCE * expected.abs().max() + 1e-6)
