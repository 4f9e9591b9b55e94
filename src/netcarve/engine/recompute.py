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
from netcarve.kernels.in_place import cloned, may_overwrite
from netcarve.kernels.units import overwrites_input
from netcarve.patching import patch_forward
from netcarve.wrappers import wrappers


def can_recompute(model: nn.Module) -> bool:
    """Return whether a model is made of blocks or sequences, and is not behind a wrapper."""
    return len(list(wrappers(model))) == 1 and bool(_targets(model, _module_count(model)))


@contextmanager
def recomputing(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Within this block, the model's forward keeps only the inputs of its blocks."""
    torch.autocast(device.type, enabled=False)  # recomputing needs it, and a failure in backward can abort
    forwards: dict[nn.Module, Any] = {}
    for module in _targets(model, _module_count(model)):
        if type(module) is nn.Sequential:
            forwards[module] = functools.partial(_run_in_segments, module, device)
        else:
            forwards[module] = functools.partial(_run_checkpointed, module.forward, [module], device)
    with patch_forward(forwards, repatch=True):
        yield


def _module_count(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())


def _is_block(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _targets(module: nn.Module, total: int) -> list[nn.Module]:
    """Return the sequences to cut into segments, and the blocks to recompute whole.

    A block with most of the model's `total` modules would save nothing, so the search goes on inside it.
    """
    children = list(module.children())
    if type(module) is nn.Sequential and len(children) > 1 and all(2 * _module_count(c) <= total for c in children):
        return [module]
    targets: list[nn.Module] = []
    for child in filter(_is_block, children):
        if 2 * _module_count(child) > total or isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            targets += _targets(child, total)
        elif not overwrites_input(child):
            targets.append(child)
    return list(dict.fromkeys(targets))


def _run_in_segments(chain: nn.Sequential, device: torch.device, x: Any) -> Any:
    """Run a sequence in segments: a block by itself, and single layers by about the square root of their number."""
    first, *rest = chain
    segments = [[first]]
    for layer in rest:
        full = len(segments[-1]) >= math.sqrt(len(chain)) or _is_block(segments[-1][-1])
        if (full or _is_block(layer)) and not overwrites_input(layer):
            segments.append([])
        segments[-1].append(layer)
    for layers in segments:
        run = functools.partial(_run_layers, layers)
        x = run(x) if overwrites_input(layers[0]) else _run_checkpointed(run, layers, device, x)
    return x


def _run_layers(layers: Sequence[nn.Module], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


def _first_on(originals: tuple, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function of copies of `originals`, for a `forward` that may change its inputs in place.

    The first pass runs on the originals, as it would without recomputing. The copies keep their values for the second.
    """
    unused = [originals]
    return lambda *copies: forward(*(unused.pop() if unused else cloned(copies)))


def _run_checkpointed(
    forward: Callable[..., Any], modules: Sequence[nn.Module], device: torch.device, /, *args: Any, **kwargs: Any
) -> Any:
    rng_state = random_state(device)

    @contextmanager
    def second_pass() -> Iterator[None]:
        """Draw the same random numbers as the first pass, and leave the batch-norm statistics alone."""
        with ExitStack() as stack:
            stack.enter_context(scratch_random(device))
            for module in modules:
                stack.enter_context(scratch_buffers(module))
            set_random_state(rng_state, device)
            yield

    run: Callable[..., Any] = functools.partial(forward, **kwargs)
    if may_overwrite(modules, as_selected=True):
        run = _first_on(args, run)
        args = cloned(args)
    # Stopping early works by an exception, which some backends cannot carry through a backward pass.
    with set_checkpoint_early_stop(False):
        return checkpoint(
            run,
            *args,
            use_reentrant=False,
            preserve_rng_state=False,
            context_fn=lambda: (nullcontext(), second_pass()),
        )
