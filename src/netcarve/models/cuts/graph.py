"""A network as a graph of steps, each of which gives one tensor."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

BATCH = 2  # the batch size of every shape in a graph
DENSE_KINDS = ("conv", "linear")
LAYER_KINDS = (*DENSE_KINDS, "batch_norm", "layer_norm", "group_norm", "prelu")


class Untraceable(Exception):
    """The network does something that a graph cannot hold. The message completes "because ..."."""


@dataclass(frozen=True)
class PerPicture:
    """An argument that is the batch size times `count`."""

    count: int


@dataclass(eq=False, repr=False)
class Step:
    """One operation.

    Attributes:
        kind: "input", "constant", one of `LAYER_KINDS`, or the name of an operator.
        shape: That of its result.
        args: The operator's arguments, with a step in place of each tensor. A layer has only its input here.
        kwargs: The operator's keywords, or the arguments of a layer's class other than its sizes.
        weights: A layer's state dict, or a constant's "value".
        name: A layer's or a constant's path in the network.
        operator: The recorded operator, for a step that keeps the arguments that it was recorded with.
        is_learnt: Whether a constant is a parameter.
    """

    kind: str
    shape: tuple[int, ...]
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    name: str = ""
    operator: Any = None
    is_learnt: bool = False
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        self.inputs = [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Step)]

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name} {self.shape}>"

    @property
    def reads_all_channels(self) -> bool:
        """Whether it is a layer each of whose outputs is a weighted sum of all its input channels."""
        return self.kind in DENSE_KINDS and self.kwargs.get("groups", 1) == 1


def ancestors(outputs: Collection[Step], bypasses: Mapping[Step, Step] | None = None) -> set[Step]:
    """Return the outputs and all the steps that they need. A step in `bypasses` is replaced by the one it maps to."""
    found: set[Step] = set()
    waiting = list(outputs)
    while waiting:
        step = waiting.pop()
        if bypasses and step in bypasses:
            waiting.append(bypasses[step])
        elif step not in found:
            found.add(step)
            waiting += step.inputs
    return found
