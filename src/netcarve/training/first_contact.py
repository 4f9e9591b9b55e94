"""Compares a network's gradients under a runtime with those of plain float32 on the CPU, and finds a runtime to trust.

Deep networks with batch norm magnify rounding, some by a great deal. So an error counts only if it is well above that
of a second plain pass, into which as much noise is put as the precision itself must bring. That may allow
nearly any error, above all in bfloat16, so each of PyTorch's operations is also checked by itself.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from netcarve import kernels
from netcarve.engine import nested
from netcarve.engine.placement import to_training_layout
from netcarve.engine.runtime import Runtime
from netcarve.engine.snapshots import scratch_random
from netcarve.errors import short_cause
from netcarve.space import LayerChoice
from netcarve.training.operation_check import OperationCheck

_PICTURES, _SIDE = 4, 96
_LEAN_PICTURES, _LEAN_SIDE = 3, 48
_ALWAYS_ALLOWED = {"fp32": 0.03, "bf16": 0.1}
_ROUNDING = {"fp32": 2.0**-18, "bf16": 2.0**-8}  # in each layer's output. The first is that of Winograd's form.
_TIMES_THE_NOISE = 3
_CPU = torch.device("cpu")


class Comparison(NamedTuple):
    """How far a pass is from the plain one, as a share, and how far rounding may put it."""

    error: float
    allowed: float
    failure: str = ""  # what the pass raised, if it did
    worst_operation: float = 0  # the largest error of an operation by itself

    @property
    def agrees(self) -> bool:
        return self.error <= self.allowed

    def __str__(self) -> str:
        if self.failure:
            return f"a small pass fails ({self.failure})"
        if self.error == torch.inf:
            return "the gradients are not finite"
        return f"the gradients are {self.error:.0%} off those of plain PyTorch on the CPU"


class Verdict(NamedTuple):
    """What a runtime must give up, and the warnings that say so."""

    needs_plain_form: bool = False
    needs_float32: bool = False
    warnings: Sequence[str] = ()

    def applied_to(self, runtime: Runtime) -> Runtime:
        runtime = runtime.in_plain_form() if self.needs_plain_form else runtime
        was_timed_with_kernels = self.needs_plain_form and runtime.device == "cpu"
        if self.needs_float32 or was_timed_with_kernels:
            return runtime.in_float32()
        return runtime


def judge(network: nn.Module, input_shape: Sequence[int], runtime: Runtime, is_lean: bool = False) -> Verdict:
    """Try the runtime's layout and kernels in float32, whose errors stand out, and then its precision."""
    trial = Trial(network, input_shape, is_lean)
    exact = runtime.in_float32()
    warnings = []
    fast = trial.compare(exact)
    if not fast.agrees and exact != exact.in_plain_form():
        warnings.append(
            f"In netcarve's fast form on {runtime.device}, {fast}. Training uses the plain form, which is slower."
        )
        runtime = runtime.in_plain_form()
    if not fast.agrees:
        plain = trial.compare(exact.in_plain_form())
        if not plain.agrees:
            warnings.append(f"Even in the plain form on {runtime.device}, {plain}. Do not trust it: use --device cpu.")
    reduced = trial.compare(runtime) if runtime.precision != "fp32" else Comparison(0, 0)
    if not reduced.agrees:
        warnings.append(f"In bfloat16 on {runtime.device}, {reduced}. Training uses float32.")
    if warnings:
        warnings[-1] += " `netcarve doctor --check` writes a report."
    return Verdict(not fast.agrees, not reduced.agrees, warnings)


