"""The whole network, with a head for the run's classes. Cuts are ranked by it, scored against it and taught by it."""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from netcarve.data.dataset import CLASSES
from netcarve.engine import processes
from netcarve.engine.placement import to_training_layout
from netcarve.methods.transfer import head
from netcarve.methods.transfer.head import HeadDecision
from netcarve.methods.transfer.probe import features_of, probe_pictures, ridge
from netcarve.models.cuts.building import Builder
from netcarve.models.cuts.space import CutSpace
from netcarve.space import Architecture
from netcarve.training.context import Context

_PICTURES_PER_CLASS = 3
_FEWEST_PICTURES = 96


class Teacher(NamedTuple):
    """The whole network, and what became of its head.

    Attributes:
        network: In eval mode, on the run's device.
        builder: What built it.
        head: Whether its own head was kept, and why.
        logits: If so, what it gives for the first `compared_pictures`, in the order of the classes.
    """

    network: nn.Sequential
    builder: Builder
    head: HeadDecision
    logits: Tensor | None = None


def compared_pictures(classes: int, pictures: int) -> int:
    """Return on how many training pictures a trained head is compared with the labels, and each cut with that head."""
    return min(pictures, max(_FEWEST_PICTURES, _PICTURES_PER_CLASS * classes))


def create_teacher(space: CutSpace, architecture: Architecture, context: Context) -> Teacher:
    """Build the uncut network. Its head is put in the order of the classes, or else replaced by a linear probe."""
    builder = space.builder(architecture)
    network = space.assemble(builder).requires_grad_(False)
    to_training_layout(network, context.train.device).eval()
    layer = cast(nn.Linear, network[-1])
    classes = context.task.classes
    decision = head.by_names(space.outputs, space.pretrained.classes, classes)
    if context.task.label_kind != CLASSES:
        decision = HeadDecision(None, f"The head is replaced, for the task {context.task.label_kind}.")
    elif space.outputs == len(classes):
        count = compared_pictures(len(classes), len(context.train))
        sample = features_of(network[:-1], context, count, batch_stats=False)
        logits = head_outputs(network, sample.features)
        if decision is None:
            evidence = (logits, sample.labels, classes, ridge(*sample, context.task).accuracy)
            decision = processes.team().first(lambda: head.by_evidence(*evidence))
        if decision.is_kept:
            layer.load_state_dict({"weight": layer.weight[decision.order], "bias": layer.bias[decision.order]})
            return Teacher(network.eval(), builder, decision, logits[:, decision.order])

    assert decision is not None
    sample = features_of(network[:-1], context, probe_pictures(len(classes), len(context.train)), batch_stats=False)
    probe = ridge(*sample, context.task)
    layer.load_state_dict({"weight": probe.weight, "bias": probe.bias})
    return Teacher(network.eval(), builder, decision)


@torch.no_grad()
def head_outputs(network: nn.Sequential, features: Tensor) -> Tensor:
    """Apply a network's head to features that are on the CPU."""
    layer = cast(nn.Linear, network[-1])
    return torch.nn.functional.linear(features, layer.weight.cpu(), layer.bias.cpu())
