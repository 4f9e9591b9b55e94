"""A network at one input size, with all that can be cut from it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.models.cuts import structure
from netcarve.models.cuts.channels import Group, find_channels
from netcarve.models.cuts.costs import Work, work_of
from netcarve.models.cuts.graph import BATCH, Step, ancestors
from netcarve.models.cuts.labels import DROP, END, KEEP, NATURAL_END, block_label, group_label
from netcarve.models.cuts.recording import record
from netcarve.models.cuts.steps import to_steps

Cut = Mapping[str, Any]


def noise(count: int, input_shape: Sequence[int]) -> Tensor:
    """Return the same inputs every time, without drawing from the global generator."""
    return torch.randn(count, *input_shape, generator=torch.Generator().manual_seed(count))


class Trace:
    """The graph of a network, and a label for each choice that a cut makes in it.

    Args:
        network: In eval mode, on the CPU.
        input_shape: The shape of one picture.
        ends: The early ends to offer, if they must be those of another trace.

    Attributes:
        heads: The linear layer that gives the scores, for each value of the label `END`.
        groups: The group behind each label whose value is the number of units that stay.
        residuals: The block behind each label whose value is `KEEP` or `DROP`.
        stays_whole: Why, for each layer whose outputs cannot be cut.
        whole: The cut that takes nothing out.
    """

    def __init__(self, network: nn.Module, input_shape: Sequence[int], ends: Sequence[str] | None = None) -> None:
        recordings = (record(network, noise(count, input_shape)) for count in (BATCH, BATCH + 1))
        steps = to_steps(network, *recordings)
        self.gives_probabilities = steps[-1].kind == "softmax"
        self.steps = structure.with_head(steps)
        self.residuals = {block_label(block.name): block for block in structure.residuals(self.steps)}
        self.heads = {NATURAL_END: self.steps[-1]}
        self.feature_maps = structure.feature_maps(self.steps)
        self.ends = tuple(structure.stage_ends(self.feature_maps) if ends is None else ends)
        for name in self.ends:
            self.steps += structure.exit_steps(self.feature_maps[name], name)
            self.heads[name] = self.steps[-1]

        self.axes, groups, self.unit_count, self.stays_whole = find_channels(self.steps, list(self.heads.values()))
        self.groups = _labelled(groups)
        self.sizes = {label: len(group.units) for label, group in self.groups.items()}
        self.whole = {END: NATURAL_END, **dict.fromkeys(self.residuals, KEEP), **self.sizes}
        self._shares = self._count_shares()
        self._labels = {step: list({*self.labels_of(step, *step.inputs)}) for step in self.steps}
        self._work: dict[tuple, Work] = {}
        self._paths: dict[tuple, tuple[list[Step], set[str]]] = {}

    def _count_shares(self) -> dict[Step, dict[str, int]]:
        """Return, for each step, how many of its channels go with one unit of each group."""
        label_of = {int(group.units[0]): label for label, group in self.groups.items()}
        firsts = np.array(list(label_of), int)
        return {
            step: Counter(label_of[unit] for unit in axis.ids[np.isin(axis.ids, firsts, kind="table")].tolist())
            for step, axis in self.axes.items()
        }

    @property
    def weight_shapes(self) -> dict[str, torch.Size]:
        return {step.name: step.weights["weight"].shape for step in self.steps if "weight" in step.weights}

    def labels_of(self, *steps: Step) -> list[str]:
        """Return the labels on which the shapes of these steps' results depend."""
        return [label for step in steps for label in self._shares.get(step, ())]

    def count_readers(self, label: str) -> int:
        """Return how many layers of the whole network read a group's channels."""
        readers = [step for step in self.path(self.whole) if step.reads_all_channels]
        return len([step for step in readers if label in self._shares.get(step.inputs[0], ())])

    def shape(self, step: Step, cut: Cut) -> tuple[int, ...]:
        """Return the shape of a step's result in a cut."""
        if step not in self.axes:
            return step.shape
        dim = self.axes[step].dim
        lost = sum(count * (self.sizes[label] - cut[label]) for label, count in self._shares[step].items())
        return (*step.shape[:dim], step.shape[dim] - lost, *step.shape[dim + 1 :])

    def work(self, cut: Cut) -> Work:
        """Add up the work of all of a cut but its head. A search asks thousands of times, so each step's is kept."""
        values = dict(cut)
        parts = []
        for step in self.path(values)[:-1]:
            key = (step, *[values[label] for label in self._labels[step]])
            if key not in self._work:
                inputs = [self.shape(source, values) for source in step.inputs]
                self._work[key] = work_of(step, inputs, self.shape(step, values))
            parts.append(self._work[key])
        params, macs, blocks = zip(*parts)
        return Work(sum(params), sum(macs), [block for some in blocks for block in some])

    def bypasses(self, cut: Cut) -> dict[Step, Step]:
        """Map the sum of each block that a cut drops to its shortcut."""
        return {block.sum: block.shortcut for label, block in self.residuals.items() if cut[label] == DROP}

    def path(self, cut: Cut) -> list[Step]:
        """Return the steps that a cut runs, in order. The last is its head."""
        return self._path(cut)[0]

    def labels_in_use(self, cut: Cut) -> set[str]:
        """Return the labels that make a difference to a cut, and not those of what it has dropped."""
        return self._path(cut)[1]

    def _path(self, cut: Cut) -> tuple[list[Step], set[str]]:
        bypasses = self.bypasses(cut)
        key = (cut[END], *bypasses)
        if key not in self._paths:
            needed = ancestors([self.heads[cut[END]]], bypasses)
            read = {source for step in needed for source in step.inputs}
            for total in reversed(bypasses):  # a dropped block may be the shortcut of the next
                if total in read:
                    read.add(bypasses[total])
            labels = {END, *self.labels_of(*needed)}
            labels.update(label for label, block in self.residuals.items() if block.sum in read)
            self._paths[key] = [step for step in self.steps if step in needed], labels
        return self._paths[key]


def _labelled(groups: list[Group]) -> dict[str, Group]:
    labelled = {}
    parts: Counter[str] = Counter()
    for group in groups:
        parts[group.layer] += 1
        name = group.layer if parts[group.layer] == 1 else f"{group.layer}, part {parts[group.layer]}"
        labelled[group_label(name, len(group.units), group.noun)] = group
    return labelled
