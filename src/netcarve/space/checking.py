"""Tries a space before any training, and says where it is at fault."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.errors import InputError
from netcarve.outputs import class_scores
from netcarve.own_code import blamed
from netcarve.space.architecture import Architecture
from netcarve.space.choice import Choice, InputChoice, LayerChoice, Mixable, Repeat
from netcarve.space.paths import activate, canonical, choices, labelled, sample

_RANDOM_PATHS, _MOST_STRAIGHT_PATHS, _MOST_TRIES = 8, 32, 300


def covering(model: nn.Module) -> list[Architecture]:
    """A few paths that take every value between them, nested ones too."""
    options = choices(model)
    longest = min(max(map(len, options.values()), default=1), _MOST_STRAIGHT_PATHS)
    straight = (
        Architecture({label: values[k % len(values)] for label, values in options.items()}) for k in range(longest)
    )
    drawn = (sample(model, seed) for seed in range(_RANDOM_PATHS))
    first = Architecture({label: values[0] for label, values in options.items()})
    nested = (
        first | way for way in itertools.islice(_ways_in(model, {}, {c: k for k, c in labelled(model)}), _MOST_TRIES)
    )
    return list(dict.fromkeys(canonical(model, path) for paths in (straight, drawn, nested) for path in paths))


def _ways_in(module: nn.Module, way: dict[str, Any], labels: dict[Any, str]) -> Iterator[dict[str, Any]]:
    """For each value of each choice inside another's candidate, the values that lead to it."""
    if isinstance(module, Choice) and way:
        yield from (way | {labels[module]: value} for value in module.values[:_MOST_STRAIGHT_PATHS])
    if isinstance(module, LayerChoice):
        for value, layer in zip(module.values, module.candidates):
            yield from _ways_in(layer, way | {labels[module]: value}, labels)
    else:
        for child in module.children():
            yield from _ways_in(
                child, way | ({labels[module]: max(module.values)} if isinstance(module, Repeat) else {}), labels
            )


def _shape(value: Any) -> str:
    return "x".join(map(str, value.shape[1:])) if isinstance(value, Tensor) else type(value).__name__


def _disagreements(model: nn.Module, x: Tensor) -> list[str]:
    """Each choice on the active path whose candidates, or inputs, differ in shape."""
    found: list[str] = []

    def compare(label: str, choice: Choice, inputs: tuple) -> None:
        shapes, what = {}, "candidates"
        if isinstance(choice, LayerChoice):
            for value, layer in zip(choice.values, choice.candidates):
                try:
                    shapes[value] = _shape(layer(*inputs))
                except RuntimeError:
                    shapes[value] = f"an error, on an input of {_shape(inputs[0])}"
        elif isinstance(choice, InputChoice) and not choice.layers and isinstance(inputs[0], list | tuple):
            shapes, what = {index: _shape(x) for index, x in enumerate(inputs[0]) if x is not None}, "inputs"
        if len(set(shapes.values())) > 1:
            each = "; ".join(f"{value!r} gives {shape}" for value, shape in shapes.items())
            found.append(f"The {what} of {label!r} disagree in shape: {each}.")

    with ExitStack() as hooks, suppress(Exception):
        for label, choice in labelled(model):
            hooks.enter_context(
                choice.register_forward_pre_hook(lambda c, inputs, label=label: compare(label, c, inputs))
            )
        model(x)
    return found


@torch.no_grad()
def check_space(model: nn.Module, input_shape: Sequence[int], classes: int, mixed: bool = False) -> None:
    """`mixed` is for a method that adds the candidates' outputs up. It leaves the model in eval mode."""
    x, size = torch.zeros(2, *input_shape), "x".join(map(str, input_shape))
    model.eval()
    for path in covering(model):
        activate(model, path)
        try:
            scores = class_scores(model(x))
            problem = None if scores.shape == (2, classes) else f"gives {_shape(scores)} scores for {classes} classes"
        except Exception as error:  # the user's code may fail in any way
            problem = f"fails ({type(error).__name__}: {str(error).strip().partition(chr(10))[0]})"
        if (problem or mixed) and (found := _disagreements(model, x)):
            raise InputError(f"{found[0]} Give them all one shape.")
        if problem:
            raise InputError(
                f"On pictures of {size}, the space {problem} along the path {dict(path)}. Mend it, or let a "
                "factory build(input_shape, classes) fit it to the data."
            )
    with blamed("A training pass through all the candidates at once" if mixed else "A training pass through the space"):
        for _, choice in labelled(model):
            if mixed and isinstance(choice, Mixable):
                choice.mix(torch.ones(choice.candidate_count))
        outputs, labels = model.train()(x), torch.zeros(2, dtype=torch.long)
        if inspect.ismethod(loss := getattr(model, "loss", None)):
            loss(x, outputs, labels)
        else:
            nn.functional.cross_entropy(class_scores(outputs), labels)
    model.eval()


@torch.no_grad()
def heaviest_path(model: nn.Module, input_shape: Sequence[int]) -> Architecture:
    """The path whose layers give the most values, as nearly as changing one choice at a time finds it."""
    x = torch.zeros(1, *input_shape)
    sizes: list[int] = []

    def weight(path: Architecture) -> int:
        activate(model, path)
        sizes.clear()
        with suppress(RuntimeError):
            model(x)
        return sum(sizes)

    def changes() -> Iterator[dict[str, Any]]:
        for label, values in choices(model).items():
            yield from ({label: value} for value in (values if len(values) <= 8 else (values[0], values[-1])))

    with ExitStack() as hooks:
        for layer in model.eval().modules():
            if hasattr(layer, "live") or not next(layer.children(), None):
                hooks.enter_context(layer.register_forward_hook(lambda _, __, y: sizes.append(getattr(y, "nbytes", 0))))
        most, best = max(((weight(path), path) for path in covering(model)), key=lambda pair: pair[0])
        for _, change in zip(range(_MOST_TRIES), changes()):
            if (found := weight(best | change)) > most:
                most, best = found, best | change
    return best
