"""Trades time for memory: keep only the inputs of a model's blocks, and run each again in backward."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from netcarve.engine.snapshots import random_state, scratch_buffers, scratch_random, set_random_state
from netcarve.kernels.units import overwrites_input
from netcarve.patching import patch_forward
from netcarve.wrappers import wrappers


def can_recompute(model: nn.Module) -> bool:
    """A model allows it if it is made of blocks or sequences, and is not behind a wrapper."""
    return len(list(wrappers(model))) == 1 and bool(_targets(model, _size(model)))


@contextmanager
def recomputing(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Within this block, the model's forward keeps only the inputs of its blocks."""
    torch.autocast(device.type, enabled=False)  # recomputing needs it, and a failure in backward can abort
    forwards: dict[nn.Module, Any] = {}
    for module in _targets(model, _size(model)):
        if type(module) is nn.Sequential:
            forwards[module] = functools.partial(_run_in_segments, module, device)
        else:
            forwards[module] = functools.partial(_recomputed, module.forward, [module], device)
    with patch_forward(forwards, repatch=True):
        yield


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())


def _is_block(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _targets(module: nn.Module, whole: int) -> list[nn.Module]:
    """Sequences to cut into segments, and blocks to recompute whole.

    A block that is most of the model would save nothing, so the search goes on inside it.
    """
    children = list(module.children())
    if type(module) is nn.Sequential and len(children) > 1 and all(2 * _size(c) <= whole for c in children):
        return [module]
    found: list[nn.Module] = []
    for child in filter(_is_block, children):
        if 2 * _size(child) > whole or isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            found += _targets(child, whole)
        elif not overwrites_input(child):
            found.append(child)
    return list(dict.fromkeys(found))


def _run_in_segments(chain: nn.Sequential, device: torch.device, x: Any) -> Any:
    """Each block is a segment. Single layers go in runs of about the square root of their number."""
    segments: list[list[nn.Module]] = []
    for layer in chain:
        full = not segments or len(segments[-1]) >= math.sqrt(len(chain)) or _is_block(segments[-1][-1])
        if not segments or ((full or _is_block(layer)) and not overwrites_input(layer)):
            segments.append([])
        segments[-1].append(layer)
    for layers in segments:
        run = functools.partial(functools.reduce, lambda x, layer: layer(x), layers)
        x = run(x) if overwrites_input(layers[0]) else _recomputed(run, layers, device, x)
    return x


def _recomputed(
    forward: Callable[..., Any], modules: Sequence[nn.Module], device: torch.device, /, *args: Any, **kwargs: Any
) -> Any:
    drawn = random_state(device)

    @contextmanager
    def again() -> Iterator[None]:
        """The second pass draws the same random numbers and leaves the batch-norm statistics alone."""
        with ExitStack() as stack:
            stack.enter_context(scratch_random(device))
            for module in modules:
                stack.enter_context(scratch_buffers(module))
            set_random_state(drawn, device)
            yield

    # Stopping early works by an exception, which some backends cannot carry through a backward pass.
    with set_checkpoint_early_stop(False):
        return checkpoint(
            functools.partial(forward, **kwargs),
            *args,
            use_reentrant=False,
            preserve_rng_state=False,
            context_fn=lambda: (nullcontext(), again()),
        )
