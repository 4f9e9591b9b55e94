"""Lists a space's choices, and draws, activates and extracts one path through them."""

import copy
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from netcarve.errors import InputError
from netcarve.space.architecture import Architecture
from netcarve.space.choice import Choice, LayerChoice
from netcarve.space.layers import Elastic
from netcarve.space.readers import parse_values
from netcarve.space.values import Variable
from netcarve.wrappers import unwrapped

Options = Mapping[str, Sequence[Any]]


def labelled(model: nn.Module) -> list[tuple[str, Choice]]:
    """Return each choice of a model with its label."""
    return [(m.label or path or "root", m) for path, m in unwrapped(model).named_modules() if isinstance(m, Choice)]


def choices(model: nn.Module) -> dict[str, tuple[Any, ...]]:
    """Return the allowed values of each label of the supernet `model`, in the order of definition."""
    return _options(labelled(model))


def _options(pairs: list[tuple[str, Choice]]) -> dict[str, tuple[Any, ...]]:
    options: dict[str, tuple[Any, ...]] = {}
    for label, choice in pairs:
        if set(options.setdefault(label, choice.values)) != set(choice.values):
            raise InputError(
                f"Two choices share the label {label!r} but differ in values: {options[label]} and "
                f"{choice.values}. Give them the same values, or labels of their own."
            )
    return options


def sample(model: nn.Module, generator: torch.Generator | random.Random | int | None = None) -> Architecture:
    """Return an architecture whose every value is drawn uniformly.

    Args:
        model: The supernet.
        generator: A seed or a generator. None uses PyTorch's global generator.
    """
    rng = random.Random(generator) if isinstance(generator, int) else generator

    def draw(values: Sequence[Any]) -> Any:
        if isinstance(rng, random.Random):
            return rng.choice(values)
        return values[int(torch.randint(len(values), (), generator=rng, device="cpu"))]

    return Architecture({label: draw(values) for label, values in choices(model).items()})


def narrow(model: nn.Module, kept: Options) -> None:
    """Remove from the layer choices with these labels every candidate that is not listed."""
    for label, choice in labelled(model):
        choice.label = label  # a path would change as candidates go
        if isinstance(choice, LayerChoice) and label in kept:
            choice.keep(kept[label])


def activate(model: nn.Module, architecture: Mapping[str, Any]) -> None:
    """Make a supernet run one path.

    Args:
        model: The supernet.
        architecture: A value for each label. Nothing changes unless all are valid.
    """
    select(labelled(model), architecture)


def select(pairs: list[tuple[str, Choice]], architecture: Mapping[str, Any]) -> None:
    """Do as `activate` does, on a result of `labelled` that the caller keeps, to save the walk at every step."""
    values = parse_values(pairs, architecture)
    check(_options(pairs), values)
    for label, choice in pairs:
        choice.select(values[label])


def check(options: Options, architecture: Mapping[str, Any]) -> None:
    """Raise `InputError` unless the architecture gives each label, and no other, an allowed value."""
    for label in architecture:
        if label not in options:
            raise InputError(f"The space has no choice {label!r}. Its labels are {', '.join(options)}.")
    for label, allowed in options.items():
        if label not in architecture or architecture[label] not in allowed:
            problem = f"is {architecture[label]!r}" if label in architecture else "is missing"
            shown = allowed if isinstance(allowed, range) else list(allowed)
            raise InputError(f"In the architecture, {label!r} {problem}. Allowed: {shown}.")


def live_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules on the active path, each after those inside it."""
    if not isinstance(module, Elastic | Variable):
        children = module.live_children() if isinstance(module, Choice) else module.children()
        for child in children:
            yield from live_modules(child)
    yield module


def canonical(model: nn.Module, architecture: Mapping[str, Any]) -> Architecture:
    """Return the one spelling of a path, in which the choices that it never reaches take their first value."""
    with selected(model, architecture):
        pairs = labelled(model)
        inside = (m.modules() if isinstance(m, Elastic | Variable) else [m] for m in live_modules(model))
        live = {module for modules in inside for module in modules}
        reached = {label: choice.selection for label, choice in pairs if choice in live}
    return Architecture({label: reached.get(label, values[0]) for label, values in _options(pairs).items()})


@contextmanager
def selected(model: nn.Module, architecture: Mapping[str, Any] | None) -> Iterator[None]:
    """Activate a path within a block. None keeps the active one."""
    pairs = labelled(model)
    before = [choice.selection for _, choice in pairs]
    if architecture is not None:
        select(pairs, architecture)
    try:
        yield
    finally:
        for (_, choice), selection in zip(pairs, before):
            vars(choice)["selection"] = selection


def extract(model: nn.Module, architecture: Mapping[str, Any] | None = None) -> nn.Module:
    """Return a plain network with a copy of one path's weights, and the same outputs.

    Args:
        model: The supernet. It keeps its weights and its selections.
        architecture: The path, by default the active one.
    """
    # deepcopy takes whatever its memo holds for an object, so each choice turns into its plain form.
    memo: dict[int, Any] = {}
    model = unwrapped(model)
    with selected(model, architecture):
        for module in live_modules(model):
            if isinstance(module, Choice) and isinstance(module.selection, torch.Tensor):
                raise InputError(f"{module.label!r} holds a mixture, not one network. Pass an architecture.")
            if isinstance(module, Choice | Variable | Elastic) and id(module) not in memo:
                memo[id(module)] = plain = module.frozen(lambda inner: copy.deepcopy(inner, memo))
                if not isinstance(module, LayerChoice | Elastic):
                    plain.training = module.training
        return copy.deepcopy(model, memo)
