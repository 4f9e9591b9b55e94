"""A supernet's choices as a softmax each: what they are, their logits, and how those set the mixtures."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.errors import InputError
from netcarve.space import InputChoice, LayerChoice, Zero
from netcarve.space.choice import Choice, Mixable
from netcarve.space.paths import choices, labelled

Probabilities = Mapping[str, list[float]]


@dataclass(frozen=True)
class Decision:
    """One label. `absent`, `skips` and `learned` hold places among its values."""

    values: tuple[Any, ...]
    absent: frozenset[int] = frozenset()
    skips: frozenset[int] = frozenset()
    learned: frozenset[int] = frozenset()
    is_layer: bool = False
    inputs: int = 0  # of an input choice
    chosen: int | None = None
    edges: tuple[str, ...] = ()  # the layer choices that its inputs go through


def decisions(model: nn.Module) -> dict[str, Decision]:
    """Refuses a space whose choices cannot all be mixed."""
    options, found = choices(model), labelled(model)
    label_of = {choice: label for label, choice in found}
    result: dict[str, Decision] = {}
    for label, choice in found:
        if len(choice.values) > 1 and not isinstance(choice, Mixable):
            raise InputError(
                f"This method mixes the outputs of candidates, but {label!r} is a choice of a value, such as a "
                "width. Use --method spos, or make it a LayerChoice."
            )
        if isinstance(choice, InputChoice) and choice.reduction == "concat" and len(choice.values) > 1:
            raise InputError(
                f"This method runs every input of {label!r} at once, and joined they would be too wide for the "
                "next layer. Use --method spos, or reduction='sum'."
            )
        if choice.values != options[label]:
            raise InputError(f"The choices labelled {label!r} list their values in different orders. Use one order.")
        if label not in result or (isinstance(choice, InputChoice) and not result[label].edges):
            result[label] = _decision(choice, label_of)
    if not any(len(decision.values) > 1 for decision in result.values()):
        raise InputError("The space has no choice to make. Put a LayerChoice or an InputChoice in it.")
    return result


def _decision(choice: Choice, label_of: Mapping[Any, str]) -> Decision:
    if isinstance(choice, InputChoice):
        is_node = all(isinstance(layer, LayerChoice) for layer in choice.layers)
        edges = tuple(label_of[layer] for layer in choice.layers if is_node)
        return Decision(choice.values, inputs=choice.n_candidates, chosen=choice.n_chosen, edges=edges)
    if not isinstance(choice, LayerChoice):
        return Decision(choice.values)
    named = list(enumerate(zip(choice.values, choice.candidates)))
    absent = frozenset(i for i, (name, layer) in named if isinstance(layer, Zero) or name == "none")
    skips = frozenset(i for i, (name, layer) in named if isinstance(layer, nn.Identity) or name == "skip_connect")
    learned = frozenset(i for i, (_, layer) in named if next(layer.parameters(), None) is not None) - skips
    return Decision(choice.values, absent, skips - absent, learned, is_layer=True)


class Logits(nn.Module):
    """A node whose edges are layer choices has logits of its own only with `weigh_edges`, as in PC-DARTS."""

    def __init__(self, model: nn.Module, weigh_edges: bool = False) -> None:
        super().__init__()
        self.decisions = decisions(model)
        self.choices = [(label, choice) for label, choice in labelled(model) if isinstance(choice, Mixable)]
        sizes = {label: choice.candidate_count for label, choice in self.choices}
        self.labels = [label for label in sizes if weigh_edges or not self.decisions[label].edges]
        self.rows = nn.ParameterList(1e-3 * torch.randn(sizes[label]) for label in self.labels)
        self.ones: Tensor
        self.register_buffer("ones", torch.ones(max(sizes.values())), persistent=False)
        self.shares: dict[Choice, float] = {}  # of the channels, for layer choices that sample them

    def mix(self, skip_dropout: float = 0.0) -> None:
        weights = {label: row.softmax(0) for label, row in zip(self.labels, self.rows)}
        for label, choice in self.choices:
            if isinstance(choice, LayerChoice):
                choice.mix(weights[label], skip_dropout, self.shares.get(choice, 1.0))
            else:
                choice.mix(weights[label] if label in weights else self.ones[: choice.candidate_count])

    def probabilities(self) -> dict[str, list[float]]:
        return {label: row.detach().cpu().softmax(0).tolist() for label, row in zip(self.labels, self.rows)}


@contextmanager
def learning(parameters: list[nn.Parameter], learns: bool) -> Iterator[None]:
    """Within this block, these parameters get gradients, or cost nothing in a backward pass."""
    before = [parameter.requires_grad for parameter in parameters]
    for parameter in parameters:
        parameter.requires_grad_(learns)
    try:
        yield
    finally:
        for parameter, was in zip(parameters, before):
            parameter.requires_grad_(was)
