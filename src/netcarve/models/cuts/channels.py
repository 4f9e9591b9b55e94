"""Finds the channels that can be taken out of a graph, and those that must go together.

Each layer gives its output channels new ids, which are followed along one dimension of every later tensor. Where
two channels meet, as in a sum, their ids are linked. A set of linked channels is a *unit*, which stays or goes as
one: a channel with those that shortcuts add to it, a group of a grouped convolution, or an attention head. Units
that occur equally often in the same tensors form a *group*, so a cut's cost depends only on how many of each
group it keeps. An operation that is not understood pins its inputs' channels, which then stay.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from netcarve.models.cuts.graph import DENSE_KINDS, LAYER_KINDS, PerPicture, Step

_ELEMENTWISE = {"relu6", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "elu", "mish", "softplus", "square"}
_ELEMENTWISE |= {"rsub", "selu", "celu", "where", "masked_fill", "to"}
SPATIAL = {"max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "adaptive_max_pool2d", "interpolate"}
REDUCTIONS = {"mean", "sum", "var", "std", "amax", "amin", "linalg_vector_norm"}
PRODUCTS = {"matmul", "scaled_dot_product_attention"}


class Axis(NamedTuple):
    """The dimension of a tensor along which its channels lie, and the id or unit of each."""

    dim: int
    ids: np.ndarray


@dataclass(frozen=True, eq=False)
class Group:
    """Units of which any may be taken out.

    Attributes:
        layer: The name of the first layer that gives them.
        units: Their numbers.
        channels: How many of that layer's outputs belong to each.
        noun: What they are called: "channels", "groups" or "heads".
    """

    layer: str
    units: np.ndarray
    channels: int
    noun: str


class Channels(NamedTuple):
    axes: dict[Step, Axis]  # with the unit of each channel
    groups: list[Group]
    unit_count: int
    stays_whole: dict[str, str]  # why, for each layer whose outputs cannot be cut


def is_elementwise(step: Step) -> bool:
    return step.kind in _ELEMENTWISE or (step.operator is not None and torch.Tag.pointwise in step.operator.tags)


def find_channels(steps: list[Step], heads: list[Step]) -> Channels:
    """Analyse a graph. `heads` are the layers that give the class scores, whose outputs all stay."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    tracker = _Tracker(steps)
    for step in steps:
        tracker.follow(step)
    for head in heads:
        del tracker.axes[head]
    first, second = (np.concatenate(side) for side in zip(*tracker.links))
    links = coo_array((np.ones(len(first), bool), (first, second)), shape=(tracker.count, tracker.count))
    unit_count, unit_of = csgraph.connected_components(links, directed=False)
    axes = {step: Axis(axis.dim, unit_of[axis.ids]) for step, axis in tracker.axes.items()}
    reasons = {unit: reason for ids, reason in reversed(tracker.pins) for unit in unit_of[ids].tolist()}
    attended = {unit for step, axis in axes.items() if step.kind in PRODUCTS for unit in axis.ids.tolist()}

    groups = _group(steps, axes, set(reasons), attended)
    can_go = {unit for group in groups for unit in group.units.tolist()}
    stays_whole = {}
    for step in steps:
        units = axes[step].ids.tolist() if step.kind in DENSE_KINDS and step in axes else []
        if len(units) > 1 and can_go.isdisjoint(units):
            tied = "its channels are tied to each other, by reshapes or groups"
            stays_whole[step.name] = next((reasons[unit] for unit in units if unit in reasons), tied)
    return Channels(axes, groups, unit_count, stays_whole)


def _group(steps: list[Step], axes: dict[Step, Axis], pinned: set[int], attended: set[int]) -> list[Group]:
    distinct: dict[bytes, Step] = {}  # most steps pass their input's channels on, and add nothing
    for step in steps:
        if step in axes and (step.kind in DENSE_KINDS or step.kind in ("cat", "narrow", "reshape")):
            distinct.setdefault(axes[step].ids.tobytes(), step)
    places = defaultdict(list)  # a step for each time that a unit occurs in it
    for step in distinct.values():
        for unit in axes[step].ids.tolist():
            places[unit].append(step)
    alike = defaultdict(list)
    for unit, where in places.items():
        if unit not in pinned:
            alike[tuple(where)].append(unit)

    groups = []
    for signature, units in alike.items():
        layer = next((step for step in signature if step.kind in DENSE_KINDS), None)
        if layer and len(units) > 1:
            channels = signature.count(layer)
            noun = "channels" if channels == 1 else "groups"
            groups.append(Group(layer.name, np.array(units), channels, "heads" if units[0] in attended else noun))
    return groups


