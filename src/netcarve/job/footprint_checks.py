"""A run for LiteRT: whether its networks convert, and what they measure on a microcontroller's runtime."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import nn

from netcarve.errors import InputError
from netcarve.export.bundle import as_shipped
from netcarve.export.targets.catalogue import device_target
from netcarve.export.targets.litert import LiteRtInt8, Micro
from netcarve.export.targets.onnx import to_onnx
from netcarve.job.request import Request
from netcarve.limits import Footprint, Limits
from netcarve.methods.plan import Plan, Problem

_ROUNDS = 5


def measure_footprint(network: nn.Module, input_shape: Sequence[int]) -> Footprint:
    """Return what a network will take, whatever its weights come to be."""
    target = Micro()
    content = target.write(as_shipped(network, input_shape[0]), input_shape)
    return Footprint(ram=target.describe(content)["arena_bytes"], flash=len(content))


def require_convertible(request: Request, problem: Problem) -> None:
    """Refuse a space with a layer that the run's target lacks."""
    if request.target is None:
        return
    target = device_target(request.target, bool(request.int8))()
    space = problem.space(problem.limits)
    input_shape = problem.shapes.input_shape
    given = problem.architecture
    for architecture in space.covering_architectures() if given is None else [space.adopt(given)]:
        with torch.random.fork_rng(devices=[]):
            network = as_shipped(space.network(architecture), input_shape[0])
        target.write(network, input_shape)
    to_onnx(target.twin if isinstance(target, LiteRtInt8) else network, input_shape)  # the run ships that too


def plan_that_fits(problem: Problem, make_plan: Callable[[Problem], Plan]) -> Plan:
    """Return a plan whose typical network really fits. Each that measures too large corrects the predictions."""
    for _ in range(_ROUNDS):
        plan = make_plan(problem)
        if not plan.limits.is_micro:
            return plan
        space = problem.space(plan.limits, problem.space_options | plan.space_options)
        architecture = plan.shortlist[0] if plan.shortlist else space.baseline()
        with torch.random.fork_rng(devices=[]):
            measured = measure_footprint(space.network(architecture), problem.shapes.input_shape)
        if plan.limits.fraction_used(measured._asdict()) <= 1:
            return plan
        problem = replace(problem, limits=problem.limits.corrected(space.blocks(architecture), measured))
    raise InputError(f"The network takes {measured}, over the limit of {plan.limits}. Raise the limit.")


def require_fit(limits: Limits, network: nn.Module, input_shape: Sequence[int]) -> None:
    """Refuse a network that new classes have made too large."""
    if limits.is_micro and limits.fraction_used((measured := measure_footprint(network, input_shape))._asdict()) > 1:
        raise InputError(
            f"With these classes the network takes {measured}, over the run's limit of {limits}. Find one that fits "
            "with netcarve search."
        )
