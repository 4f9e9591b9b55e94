"""The flags of `search` and `train`, each declared once.

The Python signatures and their docstrings, the command line's options, the checks of a request and the command that
repeats a run are all made from this list. A flag that decides a run's result also needs a field in `Request` and in
the stored schema. `netcarve --help` imports this module, so it must not import PyTorch or NumPy.
"""

import inspect
import math
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, TypedDict, TypeVar, get_args, get_type_hints

from netcarve.errors import InputError
from netcarve.units import parse_bytes, parse_count, parse_milliseconds, parse_seconds, parse_size

AnyPath = str | os.PathLike[str]
Function = TypeVar("Function", bound=Callable[..., Any])
_LARGEST_WHOLE = 2**63 - 1
_MOST_EPOCHS = 10**9


@dataclass(frozen=True)
class Flag:
    """A keyword argument that is also an option of the command line."""

    metavar: str | None  # what stands for the value in --help
    help: str  # for --help and for the docstring
    default: Any = None
    # Takes a value and the flag's spelling, and returns what the request stores or raises `InputError`.
    parse: Callable[[Any, str], Any] | None = None
    format: Callable[[Any], str] = str  # turns a stored value back into the command line's text
    implied: Any = None  # a stored value that, like `default`, needs no flag in the command that repeats a run
    name: str = ""  # the keyword, which `flags_of` fills in
    type: Any = Any  # the annotation, which `flags_of` fills in

    @property
    def spelling(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def negation(self) -> str | None:
        """The spelling that turns a switch off, if leaving it out means something else."""
        is_three_way = self.parse is _parse_switch and self.default is None
        return self.spelling.replace("--", "--no-") if is_three_way else None

    def stored(self, value: Any) -> Any:
        """Check a user's value, and return it as a request stores it."""
        value = self.default if _is_left_out(self.name, value) else value
        require_not_empty(value, self.spelling)
        if self.parse is None or (value is None and self.default is None):
            return value
        return self.parse(value, self.spelling)


def _is_left_out(name: str, value: Any) -> bool:
    """Return whether a value is an empty text that stands for the default, as it does for a few flags."""
    return name in ("device", "group", "metric", "resize", "runtime") and isinstance(value, str) and not value


def require_not_empty(value: Any, what: str) -> None:
    """Refuse an empty text, which is what an unset variable of a script gives."""
    if isinstance(value, str) and not value:
        raise InputError(f"{what} is empty. Give it a value, or leave it out.")


def whole_number(value: Any, what: str, least: int, most: int | None = None) -> int:
    """Return `value` as an int from `least` to `most`, or raise an error that calls it `what`."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is not None and number > _LARGEST_WHOLE and most is None:
        most = _LARGEST_WHOLE
    if number is None or number < least or (most is not None and number > most):
        bounds = f"from {least}" if most is None else f"from {least} to {most}"
        raise InputError(f"{what} is {value!r}, but must be a whole number {bounds}.")
    return number


def one_of(value: Any, what: str, allowed: Sequence[str]) -> str:
    """Return the allowed word that `value` spells, or raise an error that calls it `what`."""
    word = str(value).lower()
    if word not in allowed:
        raise InputError(f"{what} is {value!r}, but must be {', '.join(allowed[:-1])} or {allowed[-1]}.")
    return word


def _parse_devices(value: Any, what: str) -> int:
    return whole_number(value, what, 1, max(16, os.cpu_count() or 1))  # each is a process, with its own PyTorch


def _parse_device(value: Any, what: str) -> str:
    return "auto" if value is None else str(value)


def _parse_metric(value: Any, what: str) -> str | None:
    if str(value).lower() in ("balanced_accuracy", "balanced-accuracy"):
        return "balanced"
    metric = one_of("auto" if value is None else value, what, ("auto", "accuracy", "balanced"))
    return None if metric == "auto" else metric


def _parse_group(value: Any, what: str) -> str | None:
    return str(getattr(value, "pattern", value)) or None  # it may be a compiled expression


def _parse_class_depth(value: Any, what: str) -> str:
    match = re.fullmatch(r"([1-9])(?:-([1-9]))?", str(value).strip())
    if not match or (match[2] or match[1]) < match[1]:
        raise InputError(f"{what} is {value!r}, but must be a level of folders from 1 to 9, or a range such as 1-2.")
    return match[0]


def _parse_pixel_range(value: Any, what: str) -> list[float]:
    ends = value if isinstance(value, tuple | list) else re.split(r":|\.\.", str(value))
    with suppress(TypeError, ValueError):
        low, high = map(float, ends)
        if math.isfinite(low) and 1e-30 < high - low < 1e39:
            return [low, high]
    raise InputError(f"{what} is {value!r}, but must be the values of black and of white, such as 0:4095.")


def _whole_path(value: Any, what: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{what} must be a path, not a {type(value).__name__}.")
    return os.path.abspath(os.path.expanduser(value))


def _parse_switch(value: Any, what: str) -> bool:
    if value not in (True, False):
        raise InputError(f"{what} is {value!r}, but must be True or False.")
    return bool(value)


def optional_device(value: Any) -> str | None:
    """Return the name of a device that was given, or None if the run's own is meant."""
    return None if value is None else SEARCH_FLAGS["device"].stored(value)


def _exact_count(count: int) -> str:
    """Return the count with a suffix such as M, without the rounding of `format_count`."""
    for suffix, size in (("G", 10**9), ("M", 10**6), ("k", 1000)):
        if count % size == 0:
            return f"{count // size}{suffix}"
    return str(count)


def _exact_bytes(count: int) -> str:
    return f"{_exact_count(count)}B"


_parse_target = partial(one_of, allowed=("litert", "micro"))
_parse_epochs = partial(whole_number, least=1, most=_MOST_EPOCHS)
_LISTS_ALL = "An unknown name lists them all."  # the catalogues import PyTorch, so --help cannot read them


class TrainFlags(TypedDict, total=False):
    space: Annotated[Any, Flag("NAME", f"elastic, shufflenet, darts, resnet... or FILE.py:FACTORY. {_LISTS_ALL}")]
    options: Annotated[Mapping[str, Any] | None, Flag("NAME=VALUE", "An option of the method or the space.")]
    out: Annotated[AnyPath | None, Flag("DIR", "The run folder. By default a new one in runs/.")]
    time: Annotated[
        str | float | None,
        Flag("10m", "Wall time for the whole command.", parse=parse_seconds, format="{:.12g}s".format),
    ]
    epochs: Annotated[int | None, Flag("N", "Epochs in place of --time; repeats bit for bit.", parse=_parse_epochs)]
    max_macs: Annotated[
        str | float | None,
        Flag("15M", "Hard limit on multiply-accumulates per picture.", parse=parse_count, format=_exact_count),
    ]
    max_params: Annotated[
        str | float | None, Flag("200k", "Hard limit on parameters.", parse=parse_count, format=_exact_count)
    ]
    max_latency: Annotated[
        str | float | None,
        Flag(
            "2ms",
            "Hard limit on the measured time for one picture.",
            parse=parse_milliseconds,
            format="{:.12g}ms".format,
        ),
    ]
    target: Annotated[
        str | None,
        Flag("NAME", "Ship model.tflite too: litert for phones, or micro for microcontrollers.", parse=_parse_target),
    ]
    max_ram: Annotated[
        str | int | None,
        Flag("100KB", "Hard limit on a microcontroller's tensor arena.", parse=parse_bytes, format=_exact_bytes),
    ]
    max_flash: Annotated[
        str | int | None, Flag("250KB", "Hard limit on its model file.", parse=parse_bytes, format=_exact_bytes)
    ]
    runtime: Annotated[
        str | None,
        Flag("NAME", "What latency is measured in: onnxruntime (the default), litert or torch.", implied="onnxruntime"),
    ]
    latency_threads: Annotated[
        int | None, Flag("N", "The CPU threads that it is measured with. By default 1.", implied=1)
    ]
    latency_table: Annotated[AnyPath | None, Flag("FILE", "Another device's latencies, from netcarve profile.")]
    int8: Annotated[
        bool | None,
        Flag(None, "Ship model.onnx in 8-bit integers, or never. By default the search decides.", parse=_parse_switch),
    ]
    image_size: Annotated[
        str | int | tuple[int, int] | None,
        Flag(
            "N|HxW",
            "Resize the pictures to this.",
            parse=lambda size, what: list(parse_size(size, what)),
            format=lambda size: f"{size[0]}x{size[1]}",
        ),
    ]
    resize: Annotated[str, Flag("HOW", "stretch or pad the whole frame, or crop its middle.", "stretch")]
    augment: Annotated[
        str,
        Flag(
            "KINDS",
            "auto, none, or some of mirror, shift, erase, vflip, scale, rotate, colour and mixup, with commas between.",
            "auto",
            format=lambda kinds: ",".join(kinds) or "none",
        ),
    ]
    group: Annotated[
        str | None,
        Flag("COLUMN|REGEX", "Keeps the shots of one object on one side of every split.", parse=_parse_group),
    ]
    near_duplicates: Annotated[
        bool | None,
        Flag(
            None, "Seek every near-duplicate, or none. By default, as many as a sample warrants.", parse=_parse_switch
        ),
    ]
    label: Annotated[
        str | int | None,
        Flag(
            "COLUMN",
            "The table's column of labels, by name or number; several for tags or numbers; or filename, if names "
            "start with the class.",
            parse=lambda column, _: str(column),
        ),
    ]
    class_depth: Annotated[
        str | int | None,
        Flag("N", "The level of folders that are the classes, from 1. 1-2 joins two levels.", parse=_parse_class_depth),
    ]
    keep_masks: Annotated[bool, Flag(None, "Take files that look like masks for pictures too.", False, _parse_switch)]
    pixel_range: Annotated[
        str | tuple[float, float] | None,
        Flag(
            "LOW:HIGH",
            "Black and white in pictures of more than 8 bits. By default, the training pictures decide.",
            parse=_parse_pixel_range,
            format=lambda ends: f"{ends[0]:.17g}:{ends[1]:.17g}",
        ),
    ]
    no_test: Annotated[
        bool, Flag(None, "Set no test split aside: train on more, and get no test accuracy.", False, _parse_switch)
    ]
    metric: Annotated[
        str, Flag("NAME", "accuracy, or balanced. auto is balanced if the classes are not.", "auto", _parse_metric)
    ]
    pretrained: Annotated[
        AnyPath | bool | None,
        Flag("NAME", "A backbone: lite0, mobilenetv3_large, resnet18..., a path, or none. auto tries some.", "auto"),
    ]
    model: Annotated[Any, Flag("NAME", "A trained network to cut down: FILE.py:FACTORY, timm:NAME or hf:NAME.")]
    weights: Annotated[
        AnyPath | None, Flag("FILE", "The weights of --model: safetensors or a state dict.", parse=_whole_path)
    ]
    seed: Annotated[
        int, Flag("N", "Decides the splits, the weights and the search.", 0, partial(whole_number, least=0))
    ]
    split_seed: Annotated[
        int | None, Flag("N", "Decides the splits, in place of --seed.", parse=partial(whole_number, least=0))
    ]
    device: Annotated[Any, Flag("NAME", "auto, cpu, cuda, cuda:1 or mps.", "auto", _parse_device)]
    devices: Annotated[int | None, Flag("N", "Train on N cards, or N processes of the CPU.", parse=_parse_devices)]
    memory: Annotated[
        str | int | None,
        Flag(
            "4GB",
            "The most memory to use. By default, what is free.",
            parse=parse_bytes,
            format=_exact_bytes,
        ),
    ]
    resume: Annotated[str | None, Flag("auto", "Carry on the run in --out if there is one.")]
    overwrite: Annotated[bool, Flag(None, "Replace a run that is in --out.", False)]
    tensorboard: Annotated[
        bool, Flag(None, "Also log to the run folder's tensorboard/.", False, lambda value, _: bool(value))
    ]
    audit: Annotated[bool, Flag(None, "List a few steps' operations, device copies and waits.", False)]
    progress: Annotated[bool, Flag(None, "Show the progress and the summary.", True)]  # from Python only
    task: Annotated[
        str | type,
        Flag("NAME", "classes, multilabel, regression or FILE.py:CLASS. auto is classes, unless in doubt.", "auto"),
    ]


class SearchFlags(TrainFlags, total=False):
    method: Annotated[
        str | type | None,
        Flag("NAME", f"auto (the default), carve, transfer, spos, darts, pdarts... or FILE.py:CLASS. {_LISTS_ALL}"),
    ]
    searcher: Annotated[str | type | None, Flag("NAME", f"guided, evolution, random... or FILE.py:CLASS. {_LISTS_ALL}")]
    teacher: Annotated[
        AnyPath | None,
        Flag("NAME", "Learn from dinov2-small, a backbone, or none. auto: only with --unlabelled.", "auto"),
    ]
    unlabelled: Annotated[
        AnyPath | None, Flag("DIR", "More pictures of the same classes, without labels.", parse=_whole_path)
    ]


def flags_of(declarations: type, first: Sequence[str] = ()) -> dict[str, Flag]:
    """Return the flags of a TypedDict by name, in its order but for those that come `first`."""
    hints = get_type_hints(declarations, include_extras=True)
    flags = {}
    for name in dict.fromkeys([*first, *hints]):
        annotation, flag = get_args(hints[name])
        flags[name] = replace(flag, name=name, type=annotation)
    return flags


TRAIN_FLAGS = flags_of(TrainFlags)
SEARCH_FLAGS = flags_of(SearchFlags, first=("method", "space", "searcher"))


def with_defaults(values: Mapping[str, Any], flags: Mapping[str, Flag]) -> dict[str, Any]:
    """Return a value for each of `flags`. An unknown name is a TypeError, as in any call."""
    for name in values:
        if name not in flags:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
    given = {name: value for name, value in values.items() if not _is_left_out(name, value)}
    return {name: given.get(name, flag.default) for name, flag in flags.items()}


def declare_keywords(function: Callable[..., Any], flags: Sequence[Flag]) -> None:
    """Make `inspect.signature`, and with it help() and Typer, show `flags` in place of the function's `**flags`."""
    signature = inspect.signature(function)
    *parameters, _ = signature.parameters.values()
    for flag in flags:
        parameters.append(
            inspect.Parameter(flag.name, inspect.Parameter.KEYWORD_ONLY, default=flag.default, annotation=flag.type)
        )
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    function.__annotations__["return"] = signature.return_annotation


def takes(flags: Mapping[str, Flag]) -> Callable[[Function], Function]:
    """Add `flags` to the signature of a function with `**flags`, and to the `Args:` that end its docstring."""

    def decorate(function: Function) -> Function:
        declare_keywords(function, list(flags.values()))
        arguments = [f"    {flag.name}: {flag.help}" for flag in flags.values()]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", *arguments])
        return function

    return decorate
