"""Tries a space before any training, and says where it is at fault."""

import functools
import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.errors import InputError, first_line
from netcarve.kernels.in_place import versions
from netcarve.outputs import class_scores
from netcarve.own_code import blamed
from netcarve.space.architecture import Architecture
from netcarve.space.choice import Choice, InputChoice, LayerChoice, Mixable, Repeat
from netcarve.space.paths import activate, canonical, choices, labelled, sample

_RANDOM_PATHS = 8
_MAX_VALUES = 32  # of one choice that are tried
_MAX_TRIES = 300


def covering_paths(model: nn.Module) -> list[Architecture]:
    """Return a few paths that between them take every value, of nested choices too."""
    options = choices(model)
    longest = min(max(map(len, options.values()), default=1), _MAX_VALUES)
    paths = [
        Architecture({label: values[k % len(values)] for label, values in options.items()}) for k in range(longest)
    ]
    paths += [sample(model, seed) for seed in range(_RANDOM_PATHS)]
    labels = {choice: label for label, choice in labelled(model)}
    paths += [paths[0] | route for route in itertools.islice(_nested_routes(model, {}, labels), _MAX_TRIES)]
    return list(dict.fromkeys(canonical(model, path) for path in paths))


def _nested_routes(module: nn.Module, route: dict[str, Any], labels: dict[Any, str]) -> Iterator[dict[str, Any]]:
    """Yield each value of each choice that lies inside another's candidate, with the values that lead to it."""
    if isinstance(module, Choice) and route:
        yield from (route | {labels[module]: value} for value in module.values[:_MAX_VALUES])
    if isinstance(module, LayerChoice):
        for value, layer in zip(module.values, module.candidates):
            yield from _nested_routes(layer, route | {labels[module]: value}, labels)
        return
    if isinstance(module, Repeat):
        route = route | {labels[module]: max(module.values)}
    for child in module.children():
        yield from _nested_routes(child, route, labels)


def _shape(value: Any) -> str:
    return "x".join(map(str, value.shape[1:])) if isinstance(value, Tensor) else type(value).__name__


def _compare_shapes(messages: list[str], label: str, choice: Choice, inputs: tuple) -> None:
    """Add a message if a choice's candidates, or its inputs, differ in shape."""
    shapes, what = {}, "candidates"
    if isinstance(choice, LayerChoice):
        for value, layer in zip(choice.values, choice.candidates):
            try:
                shapes[value] = _shape(layer(*inputs))
            except RuntimeError:
                shapes[value] = f"an error, on an input of {_shape(inputs[0])}"
    elif isinstance(choice, InputChoice) and not choice.layers and isinstance(inputs[0], list | tuple):
        shapes = {index: _shape(x) for index, x in enumerate(inputs[0]) if x is not None}
        what = "inputs"
    if len(set(shapes.values())) > 1:
        each = "; ".join(f"{value!r} gives {shape}" for value, shape in shapes.items())
        messages.append(f"The {what} of {label!r} disagree in shape: {each}.")


def _refuse_shape_mismatch(model: nn.Module, x: Tensor) -> None:
    """Raise an error about the first choice on the active path whose candidates, or inputs, differ in shape."""
    messages: list[str] = []
    with ExitStack() as hooks, suppress(Exception):
        for label, choice in labelled(model):
            hooks.enter_context(choice.register_forward_pre_hook(functools.partial(_compare_shapes, messages, label)))
        model(x)
    if messages:
        raise InputError(f"{messages[0]} Give them all one shape.")


