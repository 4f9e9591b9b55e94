"""The whole network, with a head for the run's classes. Cuts are ranked by it, scored against it and taught by it."""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from netcarve.engine.placement import to_channels_last
from netcarve.methods.transfer import head
from netcarve.methods.transfer.head import HeadDecision
from netcarve.methods.transfer.probe import features_of, probe_pictures, ridge
from netcarve.models.cuts.building import Builder
from netcarve.models.cuts.space import CutSpace
from netcarve.space import Architecture
from netcarve.training.context import Context
from netcarve.training.evaluation import recalibrate

_PICTURES_PER_CLASS = 5  # that show which output stands for which class
_FEWEST_PICTURES = 96
_CALIBRATION_PICTURES = 128


class Teacher(NamedTuple):
    """The network in eval mode and on the run's device, how it was built, and what became of its head."""

    network: nn.Sequential
    builder: Builder
    head: HeadDecision


def create_teacher(space: CutSpace, architecture: Architecture, context: Context) -> Teacher:
    """Build the uncut network. Its head is put in the order of the classes, or else replaced by a linear probe."""
    builder = space.builder(architecture)
    network = space.assemble(builder).requires_grad_(False)
    to_channels_last(network, context.train.device).eval()
    classes = context.task.classes
    decision = head.by_names(space.outputs, space.pretrained.classes, classes) or _test_head(network, context)
    layer = cast(nn.Linear, network[-1])
    if decision.order:
        weight, bias = layer.weight[decision.order], layer.bias[decision.order]
    else:
        recalibrate(network, context, _CALIBRATION_PICTURES)
        sample = features_of(network[:-1], context, probe_pictures(len(classes), len(context.train)), batch_stats=False)
        _, _, weight, bias = ridge(*sample, context.task)
    layer.load_state_dict({"weight": weight, "bias": bias})
    return Teacher(network.eval(), builder, decision)


def _test_head(network: nn.Sequential, context: Context) -> HeadDecision:
    classes = context.task.classes
    count = max(_FEWEST_PICTURES, _PICTURES_PER_CLASS * len(classes))
    sample = features_of(network[:-1], context, count, batch_stats=False)
    logits = head_outputs(network, sample.features)
    return head.by_evidence(logits, sample.labels, classes, ridge(*sample, context.task).accuracy)


@torch.no_grad()
def head_outputs(network: nn.Sequential, features: Tensor) -> Tensor:
    """Apply a network's head to features that are on the CPU."""
    layer = cast(nn.Linear, network[-1])
    return torch.nn.functional.linear(features, layer.weight.cpu(), layer.bias.cpu())