class _Tracker:
    def __init__(self, steps: list[Step]) -> None:
        self.axes: dict[Step, Axis] = {}
        self.count = 0
        self.links = [(np.zeros(0, int), np.zeros(0, int))]
        self.pins: list[tuple[np.ndarray, str]] = []
        self._users = Counter(source for step in steps for source in step.inputs)

    def follow(self, step: Step) -> None:
        """Work out the channels of a step's result from those of its inputs."""
        if step.kind in DENSE_KINDS:
            axis: Axis | None = self._layer(step)
        elif not any(source in self.axes for source in step.inputs):
            return
        elif step.kind in LAYER_KINDS:
            axis = self._norm(step)
        elif is_elementwise(step) or step.kind == "expand":
            axis = self._broadcast(step, len(step.shape))
        elif step.kind in PRODUCTS and not step.kwargs.get("enable_gqa"):
            axis = self._broadcast(step, len(step.shape) - 2)
        elif step.kind == "cat":
            axis = self._concatenate(step)
        elif self._is_statistic_of_channels(step):
            return
        elif len(step.inputs) == 1:
            axis = self._rearrange(step, self.axes[step.inputs[0]])
        else:
            axis = None
        if axis is not None:
            self.axes[step] = axis
            return
        for source in step.inputs:
            self._pin(source, f"netcarve cannot follow its channels through {step.kind}")

    def _new_ids(self, count: int) -> np.ndarray:
        self.count += count
        return np.arange(self.count - count, self.count)

    def _link(self, first: np.ndarray, second: np.ndarray) -> None:
        first, second = np.broadcast_arrays(first, second)
        self.links.append((first.ravel(), second.ravel()))

    def _pin(self, step: Step, reason: str) -> None:
        if step in self.axes:
            self.pins.append((self.axes[step].ids, reason))

    def _ids(self, step: Step, dim: int, reader: Step) -> np.ndarray:
        """Return the ids along one dimension of a tensor. They are pinned if it cannot be cut there."""
        if step in self.axes and self.axes[step].dim == dim:
            return self.axes[step].ids
        if step not in self.axes and self._can_follow_reader(step, dim):
            self.axes[step] = Axis(dim, self._new_ids(step.shape[dim]))
            if step.kind == "expand":
                source = step.inputs[0]
                self._link(self.axes[step].ids, self._ids(source, dim + len(source.shape) - len(step.shape), reader))
            return self.axes[step].ids
        name = reader.name or reader.kind
        self._pin(step, f"{name} works along another dimension than its channels")
        ids = self._new_ids(step.shape[dim])
        self.pins.append((ids, f"{name} joins its channels to those of a tensor that stays whole"))
        return ids

    def _can_follow_reader(self, step: Step, dim: int) -> bool:
        """Return whether a tensor is a constant, such as a class token, which is cut as what it meets is."""
        if step.kind == "expand" and self._users[step] == 1:
            source = step.inputs[0]
            dim += len(source.shape) - len(step.shape)
            return source.kind == "constant" and dim >= 0 and source.shape[dim] > 1
        return step.kind == "constant"

    def _layer(self, step: Step) -> Axis:
        dim = 1 if step.kind == "conv" else len(step.shape) - 1
        inputs = self._ids(step.inputs[0], dim, step)
        outputs = self._new_ids(step.shape[dim])
        groups = step.kwargs.get("groups", 1)
        if groups > 1:
            self._link(inputs.reshape(groups, -1), inputs.reshape(groups, -1)[:, :1])
            self._link(outputs.reshape(groups, -1), inputs.reshape(groups, -1)[:, :1])
        return Axis(dim, outputs)

    def _norm(self, step: Step) -> Axis:
        dim = len(step.shape) - 1 if step.kind == "layer_norm" else 1
        ids = self._ids(step.inputs[0], dim, step)
        groups = step.kwargs.get("num_groups", 1)
        if groups > 1:
            self._link(ids.reshape(groups, -1), ids.reshape(groups, -1)[:, :1])
        return Axis(dim, ids)

    def _broadcast(self, step: Step, free_dims: int) -> Axis | None:
        """Link the inputs of an operation that treats each place in its first `free_dims` dimensions apart."""
        rank = len(step.shape)
        tracked = [source for source in step.inputs if source in self.axes and len(self.axes[source].ids) > 1]
        if not tracked:
            return None
        axis = self.axes[tracked[0]]
        dim = axis.dim + rank - len(tracked[0].shape)
        if dim >= free_dims:
            return None
        for source in step.inputs:
            own_dim = dim + len(source.shape) - rank
            if own_dim >= 0 and source.shape[own_dim] > 1:
                self._link(axis.ids, self._ids(source, own_dim, step))
            else:
                self._pin(source, f"{step.kind} works along another dimension than its channels")
        return Axis(dim, axis.ids)

    def _concatenate(self, step: Step) -> Axis | None:
        parts, dim = step.args
        if any(part in self.axes and self.axes[part].dim == dim for part in parts):
            return Axis(dim, np.concatenate([self._ids(part, dim, step) for part in parts]))
        return self._broadcast(step, len(step.shape))

    def _is_statistic_of_channels(self, step: Step) -> bool:
        """Return whether a step reduces over channels, as a layer norm that is written out does. Any number will do."""
        source = step.inputs[0]
        return step.kind in REDUCTIONS and self.axes[source].dim in (_dims_touched(step, len(source.shape)) or ())

    def _rearrange(self, step: Step, axis: Axis) -> Axis | None:
        """Follow an operation on one tensor. Return None if it is not understood."""
        dim, ids = axis
        rank = len(step.inputs[0].shape)
        if step.kind == "reshape":
            return self._reshape(step, axis)
        if step.kind == "permute":
            return Axis(step.args[1].index(dim), ids)
        if step.kind == "narrow":
            _, along, start, length = step.args
            return Axis(dim, ids[start : start + length]) if along == dim else axis
        touched = _dims_touched(step, rank)
        if touched is None or dim in touched:
            return None
        if len(step.shape) < rank:
            dim -= len([other for other in touched if other < dim])
        return Axis(dim, ids)

    def _reshape(self, step: Step, axis: Axis) -> Axis | None:
        """Follow channels into the dimension that they merge into, or one of those that they split into.

        A split is taken for (..., heads, channels of a head), so whole heads are what can go. From (N, 197, 384) to
        (N, 197, 6, 64), the new axis is the one of size 6, and each of its ids is linked to 64 of the old ones.
        """
        # In the flattened tensor, the channel changes every `inner` values, and they start over every `outer` values.
        inner = math.prod(step.inputs[0].shape[axis.dim + 1 :])
        outer = inner * len(axis.ids)
        strides = [math.prod(step.shape[dim + 1 :]) for dim in range(len(step.shape))]
        overlapping = [
            dim
            for dim, (size, stride) in enumerate(zip(step.shape, strides))
            if size > 1 and stride < outer and stride * size > inner and step.args[1][dim] != PerPicture(1)
        ]
        if not overlapping:
            return None
        dim = overlapping[-2] if len(overlapping) > 1 else overlapping[0]
        size = step.shape[dim]
        stride = strides[dim]
        # At these places in the flattened tensor, every old channel meets every new one that it shares values with.
        offsets = np.arange(0, math.lcm(outer, stride * size), math.gcd(inner, stride))
        ids = self._new_ids(size)
        self._link(ids[offsets // stride % size], axis.ids[offsets // inner % len(axis.ids)])
        return Axis(dim, ids)


def _dims_touched(step: Step, rank: int) -> list[int] | None:
    """Return the dimensions along which an operation mixes or moves values, or None if that is not known."""
    if step.kind in SPATIAL:
        return [rank - 2, rank - 1]
    if step.kind in ("pad", "constant_pad_nd"):
        return [rank - 1 - index // 2 for index, amount in enumerate(step.args[1]) if amount]
    if step.kind in ("select", "slice", "softmax", "log_softmax", "flip", *REDUCTIONS, "roll"):
        position = 2 if step.kind in ("roll", "linalg_vector_norm") else 1
        dims = step.args[position] if len(step.args) > position else None
        if dims is None or dims == [] or isinstance(dims, bool):
            return None
        return [dim % rank for dim in ([dims] if isinstance(dims, int) else dims)]
    return None