class Trial:
    """A copy of a network, to be passed a few random pictures. The random state stays as it is.

    The pictures are small, unless the network needs its own size. With `is_lean` they are fewer and smaller still.
    """

    def __init__(self, network: nn.Module, input_shape: Sequence[int], is_lean: bool = False) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self.network = copy.deepcopy(network).cpu().train()
        for module in self.network.modules():
            if isinstance(module, nn.modules.dropout._DropoutNd):  # each device draws other masks
                module.eval()
            if isinstance(module, LayerChoice) and module.mixed:
                module.mix(module.selection.detach().clone().requires_grad_(), among=module.among)  # without dropout
        for parameter in self.network.parameters():
            if not parameter.any():  # it would hide the layers before it
                parameter.data.normal_(0, 0.1, generator=self._generator)
        count, most = (_LEAN_PICTURES, _LEAN_SIDE) if is_lean else (_PICTURES, _SIDE)
        try:
            self._draw((count, input_shape[0], *(min(side, most) for side in input_shape[1:])))
        except Exception:  # the network may be a user's, and need its own size
            self._draw((count, *input_shape))

    def _draw(self, shape: Sequence[int]) -> None:
        self.x = torch.randn(shape, generator=self._generator)
        self.expected = self._plain_pass(noise=0)

    def compare(self, runtime: Runtime) -> Comparison:
        """Run the pass as training under `runtime` would."""
        first = self._compare(runtime)
        if first.agrees or first.error == torch.inf:
            return first
        self._draw(self.x.shape)  # rounding now and then tips a ReLU or a maximum that matters
        return self._compare(runtime)

    def _compare(self, runtime: Runtime) -> Comparison:
        allowed = _ALWAYS_ALLOWED[runtime.precision]
        try:
            with OperationCheck() as operations:
                found = self._pass_under(runtime)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as failure:  # a device refuses what it lacks in many ways
            return Comparison(torch.inf, allowed, short_cause(failure))
        if operations.worst > allowed:
            return Comparison(operations.worst, allowed, worst_operation=operations.worst)
        error = _distance(found, self.expected)
        if allowed < error < torch.inf:
            noise = _distance(self._plain_pass(_ROUNDING[runtime.precision]), self.expected)
            allowed = max(allowed, _TIMES_THE_NOISE * noise)
        return Comparison(error, allowed, worst_operation=operations.worst)

    def _pass_under(self, runtime: Runtime) -> list[Tensor]:
        device = torch.device(runtime.device)
        with runtime.applied():
            network = to_training_layout(copy.deepcopy(self.network), device)
            x = self.x.clone(memory_format=torch.channels_last).to(device)
            with kernels.accelerated(network):
                with runtime.computing():
                    outputs = network(x)
                return _with_gradients(outputs, network)

    def _plain_pass(self, noise: float) -> list[Tensor]:
        network = copy.deepcopy(self.network)._apply(Tensor.contiguous)

        def add_noise(layer: nn.Module, inputs: Any, output: Any) -> Any:
            return nested.map_tensors(lambda y: y * (1 + noise * torch.randn_like(y)), output)

        for layer in network.modules() if noise else ():
            if next(layer.parameters(recurse=False), None) is not None or hasattr(layer, "live"):
                layer.register_forward_hook(add_noise)
        with kernels.using("plain"), scratch_random(_CPU):
            # Another seed with the noise, so that a network's own random draws count as noise too.
            torch.default_generator.manual_seed(1 if noise else 0)
            return _with_gradients(network(self.x.clone()), network)


def _with_gradients(outputs: Any, network: nn.Module) -> list[Tensor]:
    """Return, on the host, the outputs and then each weight's gradient of a random weighted sum of them."""
    generator = torch.Generator().manual_seed(0)
    tensors = [y.float() for y in nested.tensors_in(outputs) if y.requires_grad]
    directions = [torch.randn(y.shape, generator=generator).to(y.device) for y in tensors]
    weights = [parameter for parameter in network.parameters() if parameter.requires_grad]
    weights += [module.selection for module in network.modules() if isinstance(module, LayerChoice) and module.mixed]
    gradients = torch.autograd.grad(tensors, weights, directions, materialize_grads=True) if tensors else ()
    return [tensor.detach().cpu() for tensor in (*tensors, *gradients)]


def _distance(found: list[Tensor], expected: list[Tensor]) -> float:
    """Return the largest relative error of any tensor. One that is nearly zero is measured against the typical one."""
    if not expected:
        return 0
    errors = torch.stack([(one - other).norm() for one, other in zip(found, expected)])
    sizes = torch.stack([tensor.norm() for tensor in expected])
    typical = sizes.sum() / sizes.count_nonzero().clamp(min=1)
    return float((errors / sizes.clamp(min=float(typical) + 1e-30)).nan_to_num(torch.inf, torch.inf).max())
