"""Holds the gradients of every built-in space and family of backbones, and the optimizers, to those of the CPU."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from netcarve.engine import devices
from netcarve.engine.placement import to_training_layout
from netcarve.engine.runtime import Runtime
from netcarve.job.commands.check.base import Bench, Check, Outcome
from netcarve.limits import Limits
from netcarve.methods.darts.method import Darts
from netcarve.models.backbones.catalogue import ARCHITECTURES
from netcarve.models.catalogue import SPACES
from netcarve.models.space import Shapes
from netcarve.space import activate, sample
from netcarve.training.first_contact import Comparison, Trial
from netcarve.training.optimizers import OPTIMIZERS
from netcarve.training.recipe import Recipe

_SHAPES = Shapes((3, 32, 32), 10)
_LIMITS = {"elastic": Limits(macs=10_000_000), "capsnet": Limits(macs=50_000_000)}
_MIXED = ("darts", "nb201", "macro")  # the spaces that DARTS can search
_BACKBONES = ("resnet18", "tf_efficientnet_lite0", "mobilenetv3_small_100", "mobilenetv4_conv_small")
_BACKBONE_SHAPE = (3, 96, 96)
_IN_BFLOAT16_ON_A_CPU = ("elastic", "resnet", *_BACKBONES)
_PATHS = 3
_SAME_UPDATE = 0.02


def checks(bench: Bench) -> Iterator[Check]:
    for name in ("elastic", "nb201") if bench.is_quick else SPACES:
        networks = functools.partial(_networks_of, name, 1 if bench.is_quick else _PATHS)
        yield f"gradients: {name}", functools.partial(_compare, networks, _SHAPES.input_shape, _runtimes(bench, name))
    for name in () if bench.is_quick else _BACKBONES:
        networks = functools.partial(_backbone, name)
        yield f"gradients: {name}", functools.partial(_compare, networks, _BACKBONE_SHAPE, _runtimes(bench, name))
    yield "optimizers", functools.partial(_updates_agree, bench)


def _updates_agree(bench: Bench) -> Outcome:
    network = next(_networks_of("elastic", 0))
    reference = replace(bench.runtime, device="cpu").in_plain_form()
    errors = {}
    for name in OPTIMIZERS:
        found, expected = (_update(network, name, runtime) for runtime in (bench.runtime, reference))
        errors[name] = float((found - expected).norm() / expected.norm())
    passed = all(error < _SAME_UPDATE for error in errors.values())
    return Outcome(passed, f"updates at most {max(errors.values()):.2%} off", errors)


def _update(network: nn.Module, name: str, runtime: Runtime) -> Tensor:
    """Return what two steps of an optimizer, on random gradients, add to the weights."""
    generator = torch.Generator().manual_seed(0)
    with runtime.applied():
        model = to_training_layout(copy.deepcopy(network), torch.device(runtime.device))
        optimizer = OPTIMIZERS[name](model, Recipe(1, 2))
        for group in optimizer.param_groups:
            group["lr"] = 0.01
        for _ in range(2):
            for weight in model.parameters():
                weight.grad = torch.empty_like(weight).copy_(torch.randn(weight.shape, generator=generator))
            optimizer.step()
    pairs = zip(model.parameters(), network.parameters())
    return torch.cat([(after.detach().cpu() - before.detach()).flatten() for after, before in pairs])


def _networks_of(name: str, paths: int) -> Iterator[nn.Module]:
    """Yield a network of the space, its supernet on some paths, and the mixture of all paths if it has one."""
    space = SPACES[name](_SHAPES, _LIMITS.get(name, Limits()))
    yield space.network(space.baseline())
    supernet = space.supernet()
    for seed in range(paths):
        activate(supernet, sample(supernet, seed))
        yield supernet
    if name in _MIXED:
        yield from Darts.search_networks(space, Darts.all_defaults())


def _backbone(name: str) -> Iterator[nn.Module]:
    yield ARCHITECTURES[name](_BACKBONE_SHAPE[0], _SHAPES.classes)


def _runtimes(bench: Bench, name: str) -> list[Runtime]:
    """Return the runtime in each precision that a run may choose for a space or a backbone."""
    may_reduce = bench.device.type != "cpu" or name in _IN_BFLOAT16_ON_A_CPU
    precisions = ["fp32", "bf16"] if may_reduce and devices.has_bfloat16(bench.device) else ["fp32"]
    return [replace(bench.runtime, precision=precision) for precision in precisions]


def _compare(networks: Callable[[], Iterator[nn.Module]], shape: Sequence[int], runtimes: list[Runtime]) -> Outcome:
    trials = (Trial(network, shape) for network in networks())
    rows = [[trial.compare(runtime) for runtime in runtimes] for trial in trials]
    worst = {
        runtime.precision: max(column, key=lambda one: one.error / one.allowed)
        for runtime, column in zip(runtimes, zip(*rows))
    }
    parts = [f"{precision}: {_describe(one, precision)}" for precision, one in worst.items()]
    figures = {precision: one._asdict() for precision, one in worst.items()}
    return Outcome(all(one.agrees for one in worst.values()), "; ".join(parts), figures)


def _describe(comparison: Comparison, precision: str) -> str:
    if not comparison.agrees:
        return str(comparison)
    if precision == "fp32":
        return f"{comparison.error:.2%} off"
    return f"single operations {comparison.worst_operation:.2%} off"  # a whole pass is mostly rounding
