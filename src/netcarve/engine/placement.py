"""Keeps a model, its loss and its optimizer on one device."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.engine.devices import Device, named
from netcarve.engine.snapshots import Slot
from netcarve.errors import InputError
from netcarve.kernels import layout
from netcarve.wrappers import unwrapped, wrappers


def own_loss(model: nn.Module) -> Any:
    """Return the model's `loss` method, looking from the innermost wrapper outwards."""
    for module in reversed(list(wrappers(model))):
        loss = getattr(module, "loss", None)
        if callable(loss):
            return loss
    raise InputError(
        f"There is no loss: pass loss_fn, or give {type(unwrapped(model)).__name__} a method "
        "loss(inputs, outputs, targets)."
    )


def own_device(model: nn.Module) -> torch.device:
    """Return the one device that holds the model's tensors."""
    examples: dict[torch.device, str] = {}
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        examples.setdefault(tensor.device, name)
    if len(examples) > 1:
        places = ", ".join(f"{device} ({name})" for device, name in examples.items())
        raise InputError(f"The model is split across devices: {places}. Name one device to move it all there.")
    return next(iter(examples), torch.device("cpu"))


def to_training_layout(model: nn.Module, device: torch.device) -> nn.Module:
    """Move a model to a device, in channels-last unless the runtime has the plain form."""
    form = torch.contiguous_format if layout.is_contiguous() else torch.channels_last
    # `Module.to` alone would fail on a tensor of five axes.
    return model.to(device)._apply(lambda x: x.to(memory_format=form) if x.ndim == 4 else x)


class Placement:
    """Where one engine works. `None` and "auto" mean wherever the model is when a run starts."""

    def __init__(
        self,
        model: nn.Module,
        device: Device,
        companions: tuple[Any, ...] = (),
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self.modules = [model, *(other for other in companions if isinstance(other, nn.Module))]
        self.named = None if device is None or device == "auto" else named(device)
        self.device = self.named or own_device(model)
        self._known = self._parameters()
        self._witness: Slot | None = None  # one tensor, whose device stands for the model's

    def start(self) -> None:
        self.device = self.named or own_device(self.model)
        self.move()

    def reclaim(self) -> None:
        """Fetch the model back if another engine has taken it away. Cheap enough for every step."""
        if self._witness and self._witness[0][self._witness[1]].device != self.device:
            self.move()

    def move(self) -> None:
        for module in self.modules:
            if any(x.device != self.device for x in itertools.chain(module.parameters(), module.buffers())):
                with torch.inference_mode(False):
                    module.to(self.device)
        if self.optimizer:
            self._move_optimizer(self.optimizer)
        tables: Any = (table for m in self.model.modules() for table in (m._parameters, m._buffers))
        self._witness = next(((t, key) for t in tables for key, x in t.items() if x is not None), None)

    def _parameters(self) -> dict[tuple[int, str], Tensor]:
        return {(i, name): p for i, module in enumerate(self.modules) for name, p in module.named_parameters()}

    def _move_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Bring the optimizer to the parameters, whichever engine has moved them."""
        # Some devices make new Parameter objects, which the optimizer would never hear of.
        before = self._known
        self._known = self._parameters()
        successors = {id(before[key]): new for key, new in self._known.items() if key in before}
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                new = successors.get(id(old), old)
                group["params"][index] = new
                if new is not old and old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)
        fused = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
        if any(
            isinstance(x, Tensor) and x.device != parameter.device and (key != "step" or fused or not x.is_cpu)
            for parameter, state in optimizer.state.items()
            for key, x in state.items()
        ):
            # The optimizer knows which of its tensors belong on the device: a step count may not.
            optimizer.load_state_dict(optimizer.state_dict())


@contextmanager
def mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Set a model's mode, and then put each of its modules back as it was."""
    before = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, was in before:
            module.training = was
