"""The continuous relaxation of a supernet: each choice mixes its candidates by a softmax of learnt logits."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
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
    """What DARTS needs to know of one label. `absent`, `skips` and `learned` hold indices into its values."""

    values: tuple[Any, ...]
    absent: frozenset[int] = frozenset()  # operations that output zero, and are never picked
    skips: frozenset[int] = frozenset()
    learned: frozenset[int] = frozenset()  # operations that have weights
    is_layer: bool = False
    inputs: int = 0  # how many an input choice is offered
    chosen: int | None = None  # how many of them it keeps, if that is fixed
    edges: tuple[str, ...] = ()  # the layer choices that its inputs go through


def decisions(model: nn.Module) -> dict[str, Decision]:
    """Return the decision of each label. Refuse a space whose choices cannot all be mixed."""
    options = choices(model)
    labelled_choices = labelled(model)
    label_of = {choice: label for label, choice in labelled_choices}
    picks_none = any(getattr(module, "may_pick_none", False) for module in model.modules())
    result: dict[str, Decision] = {}
    for label, choice in labelled_choices:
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
            decision = _decision(choice, label_of)
            result[label] = replace(decision, absent=frozenset()) if picks_none else decision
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


def bulkiest(choice: LayerChoice, count: int) -> list[Any]:
    """Return the values of the `count` candidates that have most modules and parameters, and so need most memory."""
    sizes = {
        value: (len(list(layer.modules())), sum(p.numel() for p in layer.parameters()))
        for value, layer in zip(choice.values, choice.candidates)
    }
    return sorted(sizes, key=sizes.__getitem__)[-count:]


class Logits(nn.Module):
    """The architecture parameters: a row of logits for each label, which sets the mixtures of its choices.

    A node whose edges are layer choices has logits of its own only with `weigh_edges`, as in PC-DARTS. Subclasses
    make the successors of DARTS, by changing how logits become mixtures or what else moves the logits.
    """

    betas = (0.5, 0.999)  # Adam's
    one_path = False  # whether a pass runs one path, so that the batch norms' running statistics suit none

    def __init__(self, model: nn.Module, weigh_edges: bool = False) -> None:
        super().__init__()
        self.decisions = decisions(model)
        self.choices = [(label, choice) for label, choice in labelled(model) if isinstance(choice, Mixable)]
        sizes = {label: choice.candidate_count for label, choice in self.choices}
        self.labels = [label for label in sizes if weigh_edges or not self.decisions[label].edges]
        self.rows = nn.ParameterList(1e-3 * torch.randn(sizes[label]) for label in self.labels)
        self.ones: Tensor
        self.register_buffer("ones", torch.ones(max(sizes.values())), persistent=False)
        self.shares: dict[Choice, float] = {}  # the share of the channels that a layer choice samples
        self.seed: int | None = None
        self.fraction, self.tuning = 0.0, False

    def begin(self, seed: int | None, fraction: float, tuning: bool) -> None:
        """Prepare a step of the weights or, if `tuning`, of the logits, when `fraction` of the search is done.

        Without a seed, nothing is drawn at random.
        """
        self.seed = seed
        self.fraction, self.tuning = fraction, tuning

    def mean(self, row: Tensor) -> Tensor:
        """Return the expected mixture weights of a row of logits."""
        return row.softmax(0)

    def mixtures(self) -> dict[str, Tensor]:
        """Return each label's mixture weights for this step."""
        return {label: self.mean(row) for label, row in zip(self.labels, self.rows)}

    def set(self, label: str, choice: Mixable, weights: Tensor | None, skip_dropout: float) -> None:
        """Give a choice its mixture weights. Without any, each candidate has a weight of one."""
        weights = self.ones[: choice.candidate_count] if weights is None else weights
        if isinstance(choice, LayerChoice):
            choice.mix(weights, skip_dropout, self.shares.get(choice, 1.0))
        else:
            choice.mix(weights)

    def mix(self, skip_dropout: float = 0.0) -> None:
        weights = self.mixtures()
        for label, choice in self.choices:
            self.set(label, choice, weights.get(label), skip_dropout)

    def penalty(self) -> Tensor | None:
        """Return the term, if any, that is added to the loss of the logits."""
        return None

    def updating(self) -> AbstractContextManager[None]:
        """Return a context that surrounds each update of the logits."""
        return nullcontext()

    def probabilities(self) -> dict[str, list[float]]:
        return {label: self.mean(row.detach().cpu()).tolist() for label, row in zip(self.labels, self.rows)}


@contextmanager
def learning(parameters: list[nn.Parameter], learns: bool) -> Iterator[None]:
    """Within this block, these parameters get gradients, or cost nothing in a backward pass."""
    previous = [parameter.requires_grad for parameter in parameters]
    for parameter in parameters:
        parameter.requires_grad_(learns)
    try:
        yield
    finally:
        for parameter, required in zip(parameters, previous):
            parameter.requires_grad_(required)
