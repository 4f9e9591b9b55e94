"""Turns the declared flags into Typer's options, and holds the arguments that commands share."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, get_args

from typer import Argument, Option

from netcarve.errors import InputError
from netcarve.flags import SEARCH_FLAGS, Flag, Function, declare_keywords


def _option(flag: Flag, spelling: str | None = None) -> Any:
    if flag.negation:
        spelling = f"{flag.spelling}/{flag.negation}"
    return Option(spelling or flag.spelling, metavar=flag.metavar, help=flag.help)


def _typer_annotation(flag: Flag) -> Any:
    if flag.name == "options":
        return Annotated[list[str] | None, _option(flag, "--set")]
    if flag.negation:
        return Annotated[bool | None, _option(flag)]
    takes_text = flag.type is Any or str in get_args(flag.type)
    return Annotated[str if takes_text else flag.type, _option(flag)]


def takes_options(flags: Mapping[str, Flag]) -> Callable[[Function], Function]:
    """Give a command with `**flags` an option for each of `flags`."""

    def decorate(command: Function) -> Function:
        options = [replace(flag, type=_typer_annotation(flag)) for name, flag in flags.items() if name != "progress"]
        declare_keywords(command, options)
        return command

    return decorate


def parse_options(assignments: Iterable[str] | None) -> dict[str, Any]:
    """Return the options that the texts of --set give, such as "order=2" or "add_layers=0,3,6"."""
    options = {}
    for assignment in assignments or ():
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not (name and equals and text):
            raise InputError(f"--set takes NAME=VALUE, such as order=2, not {assignment!r}.")
        values = [_parse_value(part.strip()) for part in text.split(",") if part.strip()]
        options[name.replace("-", "_")] = values if "," in text else values[0]
    return options


def _parse_value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text.lower())
    with suppress(ValueError):
        return float(text)
    return text


Data = Annotated[
    str,
    Argument(
        metavar="DATA", help="Class folders, a CSV of labels, an archive, arrays, or a name such as demo or cifar10."
    ),
]
RunPath = Annotated[str, Argument(metavar="RUN", help="A run folder.")]
MovedData = Annotated[str | None, Option(metavar="PATH", help="The data's new place, if it has moved.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

# Flags of `search` that other commands take too.
Audit = Annotated[bool, _option(SEARCH_FLAGS["audit"])]
Device = Annotated[str, _option(SEARCH_FLAGS["device"])]
Devices = Annotated[int | None, _option(SEARCH_FLAGS["devices"])]
Epochs = Annotated[int | None, _option(SEARCH_FLAGS["epochs"])]
Group = Annotated[str | None, _option(SEARCH_FLAGS["group"])]
ImageSize = Annotated[str | None, _option(SEARCH_FLAGS["image_size"])]
LatencyRuntime = Annotated[str | None, _option(SEARCH_FLAGS["runtime"])]
LatencyThreads = Annotated[int | None, _option(SEARCH_FLAGS["latency_threads"])]
MaxMacs = Annotated[str | None, _option(SEARCH_FLAGS["max_macs"])]
MaxParams = Annotated[str | None, _option(SEARCH_FLAGS["max_params"])]
Memory = Annotated[str | None, _option(SEARCH_FLAGS["memory"])]
Weights = Annotated[str | None, _option(SEARCH_FLAGS["weights"])]

# Flags of `search` that say how to read data.
ClassDepth = Annotated[str | None, _option(SEARCH_FLAGS["class_depth"])]
KeepMasks = Annotated[bool, _option(SEARCH_FLAGS["keep_masks"])]
Label = Annotated[str | None, _option(SEARCH_FLAGS["label"])]
NearDuplicates = Annotated[bool | None, _option(SEARCH_FLAGS["near_duplicates"])]
PixelRange = Annotated[str | None, _option(SEARCH_FLAGS["pixel_range"])]
SplitSeed = Annotated[int | None, _option(SEARCH_FLAGS["split_seed"])]