@contextmanager
def _overwriting_choices(model: nn.Module) -> Iterator[list[str]]:
    """Yield a list that gathers the label of each layer choice that changes its input in place within the block."""
    labels: list[str] = []
    before: dict[nn.Module, list[int]] = {}

    def note(choice: nn.Module, inputs: tuple) -> None:
        before[choice] = versions(inputs)

    def compare(label: str, choice: nn.Module, inputs: tuple, output: Any) -> None:
        if versions(inputs) != before[choice]:
            labels.append(label)

    with ExitStack() as hooks:
        for label, choice in labelled(model):
            if isinstance(choice, LayerChoice):
                hooks.enter_context(choice.register_forward_pre_hook(note))
                hooks.enter_context(choice.register_forward_hook(functools.partial(compare, label)))
        yield labels


def _refuse_lost_gradient(model: nn.Module, x: Tensor, labels: list[str]) -> None:
    """Raise an error if the active path cannot train, because the choices `labels` overwrite what backward needs."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        with torch.enable_grad():
            torch.autograd.grad(class_scores(model(x.clone())).sum(), parameters, allow_unused=True)
    except (RuntimeError, ValueError) as error:  # any other failure is for the training pass to report
        if "modified by an inplace operation" in str(error):
            raise InputError(
                f"A candidate of {' or '.join(map(repr, dict.fromkeys(labels)))} changes its input in place, but the "
                "backward pass needs that input. Write x = x + y for x += y, and pass inplace=False."
            ) from error


@torch.no_grad()
def check_space(model: nn.Module, input_shape: Sequence[int], classes: int, mixed: bool = False) -> None:
    """Raise `InputError` unless a few paths and a training pass work. This leaves the model in eval mode.

    `mixed` is for a method that adds the candidates' outputs up.
    """
    x = torch.zeros(2, *input_shape)
    model.eval()
    for path in covering_paths(model):
        activate(model, path)
        try:
            with _overwriting_choices(model) as overwriting:
                scores = class_scores(model(x))
            problem = None if scores.shape == (2, classes) else f"gives {_shape(scores)} scores for {classes} classes"
        except Exception as error:  # the user's code may fail in any way
            problem = f"fails ({type(error).__name__}: {first_line(error)})"
        if problem or mixed:
            _refuse_shape_mismatch(model, x)
        if problem:
            raise InputError(
                f"On pictures of {_shape(x)}, the space {problem} along the path {dict(path)}. Mend it, or let a "
                "factory build(input_shape, classes) fit it to the data."
            )
        if overwriting:
            _refuse_lost_gradient(model, x, overwriting)
    with blamed("A training pass through all the candidates at once" if mixed else "A training pass through the space"):
        for _, choice in labelled(model):
            if mixed and isinstance(choice, Mixable):
                choice.mix(torch.ones(choice.candidate_count))
        outputs = model.train()(x)
        labels = torch.zeros(2, dtype=torch.long)
        loss = getattr(model, "loss", None)
        if inspect.ismethod(loss):
            loss(x, outputs, labels)
        else:
            nn.functional.cross_entropy(class_scores(outputs), labels)
    model.eval()


@torch.no_grad()
def heaviest_path(model: nn.Module, input_shape: Sequence[int]) -> Architecture:
    """Return the path whose layers output the most bytes, as nearly as changing one choice at a time finds it."""
    x = torch.zeros(1, *input_shape)
    sizes: list[int] = []

    def output_bytes(path: Architecture) -> int:
        activate(model, path)
        sizes.clear()
        with suppress(RuntimeError):
            model(x)
        return sum(sizes)

    changes = []
    for label, values in choices(model).items():
        tried = values if len(values) <= 8 else (values[0], values[-1])
        changes += [{label: value} for value in tried]
    with ExitStack() as hooks:
        for layer in model.eval().modules():
            if hasattr(layer, "live") or not next(layer.children(), None):
                hooks.enter_context(layer.register_forward_hook(lambda _, __, y: sizes.append(getattr(y, "nbytes", 0))))
        most, best = max(((output_bytes(path), path) for path in covering_paths(model)), key=lambda pair: pair[0])
        for change in changes[:_MAX_TRIES]:
            size = output_bytes(best | change)
            if size > most:
                most, best = size, best | change
    return best
