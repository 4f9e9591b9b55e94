"""Finds the large parts of a graph: its classifier, its residual blocks, and the places where it can end early."""

import math
from typing import NamedTuple

import torch

from netcarve.models.cuts.channels import is_elementwise
from netcarve.models.cuts.graph import BATCH, DENSE_KINDS, LAYER_KINDS, PerPicture, Step, Untraceable
from netcarve.models.cuts.labels import NATURAL_END, common_path

_MOST_EXITS = 2


class Residual(NamedTuple):
    """A sum of a tensor and of a branch that is computed from it alone."""

    name: str
    sum: Step
    shortcut: Step
    last_layer: Step


def with_head(steps: list[Step]) -> list[Step]:
    """Return steps that end in a linear layer, which gives logits. One that changes nothing is added if need be."""
    steps = list(steps)
    if len(steps[-1].shape) < 2 or math.prod(steps[-1].shape[2:]) != 1 or steps[-1].shape[0] != BATCH:
        raise Untraceable(f"it gives {BATCH} pictures an output of shape {steps[-1].shape}, and not a row each")
    if steps[-1].kind in ("softmax", "log_softmax"):
        steps.pop()
    last = steps[-1]
    if last.kind == "linear" and len(last.shape) == 2:
        return steps
    outputs = last.shape[1]
    if len(last.shape) > 2:
        steps.append(_flattened(last))
    identity = {"weight": torch.eye(outputs)}
    return [*steps, Step("linear", (BATCH, outputs), [steps[-1]], weights=identity, name="(added head)")]


def _flattened(step: Step) -> Step:
    return Step("reshape", step.shape[:2], [step, [PerPicture(1), step.shape[1]]])


def exit_steps(end: Step, name: str) -> list[Step]:
    """Return the pool and the linear layer that make a network of the steps up to `end`."""
    pool = Step("adaptive_avg_pool2d", (*end.shape[:2], 1, 1), [end, 1])
    features = _flattened(pool)
    weights = {"weight": torch.zeros(1, end.shape[1])}
    return [pool, features, Step("linear", (BATCH, 1), [features], weights=weights, name=f"{name} exit")]


def feature_maps(steps: list[Step]) -> dict[str, Step]:
    """Return the feature maps through which all that follows passes, each by the name of the last layer before it."""
    last_use = {source: index for index, step in enumerate(steps) for source in step.inputs}
    maps = {}
    layer = None
    needed_until = 0  # by the steps before this one
    for index, step in enumerate(steps):
        if step.kind in DENSE_KINDS:
            layer = step
        is_only_way = needed_until <= index and step.kind != "constant"
        is_computed = step.kind in (*LAYER_KINDS, "cat") or is_elementwise(step)
        if layer and is_only_way and is_computed and _is_feature_map(step, layer):
            maps[f"{layer.name} (layer)" if layer.name == NATURAL_END else layer.name] = step
        if step.kind != "constant":
            needed_until = max(needed_until, last_use.get(step, 0))
    return maps


def _is_feature_map(step: Step, layer: Step) -> bool:
    """Return whether a tensor is laid out as N x C x H x W, judging by the last layer before it."""
    size = layer.shape[2:] if layer.kind == "conv" else layer.shape[1:-1]
    return len(step.shape) == 4 and step.shape[0] == BATCH and size in (step.shape[2:], (1, 1))


def stage_ends(maps: dict[str, Step]) -> list[str]:
    """Return the names of the feature maps that end the stages before the last, the latest first."""
    last_of_size = {step.shape[2:]: name for name, step in maps.items()}
    names = list(last_of_size.values())
    return names[-2::-1][:_MOST_EXITS] if len(names) > 1 else []


def residuals(steps: list[Step]) -> list[Residual]:
    """Return the residual blocks whose shortcut is the identity, so that the network works without them."""
    position = {step: index for index, step in enumerate(steps)}
    blocks: dict[str, Residual] = {}
    for step in steps:
        if step.kind != "add" or len(step.inputs) != 2 or step.kwargs:
            continue
        shortcut, end = sorted(step.inputs, key=position.__getitem__)
        layers = [part for part in _branch(shortcut, end, position) if part.kind in DENSE_KINDS]
        if layers and shortcut.shape == step.shape:
            name = _block_name(layers, steps)
            blocks.setdefault(name, Residual(name, step, shortcut, layers[-1]))
    return list(blocks.values())


def _block_name(layers: list[Step], steps: list[Step]) -> str:
    """Return the path of the module that holds just these layers, or else the first and the last of them."""
    path = common_path([layer.name for layer in layers])
    inside = [step for step in steps if step.kind in DENSE_KINDS and f"{step.name}.".startswith(f"{path}.")]
    return path if inside == layers else f"{layers[0].name} to {layers[-1].name}"


def _branch(shortcut: Step, end: Step, position: dict[Step, int]) -> list[Step]:
    """Return the steps from `shortcut` to `end` in order, or none if they need anything else that came before."""
    found: set[Step] = set()
    waiting = [end]
    while waiting:
        step = waiting.pop()
        if step is shortcut or step in found or step.kind == "constant":
            continue
        if position[step] < position[shortcut]:
            return []
        found.add(step)
        waiting += step.inputs
    return sorted(found, key=position.__getitem__)
