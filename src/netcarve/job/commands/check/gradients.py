"""Compares the gradients of every built-in space and family of backbones with those of plain PyTorch on the CPU."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import nn

from netcarve.engine import devices
from netcarve.engine.runtime import Runtime
from netcarve.job.commands.check.base import Bench, Check, Outcome
from netcarve.limits import Limits
from netcarve.methods.darts.method import Darts
from netcarve.models.backbones.catalogue import ARCHITECTURES
from netcarve.models.catalogue import SPACES
from netcarve.models.space import Shapes
from netcarve.space import activate, sample
from netcarve.training.first_contact import Trial

_SHAPES = Shapes((3, 32, 32), 10)
_LIMITS = {"elastic": Limits(macs=10_000_000), "capsnet": Limits(macs=50_000_000)}
_MIXED = ("darts", "nb201", "macro")  # the spaces that DARTS can search
_BACKBONES = ("resnet18", "tf_efficientnet_lite0", "mobilenetv3_small_100", "mobilenetv4_conv_small")
_BACKBONE_SHAPE = (3, 96, 96)
_IN_BFLOAT16_ON_A_CPU = ("elastic", "resnet", *_BACKBONES)
_PATHS = 3


def checks(bench: Bench) -> Iterator[Check]:
    for name in ("elastic", "nb201") if bench.is_quick else SPACES:
        networks = functools.partial(_networks_of, name, 1 if bench.is_quick else _PATHS)
        yield f"gradients: {name}", functools.partial(_compare, networks, _SHAPES.input_shape, _runtimes(bench, name))
    for name in () if bench.is_quick else _BACKBONES:
        networks = functools.partial(_backbone, name)
        yield f"gradients: {name}", functools.partial(_compare, networks, _BACKBONE_SHAPE, _runtimes(bench, name))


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
    parts = [one.failure or f"{key} {one.error:.2%} off ({one.allowed:.0%} allowed)" for key, one in worst.items()]
    figures = {precision: one._asdict() for precision, one in worst.items()}
    return Outcome(all(one.agrees for one in worst.values()), ", ".join(parts), figures)
